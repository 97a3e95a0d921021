"""A timeout for each group of blocks: what the optimiser finds, and what a server applies."""

import dataclasses
import typing
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from retention.groupings import Grouping
from retention.quantities import SECOND, Number, exact, microseconds
from retention.settings import DEFAULT_PRICE, Kind
from specjax.io.documents import Format
from specjax.io.errors import UserError, require
from specjax.io.files import PathLike

_FORMAT = Format("retention profile", 1)


@dataclasses.dataclass(frozen=True)
class Profile:
    grouping: Grouping
    microseconds: tuple[int, ...]  # [G]
    price: Fraction = DEFAULT_PRICE  # The λ at which it was fitted.
    block_size: int | None = None
    fitted: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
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
                    "families": [str(key) for key in grouping.families],  # Too long for a double.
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

    def save(self, path: PathLike) -> None:
        _FORMAT.write(path, self.to_json())

    @classmethod
    def load(cls, path: PathLike) -> "Profile":
        document = _FORMAT.read(path)
        try:
            return cls._from_json(document)
        except KeyError as error:
            raise UserError(f"{path} is not a whole profile: it has no {error.args[0]}.") from None
        except (TypeError, ValueError, ArithmeticError) as error:
            raise UserError(f"{path} is not a valid profile: {error}") from None

    @classmethod
    def _from_json(cls, document: Mapping[str, Any]) -> "Profile":
        stored, size = document["grouping"], document["block_size"]
        grouping = Grouping(
            stored["kind"],
            tuple(map(int, stored["edges"])),
            tuple(int(key) % 2**64 for key in stored["families"]),
            str(stored["label"]),
            tuple(map(str, stored["values"])),
            microseconds(stored["forget_after"], "forget_after"),
        )
        require(grouping.kind in typing.get_args(Kind), f"no grouping is called {grouping.kind}.")
        edges = list(grouping.edges)
        require(
            edges == sorted(set(edges))
            and all(0 < edge <= 2**16 for edge in edges)
            and bool(edges) == bool(Grouping.of(grouping.kind).edges),
            f"the edges {edges} do not suit the grouping {grouping.kind}.",
        )
        require(size is None or (type(size) is int and size > 0), "block_size should be positive.")
        timeouts = tuple(microseconds(time, "a timeout") for time in list(document["timeouts"]))
        require(
            len(timeouts) == len(grouping) == len(grouping.names),
            f"its grouping has {len(grouping)} groups, but it lists {len(timeouts)} timeouts.",
        )
        price = exact(Fraction(str(document["price"])), "price")
        return cls(grouping, timeouts, price, size, document.get("fitted") or {})
