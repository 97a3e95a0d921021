"""What Python callers may pass, and what they are told otherwise."""

import dataclasses
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from specjax.io.errors import UserError
from specjax.io.keywords import as_keywords, checked, convert
from specjax.io.options import option


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        (np.int64(20), int, 20),
        (20.0, int, 20),
        ("20", int | None, 20),
        ("20", int | str, "20"),
        ("1e-3", float, 0.001),
        (np.float32(0.001), float, 0.001),
        (np.array(0.5), float, 0.5),
        (Fraction(1, 3), float, Fraction(1, 3)),
        (Decimal("0.1"), str | Decimal | float, Decimal("0.1")),
        (np.True_, bool, True),
        (Path("a"), str, "a"),
        (np.float32, Literal["float32"], "float32"),
        ("1, 2", tuple[int, ...], (1, 2)),
        ("300", tuple[str, ...], ("300",)),
        (3, tuple[int, ...], (3,)),
        (np.arange(2), Sequence[float], (0.0, 1.0)),
        (range(2), tuple[int, ...], (0, 1)),
    ],
)
def test_values_become_plain(value, kind, expected):
    assert repr(convert("x", value, kind)) == repr(expected)


@pytest.mark.parametrize(
    ("value", "kind", "wanted"),
    [
        (1.5, int, "a whole number"),
        (True, int, "a whole number"),
        (Decimal("inf"), int, "a whole number"),
        ("many", int | None, "a whole number"),
        ("no", bool, "True or False"),
        ([], str | Fraction | int | float, "a string or a number"),
        (np.ones((2, 2)), tuple[float, ...], "a list, each item a number"),
        (3, Path, "a Path"),
    ],
)
def test_wrong_values_are_named(value, kind, wanted):
    with pytest.raises(UserError, match=rf"^x is .*, but must be {wanted}\.$"):
        convert("x", value, kind)


@dataclasses.dataclass(frozen=True)
class Baking:
    minutes: int = option(30, "How long.")


@as_keywords("baking")
@checked
def bake(trays: Sequence[int], *, baking: Baking, fan: bool = False):
    """Bakes."""
    return trays, baking.minutes, fan


def test_options_are_documented_keywords():
    assert bake((n for n in (1, 2)), minutes=np.int8(5)) == ((1, 2), 5, False)
    assert bake(1, baking=Baking(7), fan=1) == ((1,), 7, True)
    assert "minutes: How long." in bake.__doc__


def test_wrong_calls_are_the_users_errors():
    with pytest.raises(UserError, match="Did you mean minutes"):
        bake([], minute=3)
    with pytest.raises(UserError, match="Did you mean fan"):
        bake.__wrapped__([], baking=Baking(), fann=True)
    with pytest.raises(UserError, match=r"missing a required argument: 'trays'\.$"):
        bake()
