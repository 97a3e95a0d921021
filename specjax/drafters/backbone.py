"""The network of a block drafter: DFlash (arXiv 2602.06036) and DFlare (arXiv 2606.02091).

Qwen3-style layers run a block of slots at once: the anchor's embedding, then the mask token's.
A slot attends to the whole block and to a context c_t for each position t before the anchor, made
from the target's taps h_t by

    concatenate (DFlash)   c_t = N(W [h_t¹; …; h_tᶠ]), read through the block's own W_K and W_V;
    mixture (DFlare)       c_tⁱ = N(Σ_j softmax(A_i)_j h_tʲ) for layer i, with its own W_K and W_V.

Two options are ours, for small targets and short training. `standardized` centres and scales each
tapped channel by constants. `primed` adds b_k + g_k ⊙ P [c_{a−1}; N(E x_a)] to slot k: otherwise
all that a slot learns of the context must pass through the target's few, narrow value heads.
"""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.ops.attention import HIDDEN
from specjax.ops.linear import EXACT, Linear
from specjax.ops.norm import Norm, unit_rms
from specjax.ops.weights import Constant, Source
from specjax.settings import Context
from specjax.target.config import DecoderConfig
from specjax.target.decoder import Layer


@dataclasses.dataclass(frozen=True)
class BlockConfig:
    decoder: DecoderConfig  # The shape of the drafter's own layers.
    taps: tuple[int, ...]
    drafts: int
    mask_token: int
    context: Context = "concatenate"
    shifted: bool = False  # Slot k predicts the token after its position, not the one at it.
    primed: bool = False
    standardized: bool = False

    @property
    def slots(self) -> int:
        return self.drafts + (not self.shifted)


class Concatenation(nnx.Module):
    def __init__(self, source: Source, config: BlockConfig) -> None:
        shape = config.decoder
        self.fuse = Linear(source, {"fc": shape.width}, len(config.taps) * shape.width)
        self.norm = Norm(source, "hidden_norm", shape.width, shape.epsilon)
        self.query_width = shape.heads * shape.head_dim

    def __call__(
        self, taps: jax.Array, layers: nnx.List, count: jax.Array | None
    ) -> tuple[jax.Array, list[jax.Array]]:
        """The first layer's context [B,T,D], and each layer's keys and values [B,T,2G·E]."""
        context = self.norm(self.fuse(taps.reshape(*taps.shape[:2], -1), count))
        return context, [layer.qkv(context, count, skip=self.query_width) for layer in layers]


class Mixture(nnx.Module):
    def __init__(self, source: Source, config: BlockConfig) -> None:
        shape = config.decoder
        self.logits = source.variable({"layer_fusion_weights": shape.layers}, len(config.taps))
        self.norm = Norm(source, "hidden_norm", shape.width, shape.epsilon)
        outputs = dict.fromkeys(("k_proj_target", "v_proj_target"), shape.kv_heads * shape.head_dim)
        self.projections = nnx.List(
            Linear(source.scope(f"layers.{index}.self_attn"), outputs, shape.width)
            for index in range(shape.layers)
        )

    def __call__(
        self, taps: jax.Array, layers: nnx.List, count: jax.Array | None
    ) -> tuple[jax.Array, list[jax.Array]]:
        shares = jax.nn.softmax(self.logits[...].astype(jnp.float32)).astype(taps.dtype)
        contexts = [self.norm((taps * share[:, None]).sum(2)) for share in shares]
        return contexts[0], [p(c, count) for p, c in zip(self.projections, contexts, strict=True)]


CONTEXTS: dict[Context, type[Concatenation | Mixture]] = {
    "concatenate": Concatenation,
    "mixture": Mixture,
}


class Primer(nnx.Module):
    def __init__(self, source: Source, config: BlockConfig) -> None:
        width = config.decoder.width
        self.project = Linear(source, {"proj": width}, 2 * width)
        self.gains = source.variable({"slot_gains": config.slots}, width)
        self.offsets = source.variable({"slot_offsets": config.slots}, width)
        self.epsilon = config.decoder.epsilon

    def __call__(self, context: jax.Array, anchor: jax.Array) -> jax.Array:
        primer = self.project(jnp.concatenate([context, unit_rms(anchor, self.epsilon)], axis=-1))
        return (primer[:, :, None] * self.gains[...] + self.offsets[...]).astype(anchor.dtype)


