"""The network of a block drafter: DFlash (arXiv 2602.06036) and DFlare (arXiv 2606.02091).

Qwen3-style layers run a block of slots at once: the anchor's embedding, then the mask token's.
A slot attends to the whole block and to a context c_t for each position t before the anchor, made
from the target's taps h_t by

    concatenate (DFlash)   c_t = N(W [h_t¹; …; h_tᶠ]), read through the block's own W_K and W_V;
    mixture (DFlare)       c_tⁱ = N(Σ_j softmax(A_i)_j h_tʲ) for layer i, with its own W_K and W_V.

Three options are ours, for small targets and short training. `standardized` centres and scales each
tapped channel by constants, and `rescaled` does so by a linear map. `primed` adds
b_k + g_k ⊙ P [c_{a−1}; N(E x_a)] to slot k: otherwise all that a slot learns of the context must
pass through the target's few, narrow value heads.

A layer with a sliding window sees only the context in that window, and is causal within the block.
"""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.drafters.blueprint import BlockConfig
from specjax.drafters.convolutions import Convolutions, Map
from specjax.drafters.heads import HEADS, Confidence, Head
from specjax.drafters.learned import new_standardizer
from specjax.drafters.recipes import resolve
from specjax.ops.linear import Linear
from specjax.ops.matrices import unit_rms
from specjax.ops.norm import Norm
from specjax.ops.trees import take
from specjax.ops.weights import Source
from specjax.target.layers import Layer


class Concatenation(nnx.Module):
    def __init__(self, source: Source, config: BlockConfig) -> None:
        shape = config.decoder
        self.fuse = Linear(source, {"fc": shape.width}, len(config.taps) * shape.width)
        self.norm = Norm(source, "hidden_norm", shape.width, shape.epsilon)

    def __call__(
        self, taps: jax.Array, layers: nnx.List, count: jax.Array | None
    ) -> tuple[jax.Array, list[jax.Array]]:
        """The first layer's context [B,T,D], and each layer's keys and values [B,T,2G·E]."""
        context = self.norm(self.fuse(taps.reshape(*taps.shape[:2], -1), count))
        return context, [layer.qkv(context, count, skip=1) for layer in layers]


class Mixture(nnx.Module):
    def __init__(self, source: Source, config: BlockConfig) -> None:
        shape = config.decoder
        self.logits = source.variable("layer_fusion_weights", shape.layers, len(config.taps))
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


CONTEXTS: dict[str, type[nnx.Module]] = {"concatenate": Concatenation, "mixture": Mixture}


class Primer(nnx.Module):
    def __init__(self, source: Source, config: BlockConfig) -> None:
        width = config.decoder.width
        self.project = Linear(source, {"proj": width}, 2 * width)
        self.gains = source.variable("slot_gains", config.slots, width)
        self.offsets = source.variable("slot_offsets", config.slots, width)
        self.epsilon = config.decoder.epsilon

    def __call__(self, context: jax.Array, anchor: jax.Array) -> jax.Array:
        primer = self.project(jnp.concatenate([context, unit_rms(anchor, self.epsilon)], axis=-1))
        return (primer[:, :, None] * self.gains[...] + self.offsets[...]).astype(anchor.dtype)


class Backbone(nnx.Module):
    """Every weight that a block drafter trains and stores."""

    def __init__(self, source: Source, config: BlockConfig, outputs: int) -> None:
        self.config, shape = config, config.decoder
        self.standardize = new_standardizer(source, config)
        self.context = resolve("context", config.context, CONTEXTS, nnx.Module)(source, config)
        self.primer = Primer(source.scope("primer"), config) if config.primed else None
        self.layers = nnx.List(
            Layer(source.scope(f"layers.{index}"), shape, window)
            for index, window in enumerate(shape.windows)
        )
        self.convolutions = nnx.List(
            Convolutions(source.scope(f"layers.{index}"), shape.width)
            for index in range(shape.layers * config.convolved)
        )
        self.norm = Norm(source, "norm", shape.width, shape.epsilon)
        kind = config.head.kind
        head = None if kind == "none" else resolve("head", kind, HEADS, Head)
        self.head = head(source, config.head, shape, outputs) if head else None
        self.confidence = Confidence(source, config.head, shape) if config.head.confidence else None

    def angles(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.config.decoder.rotary(positions, self.config.decoder.head_dim)

    def read(
        self, taps: jax.Array, count: jax.Array | None = None
    ) -> tuple[jax.Array, list[jax.Array]]:
        """From taps [B,T,F,D], the context [B,T,D] and each layer's keys and values of it."""
        taps = self.standardize(taps) if self.standardize else taps
        return self.context(taps, self.layers, count)

    def enter(self, anchor: jax.Array, mask: jax.Array, context: jax.Array) -> jax.Array:
        """Slots [B,A,slots,D], from anchors' embeddings and the contexts before them [B,A,D]."""
        is_anchor = (jnp.arange(self.config.slots) == 0)[:, None]
        x = jnp.where(is_anchor, anchor[:, :, None], mask)
        return x if self.primer is None else x + self.primer(context, anchor)

    def run(
        self, index: int, x: jax.Array, attend: Map, count: jax.Array | None = None
    ) -> jax.Array:
        """Layer `index` on slots [...,slots,D]. `attend` mixes their queries, keys and values."""
        layer = self.layers[index]
        if self.convolutions:
            return self.convolutions[index](layer, x, attend)
        return layer.finish(x, attend(layer.project(x, count)), count)

    def leave(self, x: jax.Array) -> jax.Array:
        """From slots [...,slots,D], the states [...,K,D] that predict the drafts."""
        return self.norm(x[..., -self.config.drafts :, :])

    def reach(self, layer: Layer, anchors: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Which slots each slot sees [slots,slots], and where its window ends [...,slots]."""
        config, slot = self.config, jnp.arange(self.config.slots)
        positions = anchors[..., None] + (0 * slot - 1 if config.anchored_windows else slot)
        window = layer.attention.window
        behind = slot[:, None] - slot
        mask = (behind >= 0) | (not (window and config.causal_windows))
        return mask & ((behind < window) | (not window or config.anchored_windows)), positions

    def unroll(
        self,
        taps: jax.Array,
        anchors: jax.Array,
        positions: jax.Array,
        embedded: jax.Array,
        mask: jax.Array,
        rematerialize: bool,
    ) -> jax.Array:
        """States [B,A,K,D] for blocks at `anchors` [B,A] of sequences with `taps` [B,T,F,D].

        A block sees the context strictly before its anchor, and itself: what it sees in decoding.
        """
        keep = jax.checkpoint if rematerialize else lambda function: function
        context, keys_and_values = keep(Backbone.read)(self, taps)
        x = self.enter(embedded, mask, take(context, anchors - 1))
        first = anchors - take(positions, anchors)  # Of each anchor's sequence.
        angles = self.angles((anchors - first)[..., None] + jnp.arange(self.config.slots))

        def run(index: int, network: Backbone, x: jax.Array, kv: jax.Array) -> jax.Array:
            attention = network.layers[index].attention
            _, keys, values = attention.split(kv, self.angles(positions))
            sees, places = self.reach(network.layers[index], anchors)

            def attend(qkv: jax.Array) -> jax.Array:
                queries, own_keys, own_values = attention.split(qkv, angles)
                return attention.over_blocks(
                    queries, (own_keys, own_values), sees, (keys, values), first, anchors, places
                )

            return network.run(index, x, attend)

        for index, kv in enumerate(keys_and_values):
            x = keep(functools.partial(run, index))(self, x, kv)
        return self.leave(x)
