"""One decoder for Llama, Mistral, Qwen2 and Qwen3, dense or with experts."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.ops.attention import Attention, Cache, Span, chain
from specjax.ops.linear import Embedding, Linear
from specjax.ops.norm import Norm
from specjax.ops.weights import Source
from specjax.target.config import DecoderConfig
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
    hidden: jax.Array  # [B,T,D], after the final norm.
    taps: jax.Array  # [B,T,F,D]
    caches: list[Cache]


class Decoder(nnx.Module):
    def __init__(self, source: Source, config: DecoderConfig) -> None:
        self.config, self.mesh, self.kernels = config, source.mesh, source.kernels
        body = source.scope("model")
        self.embedding = Embedding(body, config.vocabulary, config.width)
        self.layers = nnx.List(
            Layer(
                body.scope(f"layers.{index}"), config, window, sparse=index in config.sparse_layers
            )
            for index, window in enumerate(config.windows)
        )
        self.norm = Norm(body, "norm", config.width, config.epsilon)
        head = "model.embed_tokens" if config.tied_head else "lm_head"
        self.head = Linear(source, {head: config.vocabulary}, config.width)

    def new_caches(self, batch: int, slots: int) -> list[Cache]:
        dtype = self.embedding.dtype
        return [layer.attention.new_cache(batch, slots, dtype) for layer in self.layers]

    def __call__(
        self, tokens: jax.Array, span: Span, caches: list[Cache], taps: tuple[int, ...] = ()
    ) -> Decoded:
        """Runs new tokens [B,T]: a prompt, one token or a draft.

        Tap l is the residual stream after zero-based block l. One past the last is `hidden`,
        and −1 is the embedding.
        """
        x = self.embedding(tokens)
        angles = self.config.rotary(span.positions, self.config.head_dim)
        streams, written = [x], []
        for layer, cache in zip(self.layers, caches, strict=True):
            mixed, cache = layer.attention(layer.project(x, span.count), cache, span, angles)
            x = layer.finish(x, mixed, span.count)
            streams.append(x)
            written.append(cache)
        streams.append(self.norm(x))
        tapped = jnp.stack([streams[t + 1] for t in taps], 2) if taps else x[:, :, None][:, :, :0]
        return Decoded(streams[-1], tapped, written)

    def read(self, tokens: jax.Array, length: jax.Array, taps: tuple[int, ...]) -> jax.Array:
        """The taps [B,T,F,D] of whole sequences [B,T]."""
        batch, size = tokens.shape
        span = dataclasses.replace(chain(jnp.zeros(batch, jnp.int32), length, size), whole=True)
        if not (self.mesh and self.mesh.fully_sharded):
            return self(tokens, span, self.new_caches(batch, size), taps).taps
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
