"""One decoder for Llama, Mistral, Qwen2 and Qwen3, dense or with experts."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.ops.attention import Attention
from specjax.ops.linear import Linear
from specjax.ops.norm import Norm
from specjax.ops.span import Kept, Span, chain
from specjax.ops.state import LayerState
from specjax.ops.weights import Source
from specjax.target.config import DecoderConfig
from specjax.target.ends import Ends
from specjax.target.experts import Experts


class Layer(nnx.Module):
    """A pre-norm block, in two halves so that drafters can attend in their own way between them."""

    def __init__(
        self,
        source: Source,
        config: DecoderConfig,
        window: int = 0,
        inputs: int | None = None,
        sparse: bool = False,
    ) -> None:
        """`inputs` is the width that attention reads, if that is not the residual stream's."""
        width, inner = config.width, config.mlp_width
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        attention, mlp = source.scope("self_attn"), source.scope("mlp")
        projections = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.attention_norm = Norm(source, "input_layernorm", width, config.epsilon)
        self.qkv = Linear(attention, projections, inputs or width, config.qkv_bias)
        norm_epsilon = config.epsilon if config.head_norms else None
        self.attention = Attention(
            attention, config.kv_heads, config.head_dim, norm_epsilon, window
        )
        self.output = Linear(attention, {"o_proj": width}, queries, config.output_bias)
        self.mlp_norm = Norm(source, "post_attention_layernorm", width, config.epsilon)
        self.kind = (window, sparse)  # Layers of one kind differ only in their weights.
        self.experts = Experts(mlp, config) if sparse else None
        if not sparse:
            halves = {"gate_proj": inner, "up_proj": inner}
            self.gate_up = Linear(mlp, halves, width, config.mlp_bias)
            self.down = Linear(mlp, {"down_proj": width}, inner, config.mlp_bias)

    def project(self, x: jax.Array, count: jax.Array | None = None) -> jax.Array:
        return self.qkv(x, count, norm=self.attention_norm)

    def finish(self, x: jax.Array, mixed: jax.Array, count: jax.Array | None = None) -> jax.Array:
        x = self.output(mixed, count, residual=x)
        if self.experts is not None:
            return x + self.experts(self.mlp_norm(x), count)
        return self.down(self.gate_up(x, count, norm=self.mlp_norm, gated=True), count, residual=x)


class Decoded(NamedTuple):
    final: jax.Array  # [B,T,D]: the last hidden state, after the final norm.
    hidden_states: jax.Array  # [B,T,F,D]: of the tapped layers.
    states: list[LayerState]  # Not yet committed.


class Decoder(Ends):
    def __init__(self, source: Source, config: DecoderConfig) -> None:
        super().__init__(source, config)
        self.layers = nnx.List(
            Layer(
                source.scope(f"model.layers.{index}"),
                config,
                window,
                sparse=index in config.sparse_layers,
            )
            for index, window in enumerate(config.windows)
        )

    def new_states(self, batch: int, capacity: int) -> list[LayerState]:
        dtype = self.embedding.dtype
        return [layer.attention.new_cache(batch, capacity, dtype) for layer in self.layers]

    def commit(self, states: list[LayerState], kept: Kept) -> list[LayerState]:
        return [state.commit(kept, self.backend) for state in states]

    def __call__(
        self, tokens: jax.Array, span: Span, states: list[Any], taps: tuple[int, ...] = ()
    ) -> Decoded:
        """Runs new tokens [B,T]: a prompt, one token or a draft.

        Tap l is the hidden state after zero-based layer l. One past the last is `final`, and −1 is
        the embedding.
        """
        x = self.embedding(tokens)
        angles = self.config.rotary(span.positions, self.config.head_dim)
        streams: list[jax.Array] = [x]
        written: list[LayerState] = []
        for layer, state in zip(self.layers, states, strict=True):
            mixed, state = layer.attention(layer.project(x, span.count), state, span, angles)
            x = layer.finish(x, mixed, span.count)
            streams.append(x)
            written.append(state)
        streams.append(self.norm(x))
        tapped = jnp.stack([streams[t + 1] for t in taps], 2) if taps else x[:, :, None][:, :, :0]
        return Decoded(streams[-1], tapped, written)

    def read(self, tokens: jax.Array, length: jax.Array, taps: tuple[int, ...]) -> jax.Array:
        """The hidden states [B,T,F,D] of whole sequences [B,T]."""
        batch, size = tokens.shape
        span = dataclasses.replace(chain(jnp.zeros(batch, jnp.int32), length, size), whole=True)
        if not (self.mesh and self.mesh.fully_sharded):
            return self(tokens, span, self.new_states(batch, size), taps).hidden_states
        # Unrolled, XLA may gather every layer's weights at once. A scan gathers one at a time.
        angles = self.config.rotary(span.positions, self.config.head_dim)

        def run(structure: Any, x: jax.Array, weights: list) -> tuple[jax.Array, jax.Array]:
            layer = jax.tree.unflatten(structure, weights)
            cache = layer.attention.new_cache(batch, size, x.dtype)
            x = layer.finish(x, layer.attention(layer.project(x), cache, span, angles)[0], length)
            return x, x

        streams = [self.embedding(tokens)]
        for _, group in itertools.groupby(self.layers, lambda own: own.kind):
            weights, structures = zip(*map(jax.tree.flatten, group), strict=True)
            stacked = list(map(jnp.stack, zip(*weights, strict=True)))
            _, outputs = jax.lax.scan(functools.partial(run, structures[0]), streams[-1], stacked)
            streams += jnp.unstack(outputs)
        streams.append(self.norm(streams[-1]))
        return jnp.stack([streams[t + 1] for t in taps], 2)
