"""Hidden states from SGLang, as JSON. This follows the source of 1.0.1, and is unverified on it.

Its layer ids are ours. They replace the final hidden state, and the last block's is never
captured, so there are no teacher's logits, and nothing to check our head against.
"""

import shlex
from collections.abc import Sequence

import numpy as np

from specjax.data.extraction.source import Extracted, FromEngine
from specjax.io.errors import UserError, require
from specjax.io.http import Server
from specjax.target.loading import Target


def capturable(taps: Sequence[int], target: Target) -> list[int]:
    return sorted(tap for tap in taps if 0 <= tap < target.config.layers - 1)


def command(target: Target, taps: Sequence[int]) -> list[str]:
    return [
        *("python", "-m", "sglang.launch_server", "--model-path", target.origin),
        *("--enable-return-aux-hidden-states", "--speculative-algorithm", "DFLASH"),
        *("--return-aux-hidden-state-layer-ids", *map(str, sorted(taps))),
        *("--disable-radix-cache", "--chunked-prefill-size", "-1"),
    ]


def how_to_start(target: Target, taps: Sequence[int]) -> str:
    if len(capturable(taps, target)) < len(taps):
        return (
            f"SGLang captures only layers 0 to {target.config.layers - 2}. Choose other --taps, or "
            "use --hidden_states=vllm."
        )
    return (
        "Start SGLang like this, on the whole model, and give its URL as --hidden_states:\n\n"
        f"{shlex.join(command(target, taps))}\n"
    )


class FromSglang(FromEngine):
    server: Server
    has_final = False

    def __init__(self, target: Target, server: Server, taps: Sequence[int], prefetch: int) -> None:
        super().__init__(target, f"SGLang at {server.url}", prefetch)
        require(
            not target.adapter,
            "We take no hidden states of an adapter from SGLang. Serve a merged copy, or use vLLM.",
        )
        self.server = server
        ids = server.document("/server_info").get("return_aux_hidden_state_layer_ids")
        if not ids:
            remedy = self.remedy(capturable(taps, target))
            raise UserError(f"{self.title} names no layers that it captures. {remedy}")
        self.layers = tuple(capturable(list(set(ids)), target))

    def remedy(self, taps: Sequence[int]) -> str:
        return how_to_start(self.target, taps)

    def extract(self, tokens: np.ndarray) -> Extracted:
        body = {
            "input_ids": tokens.tolist(),
            "return_hidden_states": True,
            "sampling_params": {"max_new_tokens": 1, "temperature": 0},
        }
        self.require_open()
        # A number takes up to 24 bytes as text.
        size = 2**20 + 32 * len(tokens) * len(self.layers) * self.target.config.width
        self.server.max_bytes = max(self.server.max_bytes, size)
        reply = self.server.document("/generate", body)
        pieces = (reply.get("meta_info") or {}).get("hidden_states")
        if not pieces:
            raise UserError(f"{self.title} returns no hidden states. {self.remedy(self.taps)}")
        try:  # The prefill's rows come as lists. A bare row is that of a decoded token.
            prefill = [np.array(piece, np.float32) for piece in pieces]
            rows = np.concatenate([piece for piece in prefill if piece.ndim == 2])
        except (ValueError, TypeError):
            raise UserError(f"{self.title} returns hidden states in no form we know.") from None
        width = self.target.config.width
        states = rows if rows.shape[1] % width else rows.reshape(len(rows), -1, width)
        self.require_sound(states, len(tokens))
        return Extracted(states)
