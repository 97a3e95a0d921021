"""Lets vLLM's CPU build extract hidden states. It runs in vLLM's Python, and needs only vLLM.

vLLM's own connector copies through pinned memory and polls a CUDA event, and a CPU has neither.
"""

import os
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector import (
    ExampleHiddenStatesConnector,
)


class _FinishedCopy:
    def query(self) -> bool:
        return True


class CpuHiddenStatesConnector(ExampleHiddenStatesConnector):
    """On any other device it is the connector that it extends."""

    def _submit_async_write(self, pending: Any) -> None:
        if not self._is_tp_rank_zero or self._kv_cache.device.type != "cpu":
            super()._submit_async_write(pending)
            return
        blocks = self._kv_cache[pending.block_ids]  # [blocks, layers, tokens in a block, D]
        states = blocks.transpose(1, 2).flatten(0, 1)[: len(pending.token_ids)].contiguous()
        try:
            Path(pending.filename).parent.mkdir(parents=True, exist_ok=True)
            save_file({"hidden_states": states, "token_ids": pending.token_ids}, pending.filename)
        finally:
            if (lock := self._lock_fds.pop(pending.req_id, None)) is not None:
                os.close(lock)  # The client waits for this.
        self._req_copy_events[pending.req_id] = _FinishedCopy()
