"""A timeout (TTL) for each group of blocks: what the optimiser finds, and what a server applies."""

import dataclasses
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from retention.groupings import Grouping
from retention.quantities import SECOND, Number, exact, microseconds
from retention.settings import DEFAULT_PRICE, Kind
from specjax.io.documents import Format, validated
from specjax.io.errors import UserError, require
from specjax.io.files import PathLike
from specjax.io.keywords import checked

_FORMAT = Format("retention profile", 1)


@dataclasses.dataclass(frozen=True)
class _StoredGrouping:
    kind: Kind
    edges: tuple[int, ...]
    families: tuple[int, ...]  # Written as text, being too long for a double.
    label: str
    values: tuple[str | int, ...]
    forget_after: float  # Seconds.


@dataclasses.dataclass(frozen=True)
class _StoredProfile:
    """The keys that are read, and their types. `Profile.to_json` writes them."""

    grouping: _StoredGrouping
    timeouts: tuple[float, ...]  # [G] seconds
    price: str | float
    block_size: int | None
    fitted: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Profile:
    grouping: Grouping
    microseconds: tuple[int, ...]  # [G]
    price: Fraction = DEFAULT_PRICE  # The λ at which it was fitted.
    block_size: int | None = None
    fitted: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    @checked
    def single(cls, seconds: Number) -> "Profile":
        return cls(Grouping(), (microseconds(seconds, "--timeout"),))

    @property
    def timeouts(self) -> list[float]:
        """In seconds, by group."""
        return [time / SECOND for time in self.microseconds]

    @property
    def named(self) -> list[tuple[str, float]]:
        return list(zip(self.grouping.names, self.timeouts, strict=True))

    def to_json(self) -> dict[str, Any]:
        grouping = self.grouping
        return _FORMAT.stamp(
            {
                "grouping": {
                    "kind": grouping.kind,
                    "edges": list(grouping.edges),
                    "families": [str(key) for key in grouping.families],
                    "label": grouping.label,
                    "values": list(grouping.values),
                    "forget_after": grouping.forget_after / SECOND,
                },
                "groups": grouping.names,
                "timeouts": self.timeouts,
                "price": str(self.price),
                "block_size": self.block_size,
                "fitted": dict(self.fitted),
            }
        )

    @checked
    def save(self, path: PathLike) -> None:
        _FORMAT.write(path, self.to_json())

    @classmethod
    @checked
    def load(cls, path: PathLike) -> "Profile":
        stored = validated(_StoredProfile, _FORMAT.read(path), path, strict=False)
        try:
            return cls._of(stored)
        except (ValueError, ArithmeticError) as error:
            raise UserError(f"{path} is not a valid profile: {error}") from None

    @classmethod
    def _of(cls, stored: _StoredProfile) -> "Profile":
        size = stored.block_size
        grouping = Grouping(
            stored.grouping.kind,
            stored.grouping.edges,
            tuple(key % 2**64 for key in stored.grouping.families),
            stored.grouping.label,
            tuple(map(str, stored.grouping.values)),
            microseconds(stored.grouping.forget_after, "forget_after"),
        )
        edges = list(grouping.edges)
        require(
            edges == sorted(set(edges))
            and all(0 < edge <= 2**16 for edge in edges)
            and bool(edges) == bool(Grouping.of(grouping.kind).edges),
            f"the edges {edges} do not suit the grouping {grouping.kind}.",
        )
        require(size is None or size > 0, "block_size should be positive.")
        timeouts = tuple(microseconds(time, "a timeout") for time in stored.timeouts)
        require(
            len(timeouts) == len(grouping) == len(grouping.names),
            f"its grouping has {len(grouping)} groups, but it lists {len(timeouts)} timeouts.",
        )
        price = exact(Fraction(str(stored.price)), "price")
        return cls(grouping, timeouts, price, size, stored.fitted or {})
