"""The plug-in for vLLM: `--scheduler-cls=retention_plugin.vllm.scheduler`.

vLLM takes the blocks that it reuses from the front of a queue of idle ones, which is in LRU order.
That queue is never replaced. Just before each allocation, the table's victims are moved to its
front. So if the plug-in stops at any moment, what is left is a stock engine.
"""

import copy
import itertools
from typing import Any

from .leaves import Claim, Leaves
from .plugin import EndedRequest, Plugin, Pool

# A preempted request needs its blocks again soon. If it is not back in a minute, they go first.
_PREEMPTED = {"changes": (60 * 10**6,), "priorities": (2**62, -(2**62))}


def scheduler(vllm_config: Any, **arguments: Any) -> Any:
    """The scheduler that vLLM would have made, asynchronous or not, with our hooks on it."""
    if getattr(vllm_config, "diffusion_config", None):
        raise ValueError("A diffusion model needs its own scheduler. Leave out --scheduler-cls.")
    config = copy.copy(vllm_config.scheduler_config)
    config.scheduler_cls = None
    stock = config.get_scheduler_cls()(vllm_config=vllm_config, **arguments)
    plugin = Plugin("vllm")
    plugin.attempt(_Hooks, plugin, stock)
    return stock


def _pool_of(stock: Any) -> Pool:
    from vllm.v1.kv_cache_interface import FullAttentionSpec

    config, groups = stock.vllm_config, stock.kv_cache_config.kv_cache_groups
    if not config.cache_config.enable_prefix_caching:
        raise ValueError("Prefix caching is off. Give --enable-prefix-caching.")
    obstacle = ""
    is_plain = len(groups) == 1 and isinstance(groups[0].kv_cache_spec, FullAttentionSpec)
    if not is_plain or stock.hash_block_size != stock.block_size:
        obstacle = "The table is for one KV cache group of full attention, and this is a hybrid."
    elif config.parallel_config.distributed_executor_backend == "external_launcher":
        obstacle = "Under external_launcher all ranks must evict alike, and their clocks differ."
    return Pool(
        stock.hash_block_size,
        stock.kv_cache_manager.block_pool.num_gpu_blocks - 1,  # One is the null block.
        [config.model_config.served_model_name, config.model_config.model],
        obstacle,
    )


class _Hooks:
    def __init__(self, plugin: Plugin, stock: Any) -> None:
        import vllm

        plugin.require_version(vllm.__version__)
        plugin.start(_pool_of(stock))
        self._plugin, self._manager = plugin, stock.kv_cache_manager
        self._pool, self._block_size = self._manager.block_pool, stock.hash_block_size
        self._leaves = Leaves()  # By vLLM's block ids.
        self._cached_tokens: dict[str, int] = {}  # By running request.
        plugin.before(self._manager, "record_prefix_cache_stats", self._on_lookup)
        plugin.before(stock, "_free_request_blocks", self._on_release)
        plugin.before(stock, "shutdown", plugin.close)
        if plugin.may_evict:
            plugin.before(self._pool, "get_new_blocks", self._on_allocation)

    def _on_lookup(self, request: Any, num_hits: int) -> None:
        self._cached_tokens.setdefault(request.request_id, num_hits)

    def _on_release(self, request: Any) -> None:
        """The request has ended, or is preempted."""
        now = self._plugin.now()
        if request.is_finished():
            claims = self._record(request, now)
        else:
            claims = [Claim(0, now, **_PREEMPTED)] * len(request.block_hashes)
        if self._plugin.may_evict:
            (held,) = self._manager.get_blocks(request.request_id).blocks
            cached = itertools.takewhile(lambda block: block.block_hash is not None, held)
            self._leaves.store([block.block_id for block in cached], claims, now)

    def _record(self, request: Any, now: int) -> list[Claim]:
        cached_tokens = self._cached_tokens.pop(request.request_id, 0)
        if not request.num_computed_tokens:  # It was cancelled while it waited.
            return []
        hashes = request.block_hashes[: request.num_computed_tokens // self._block_size]
        # Only the API server knows a tool call, but some models end one with a token of its own.
        token = f" at {request.stop_reason}" if isinstance(request.stop_reason, int) else ""
        ended = EndedRequest(
            [int.from_bytes(own[-8:], "big") for own in hashes],  # As in vLLM's KV events.
            request.num_prompt_tokens,
            cached_tokens,
            request.num_output_tokens,
            f"{request.get_finished_reason()}{token}",
        )
        return self._plugin.record(ended, now)

    def _on_allocation(self, num_blocks: int) -> None:
        """Settles which blocks stand at the front of the queue, which vLLM is about to take."""
        queue, blocks, now = self._pool.free_block_queue, self._pool.blocks, self._plugin.now()

        def front() -> list[Any]:
            return list(itertools.islice(queue.iter_blocks_after(None), num_blocks))

        def has_no_claim(block: Any) -> bool:
            return block.block_hash is None or block.block_id not in self._leaves

        if self._plugin.evicts:
            unclaimed = list(itertools.takewhile(has_no_claim, front()))
            for block in unclaimed:
                self._leaves.forget(block.block_id, now)
            missing = num_blocks - len(unclaimed)
            for victim in self._leaves.evict(missing, now, lambda own: not blocks[own].ref_cnt):
                queue.remove(blocks[victim])
                queue.prepend_n([blocks[victim]])
        for block in front():
            self._leaves.forget(block.block_id, now)
