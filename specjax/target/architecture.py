"""A model's table of layers. Families differ only in what they write here."""

import dataclasses
from typing import Literal

from specjax.ops.rotary import Rotary
from specjax.target.shape import DecoderConfig

Activation = Literal["silu", "gelu"]


@dataclasses.dataclass(frozen=True)
class Positions:
    """Rotary embeddings over a head's first `channels`, of which the fastest `turning` turn."""

    rotary: Rotary
    channels: int
    turning: int


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    positions: Positions
    window: int = 0  # 0 is full attention.
    head_norms: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    output_gate: bool = False  # Each query comes with a gate for its head's output.
    scale: float | None = None  # Of the scores, if it is not 1/√head_dim. It needs `head_norms`.
    query_growth: float = 0.0  # β: queries grow by 1 + β log(1 + ⌊position / original context⌋).
    value_norm: bool = False
    keys_as_values: bool = False
    borrows_from: int | None = None  # The earlier layer whose keys and values it reads.

    @property
    def is_plain(self) -> bool:
        """Whether attention takes its projections as they are."""
        extras = (self.output_gate, self.query_growth, self.value_norm, self.keys_as_values)
        is_whole = self.positions.channels == self.head_dim
        return is_whole and self.borrows_from is None and not any(extras)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(AttentionSpec):
    query_rank: int  # 0 if queries have no bottleneck.
    kv_rank: int
    value_dim: int
    interleaved: bool  # Neighbouring channels turn together.
    sharpness: float  # YaRN's factor on the scores.


@dataclasses.dataclass(frozen=True)
class DeltaNetSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int  # Tokens that its convolution reads.
    interleaved: bool  # Its projections are stored key head by key head, as in Qwen3-Next.


@dataclasses.dataclass(frozen=True)
class MlpSpec:
    width: int
    bias: bool = False
    activation: Activation = "silu"


@dataclasses.dataclass(frozen=True)
class ExpertsSpec:
    experts: int
    active: int  # For each token.
    each: MlpSpec
    normalized: bool  # The active experts' shares add up to 1.
    shared: MlpSpec | None = None  # One more, which every token takes through a gate.


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedExpertsSpec(ExpertsSpec):
    """DeepSeek's: sigmoid scores, experts from the best groups only, and no gate on `shared`."""

    groups: int
    active_groups: int
    scale: float


@dataclasses.dataclass(frozen=True)
class MlpAndExpertsSpec:
    """Gemma 4's: the two run side by side, each between norms of its own."""

    mlp: MlpSpec
    experts: ExpertsSpec


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec | DeltaNetSpec
    feed_forward: MlpSpec | ExpertsSpec | MlpAndExpertsSpec
    output_norms: bool = False  # Each sublayer's output is normalised too.
    own_embedding: int = 0  # The width of a third sublayer, which reads the layer's own embedding.
    scaled: bool = False  # The layer's output is multiplied by a stored number.

    @property
    def lender(self) -> int | None:
        """The layer whose state it uses, if it has none of its own."""
        return self.mixer.borrows_from if isinstance(self.mixer, AttentionSpec) else None


@dataclasses.dataclass(frozen=True)
class Conventions:
    """What a model does at its two ends, which is also known of families that we cannot run."""

    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    soft_cap: float = 0.0  # Unless 0, logits pass through cap · tanh(x / cap).
    gains_less_one: bool = False  # Norms store w, and multiply by 1 + w.
    centered: bool = False  # The final norm is a LayerNorm.


@dataclasses.dataclass(frozen=True)
class Architecture:
    layers: tuple[LayerSpec, ...]
    conventions: Conventions = Conventions()
    layer_vocabulary: int = 0  # Of the layers' own embeddings.
    mtp_layout: str | None = None  # How the family stores an MTP head, if it can have one.

    @property
    def mtp_layer(self) -> LayerSpec:
        """An MTP head's layer is the model's last, with full attention."""
        mixers = [own.mixer for own in self.layers if isinstance(own.mixer, AttentionSpec)]
        return dataclasses.replace(self.layers[-1], mixer=mixers[-1])


def plain_layer(config: DecoderConfig, window: int = 0, sparse: bool = False) -> LayerSpec:
    attention = AttentionSpec(
        config.heads,
        config.kv_heads,
        config.head_dim,
        Positions(config.rotary, config.head_dim, config.head_dim),
        window,
        config.head_norms,
        config.qkv_bias,
        config.output_bias,
    )
    if not sparse:
        return LayerSpec(attention, MlpSpec(config.mlp_width, config.mlp_bias))
    each = MlpSpec(config.expert_width)
    experts = ExpertsSpec(config.experts, config.active_experts, each, config.normalized_routing)
    return LayerSpec(attention, experts)


def plain_architecture(config: DecoderConfig) -> Architecture:
    """Llama's, Mistral's, Qwen2's and Qwen3's, which `config` describes in full."""
    return Architecture(
        tuple(
            plain_layer(config, window, index in config.sparse_layers)
            for index, window in enumerate(config.windows)
        )
    )
