"""The plug-in for SGLang: `--radix-cache-backend=retention`. Unverified on a running engine.

It builds SGLang's own radix cache, and gives it another eviction strategy. A node there is a run of
tokens that leaves whole, so it takes the claim of its first block.
"""

import array
import hashlib
import math
from typing import Any

from .leaves import Claim
from .plugin import EndedRequest, Plugin, Pool

_LEAST_BLOCK = 16  # Tokens. SGLang's pages hold one by default, which is too few to hash each.


def register() -> None:
    """The entry point, in the group `sglang.srt.plugins`."""
    from sglang.srt.mem_cache.registry import register_radix_cache_backend

    register_radix_cache_backend("retention", radix_cache)


def radix_cache(context: Any) -> Any:
    from sglang.srt.mem_cache.registry import default_radix_cache_factory

    cache, plugin = default_radix_cache_factory(context), Plugin("sglang")
    plugin.attempt(_Strategy, plugin, cache, context)
    return cache


def _pool_of(cache: Any, context: Any) -> Pool:
    if context.disable_radix_cache:
        raise ValueError("The radix cache is off. Leave out --disable-radix-cache.")
    obstacle, size = "", max(context.params.page_size, _LEAST_BLOCK)
    if context.tp_size > 1 or cache.pp_size > 1:
        obstacle = "Each rank has its own tree. They must evict alike, and their clocks differ."
    elif context.is_hybrid_swa or context.is_hybrid_ssm or context.enable_hierarchical_cache:
        obstacle = "The table is for one tier of full attention, and this is a hybrid or HiCache."
    elif not hasattr(cache.tree_core, "evictable_device_leaves"):
        obstacle = "Set SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND=python."
    server = context.server_args
    return Pool(
        size,
        context.params.token_to_kv_pool_allocator.size // size,
        [server.served_model_name or server.model_path, server.model_path],
        obstacle,
        writes_log=context.tp_rank == cache.pp_rank == 0,
    )


class _Strategy:
    def __init__(self, plugin: Plugin, cache: Any, context: Any) -> None:
        from sglang.version import __version__

        plugin.require_version(__version__)
        pool = _pool_of(cache, context)
        plugin.start(pool)
        self._plugin, self._tree, self._block_size = plugin, cache.tree_core, pool.block_size
        plugin.before(cache, "on_release", self._on_release)
        if plugin.may_evict:
            self._tree.eviction_strategy = self

    def get_priority(self, node: Any) -> tuple[float, float]:
        """The lowest leaf goes first. One with no claim is part of a request that has not ended."""
        if not self._plugin.evicts:
            return 0, node.last_access_time
        claim: Claim | None = getattr(node, "retention_claim", None)
        priority = claim.priority(self._plugin.now()) if claim else -math.inf
        return priority, node.last_access_time

    def _on_release(self, req: Any, *, checkpointed: bool) -> None:
        if not (checkpointed and req.finished()):
            return
        ended = EndedRequest(
            self._keys(req),
            len(req.origin_input_ids),
            req.cached_tokens,
            len(req.output_ids),
            req.finished_reason.to_json()["type"],
        )
        claims = self._plugin.record(ended, self._plugin.now())
        if not (claims and self._plugin.may_evict):
            return
        path, node = [], self._tree.node_by_id(req.last_node)
        while node.parent is not None:
            path.append(node)
            node = node.parent
        start = 0
        for node in reversed(path):
            node.retention_claim = claims[min(start // self._block_size, len(claims) - 1)]
            start += len(node.key)

    def _keys(self, req: Any) -> list[int]:
        """A hash of each whole prefix. The last token was never fed back, so it is not stored."""
        tokens = array.array("q", [*req.origin_input_ids, *req.output_ids[:-1]])
        prefix = hashlib.blake2b(repr((req.extra_key, req.cache_salt)).encode(), digest_size=8)
        size, keys = self._block_size, []
        for end in range(size, len(tokens) + 1, size):
            prefix.update(tokens[end - size : end])
            keys.append(int.from_bytes(prefix.digest(), "big"))
        return keys