class Backbone(nnx.Module):
    """Every weight that a block drafter trains and stores."""

    def __init__(self, source: Source, config: BlockConfig) -> None:
        self.config, shape = config, config.decoder
        self.tap_mean, self.tap_scale = (
            source.variable({name: len(config.taps)}, shape.width, kind=Constant)
            if config.standardized
            else None
            for name in ("tap_mean", "tap_scale")
        )
        self.context = CONTEXTS[config.context](source, config)
        self.primer = Primer(source.scope("primer"), config) if config.primed else None
        self.layers = nnx.List(
            Layer(source.scope(f"layers.{index}"), shape) for index in range(shape.layers)
        )
        self.norm = Norm(source, "norm", shape.width, shape.epsilon)

    def angles(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.config.decoder.rotary(positions, self.config.decoder.head_dim)

    def read(
        self, taps: jax.Array, count: jax.Array | None = None
    ) -> tuple[jax.Array, list[jax.Array]]:
        """From taps [B,T,F,D], the context [B,T,D] and each layer's keys and values of it."""
        if self.tap_mean is not None and self.tap_scale is not None:
            taps = ((taps - self.tap_mean[...]) * self.tap_scale[...]).astype(taps.dtype)
        return self.context(taps, self.layers, count)

    def enter(self, anchor: jax.Array, mask: jax.Array, context: jax.Array) -> jax.Array:
        """Slots [B,A,slots,D], from anchors' embeddings and the contexts before them [B,A,D]."""
        is_anchor = (jnp.arange(self.config.slots) == 0)[:, None]
        x = jnp.where(is_anchor, anchor[:, :, None], mask)
        return x if self.primer is None else x + self.primer(context, anchor)

    def leave(self, x: jax.Array) -> jax.Array:
        """From slots [...,slots,D], the states [...,K,D] that predict the drafts."""
        return self.norm(x[..., -self.config.drafts :, :])

    def teacher_forced(
        self, taps: jax.Array, anchors: jax.Array, embedded: jax.Array, mask: jax.Array
    ) -> jax.Array:
        """States [B,A,K,D] for blocks at `anchors` [B,A] of sequences with `taps` [B,T,F,D].

        A block sees the context strictly before its anchor, and itself: what it sees in decoding.
        """
        context, keys_and_values = self.read(taps)
        newest = jnp.take_along_axis(context, anchors[..., None] - 1, axis=1, mode="clip")
        x = self.enter(embedded, mask, newest)
        positions = jnp.arange(taps.shape[1])
        angles = self.angles(anchors[..., None] + jnp.arange(self.config.slots))
        earlier = (positions < anchors[..., None])[:, None, :, None, None]  # [B,1,A,1,1,T]
        for layer, kv in zip(self.layers, keys_and_values, strict=True):
            _, old_keys, old_values = layer.attention.split(kv, self.angles(positions))
            queries, keys, values = layer.attention.split(layer.project(x), angles)
            # s and n both run over a block's slots.
            old = jnp.einsum("basghe,btge->bgasht", queries, old_keys, precision=EXACT)
            own = jnp.einsum("basghe,bange->bgashn", queries, keys, precision=EXACT)
            scores = jnp.concatenate([jnp.where(earlier, old, HIDDEN), own], axis=-1)
            weights = jax.nn.softmax(scores.astype(jnp.float32) * layer.attention.dim**-0.5)
            old, own = jnp.split(weights.astype(x.dtype), [len(positions)], axis=-1)
            mixed = jnp.einsum("bgasht,btge->basghe", old, old_values, precision=EXACT)
            mixed += jnp.einsum("bgashn,bange->basghe", own, values, precision=EXACT)
            x = layer.finish(x, mixed.reshape(*x.shape[:3], -1))
        return self.leave(x)
