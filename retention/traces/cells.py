"""The values in a row, however they were written. Each reader raises `ValueError` with a reason."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

from specjax.io.errors import UserNotice

_LONGEST_LETTERS = 8  # A longer word is more likely one hash than so many blocks.
_ITEM = re.compile(r"""[^\s,;|\[\](){}"']+""")
_NUMPY = re.compile(r"\barray\b|\bnp\.\w+|dtype=[^)]*")  # As in array([1]) and np.int64(1).
_DAMAGED = re.compile(r"\.\.\.|(?<![\w.])\d\.\d+[eE]\+\d")


def whole_number(value: Any, column: str) -> int:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = -1
    if isinstance(value, bool) or number < 0 or not float(number).is_integer():
        raise ValueError(f"{column} should be a whole number, zero or more; got {value!r:.40}")
    return int(number)


def items(value: Any, column: str) -> list[Any]:
    """A list, or a cell that spells one: `[1, 2]`, `1 2` or `1;2`."""
    if isinstance(value, list):
        return value
    if not isinstance(value, str):
        raise ValueError(f"{column} should be a list; got {value!r:.40}")
    value = _NUMPY.sub("", value) if "(" in value else value
    if _DAMAGED.search(value) or value.count("[") != value.count("]"):
        raise ValueError(f"{column} was shortened or rounded when it was saved: {value!r:.60}")
    return _ITEM.findall(value)


def given_ids(ids: Iterable[Any]) -> Iterable[Any]:
    """A Python caller's ids. In "AB" each character is one; "A B" and "[1, 2]" spell lists."""
    if not isinstance(ids, str):
        return ids
    if not ids.isalnum():
        return items(ids, "ids")
    if len(ids) > _LONGEST_LETTERS or (len(ids) > 1 and ids.isdigit()):
        notice = "Each character of a string of ids names a block. Put a single id in a list."
        warnings.warn(notice, UserNotice, stacklevel=2)
    return ids


def label_text(value: Any) -> str:
    """A label as one line of text that is safe to show in a terminal."""
    text = "" if value is None else " ".join(str(value).split())
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text) or "(none)"
