"""A decoder's layer, put together from its row of the architecture."""

from typing import Any

import jax
from flax import nnx

from specjax.ops.attention import Attention
from specjax.ops.linear import Embedding, Linear
from specjax.ops.norm import Norm
from specjax.ops.state import LayerState
from specjax.ops.weights import Source
from specjax.target.architecture import (
    AttentionSpec,
    DeltaNetSpec,
    LatentAttentionSpec,
    LayerSpec,
    plain_layer,
)
from specjax.target.delta_net import GatedDeltaNet
from specjax.target.feed_forward import FEED_FORWARDS
from specjax.target.mixer import ForwardPass
from specjax.target.self_attention import LatentAttention, SelfAttention
from specjax.target.shape import DecoderConfig

MIXERS: dict[type, Any] = {
    AttentionSpec: SelfAttention,
    LatentAttentionSpec: LatentAttention,
    DeltaNetSpec: GatedDeltaNet,
}


class LayerEmbeddings(nnx.Module):
    """Gemma 4's: a short vector for each layer, from a table and from the token's embedding."""

    def __init__(self, source: Source, config: DecoderConfig, vocabulary: int, width: int) -> None:
        self.layers, size = config.layers, config.layers * width
        self.table = Embedding(source, vocabulary, size, "embed_tokens_per_layer", width**0.5)
        self.project = Linear(source, {"per_layer_model_projection": size}, config.width)
        self.norm = Norm(source, "per_layer_projection_norm", width, config.epsilon)

    def __call__(self, tokens: jax.Array, embedded: jax.Array, count: jax.Array) -> jax.Array:
        """[B,T,layers,width]"""
        shape = (*tokens.shape, self.layers, -1)
        projected = self.project(embedded, count).reshape(shape) * embedded.shape[-1] ** -0.5
        return (self.norm(projected) + self.table(tokens).reshape(shape)) * 2**-0.5


class _EmbeddingSublayer(nnx.Module):
    def __init__(self, source: Source, inner: int, width: int, epsilon: float) -> None:
        self.gate = Linear(source, {"per_layer_input_gate": inner}, width)
        self.project = Linear(source, {"per_layer_projection": width}, inner)
        self.norm = Norm(source, "post_per_layer_input_norm", width, epsilon)

    def __call__(self, x: jax.Array, embedded: jax.Array, count: jax.Array | None) -> jax.Array:
        return x + self.norm(self.project(jax.nn.gelu(self.gate(x, count)) * embedded, count))


class DecoderLayer(nnx.Module):
    """Pre-norm: a mixer and a feed-forward sublayer, each added to the residual stream."""

    def __init__(
        self, source: Source, spec: LayerSpec, width: int, epsilon: float, **mixer: int | None
    ) -> None:
        """`mixer` has further arguments for it, such as the layer's `index`."""

        def norm(name: str) -> Norm:
            return Norm(source, f"{name}_layernorm", width, epsilon)

        self.spec = spec
        self.attention_norm = norm("input")
        self.mixer = MIXERS[type(spec.mixer)](source, spec.mixer, width, epsilon, **mixer)
        self.mlp_norm = norm("pre_feedforward" if spec.output_norms else "post_attention")
        feed_forward = FEED_FORWARDS[type(spec.feed_forward)]
        self.feed_forward = feed_forward(source, spec.feed_forward, width, epsilon)
        if spec.output_norms:
            self.after_mixer, self.after_mlp = norm("post_attention"), norm("post_feedforward")
        if spec.own_embedding:
            self.embedding_sublayer = _EmbeddingSublayer(source, spec.own_embedding, width, epsilon)
        if spec.scaled:
            self.scale = source.variable("layer_scalar", 1)

    def finish(self, x: jax.Array, mixed: jax.Array, count: jax.Array | None = None) -> jax.Array:
        """The two sublayers from the mixer's result on, added to the stream `x` [B,T,D]."""
        if not self.spec.output_norms:  # The products then add the residuals themselves.
            x = self.mixer.output(mixed, count, residual=x)
            return self.feed_forward(x, self.mlp_norm, count, residual=x)
        x += self.after_mixer(self.mixer.output(mixed, count))
        return x + self.after_mlp(self.feed_forward(x, self.mlp_norm, count, residual=None))

    def __call__(
        self, x: jax.Array, state: Any, forward: ForwardPass, embedded: jax.Array | None = None
    ) -> tuple[jax.Array, LayerState]:
        """`embedded` [B,T,width] is the layer's own embedding, if it has one."""
        with jax.named_scope("attention"):
            mixed, state = self.mixer(x, self.attention_norm, state, forward)
        with jax.named_scope("feed_forward"):
            x = self.finish(x, mixed, forward.span.count)
        if embedded is not None:
            x = self.embedding_sublayer(x, embedded, forward.span.count)
        if self.spec.scaled:
            x *= self.scale[...]
        return x, state


class Layer(DecoderLayer):
    """A drafter's plain layer. It attends in its own way, between `project` and `finish`."""

    def __init__(
        self, source: Source, config: DecoderConfig, window: int = 0, inputs: int | None = None
    ) -> None:
        """`inputs` is the width that attention reads, if that is not the residual stream's."""
        spec = plain_layer(config, window)
        super().__init__(source, spec, config.width, config.epsilon, inputs=inputs)

    @property
    def qkv(self) -> Linear:
        return self.mixer.qkv

    @property
    def attention(self) -> Attention:
        return self.mixer.attention

    @property
    def output(self) -> Linear:
        return self.mixer.output

    @property
    def gate_up(self) -> Linear:
        return self.feed_forward.mlp.gate_up

    @property
    def down(self) -> Linear:
        return self.feed_forward.mlp.down

    def project(self, x: jax.Array, count: jax.Array | None = None) -> jax.Array:
        return self.qkv(x, count, norm=self.attention_norm)
