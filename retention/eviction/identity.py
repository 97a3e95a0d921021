"""What a profile must share with the cache that it is applied to."""

from collections.abc import Sequence
from typing import NamedTuple


class CacheIdentity(NamedTuple):
    block_size: int | None = None  # Tokens.
    block_bytes: int | None = None
    models: Sequence[str] = ()

    def mismatch(self, cache: "CacheIdentity") -> str:
        """Why a profile made for this does not suit `cache`. What either leaves unsaid passes."""
        remedy = "Fit one on this model's own log."
        sizes = {
            "tokens": (self.block_size, cache.block_size),
            "bytes": (self.block_bytes, cache.block_bytes),
        }
        for unit, (ours, theirs) in sizes.items():
            if None not in (ours, theirs) and ours != theirs:
                return f"The profile was made for blocks of {ours} {unit}, not {theirs}. {remedy}"
        if self.models and cache.models and not any(name in self.models for name in cache.models):
            ours_named, theirs_named = self.models[0], cache.models[0]
            return f"The profile was made for the model {ours_named}, not {theirs_named}. {remedy}"
        return ""
