"""A timeout (TTL) for each group of blocks: what the optimiser finds, and what a server applies."""

import dataclasses
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from retention.eviction.identity import CacheIdentity
from retention.eviction.table import EvictionTable
from retention.groupings import Grouping
from retention.quantities import SECOND, Number, exact, microseconds
from retention.settings import DEFAULT_PRICE, Fleet, Kind
from specjax.io.documents import Format, as_json, validated
from specjax.io.errors import UserError, require
from specjax.io.files import PathLike
from specjax.io.keywords import checked

_FORMAT = Format("retention profile", 2)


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
    faster_tiers: tuple[tuple[float, ...], ...] = ()  # [T-1,G] seconds
    eviction: EvictionTable | None = None


@dataclasses.dataclass(frozen=True)
class Profile:
    grouping: Grouping
    microseconds: tuple[int, ...]  # [G]
    price: Fraction = DEFAULT_PRICE  # The λ at which it was fitted.
    block_size: int | None = None
    fitted: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    # [T-1,G]: when a block moves down from each tier but the last, which `microseconds` ends.
    faster_tiers: tuple[tuple[int, ...], ...] = ()
    eviction: EvictionTable | None = None  # For a pool of fixed size, in which nothing expires.

    @classmethod
    @checked
    def single(cls, seconds: Number) -> "Profile":
        return cls(Grouping(), (microseconds(seconds, "--timeout"),))

    @property
    def timeouts(self) -> list[float]:
        """In seconds, by group."""
        return [time / SECOND for time in self.microseconds]

    @property
    def tiers(self) -> tuple[tuple[int, ...], ...]:
        """Microseconds by tier, fastest first, and by group."""
        return (*self.faster_tiers, self.microseconds)

    @property
    def tier_timeouts(self) -> list[list[float]]:
        """The same in seconds."""
        return [[time / SECOND for time in tier] for tier in self.tiers]

    @property
    def named(self) -> list[tuple[str, float]]:
        return list(zip(self.grouping.names, self.timeouts, strict=True))

    @property
    def made_for(self) -> CacheIdentity:
        models = self.fitted.get("models")
        named = models if isinstance(models, list) else []
        return CacheIdentity(self.block_size, self.fitted.get("block_bytes"), named)

    @property
    def fleet(self) -> tuple[int, str]:
        """The replicas and the routing that it was fitted for."""
        settings = self.fitted.get("settings")
        asked = settings if isinstance(settings, Mapping) else {}
        return asked.get("replicas", Fleet.replicas), asked.get("routing", Fleet.routing)

    def require_made_for(self, cache: CacheIdentity) -> None:
        """Refuses another block size or model."""
        mismatch = self.made_for.mismatch(cache)
        require(not mismatch, mismatch)

    def to_json(self) -> dict[str, Any]:
        grouping = self.grouping
        added: dict[str, Any] = {"eviction": as_json(self.eviction)} if self.eviction else {}
        added |= {"faster_tiers": self.tier_timeouts[:-1]} if self.faster_tiers else {}
        return _FORMAT.stamp(
            {
                "version": _FORMAT.version if added else 1,  # Older releases open what they can.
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
                **added,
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
        tiers = [
            tuple(microseconds(time, "a timeout") for time in tier)
            for tier in (*stored.faster_tiers, stored.timeouts)
        ]
        for timeouts in tiers:
            require(
                len(timeouts) == len(grouping) == len(grouping.names),
                f"its grouping has {len(grouping)} groups, but it lists {len(timeouts)} timeouts.",
            )
        require(
            all(list(group) == sorted(group) for group in zip(*tiers, strict=True)),
            "a faster tier has a longer timeout than a slower one.",
        )
        price = exact(Fraction(str(stored.price)), "price")
        return cls(
            grouping,
            tiers[-1],
            price,
            size,
            stored.fitted or {},
            tuple(tiers[:-1]),
            stored.eviction,
        )
