"""The sizes of a plain decoder. They describe a drafter's layers, and the older families."""

import dataclasses

from specjax.ops.rotary import Rotary


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # One for each layer; 0 is full attention.
    context: int
    epsilon: float
    rotary: Rotary
    head_norms: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    tied_head: bool = False
    sparse_layers: tuple[int, ...] = ()  # These have a mixture of experts for an MLP.
    experts: int = 0
    active_experts: int = 0  # For each token.
    expert_width: int = 0
    normalized_routing: bool = False  # The active experts' shares add up to 1.

    def __post_init__(self) -> None:
        object.__setattr__(self, "sparse_layers", tuple(self.sparse_layers))  # JSON gives a list.

    @property
    def layers(self) -> int:
        return len(self.windows)
