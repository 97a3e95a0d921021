"""Gated DeltaNet: Qwen3.5's and Qwen3-Next's linear attention. ops/delta.py has its rule."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from specjax.ops.delta import RecurrentState, Writes, ancestry_of, convolution_windows, delta_rule
from specjax.ops.linear import Linear
from specjax.ops.norm import Norm
from specjax.ops.span import Kept, Span, chain
from specjax.ops.weights import Source
from specjax.target.architecture import DeltaNetSpec
from specjax.target.mixer import ForwardPass, Mixer

_CHUNK = 64  # Tokens of a whole sequence that the delta rule takes at once.


class GatedDeltaNet(Mixer):
    def __init__(
        self, source: Source, spec: DeltaNetSpec, width: int, epsilon: float, index: int = 0
    ) -> None:
        source, self.spec, self.backend = source.scope("linear_attn"), spec, source.backend
        keys, values = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim
        heads, self.channels = spec.value_heads, 2 * keys + values
        if spec.interleaved:
            parts = {"in_proj_qkvz": self.channels + values, "in_proj_ba": 2 * heads}
        else:
            parts = {"in_proj_qkv": self.channels, "in_proj_z": values}
            parts |= {"in_proj_b": heads, "in_proj_a": heads}
        self.project = Linear(source, parts, width)
        self.convolution = source.variable("conv1d.weight", self.channels, 1, spec.kernel)
        exact = dataclasses.replace(source, dtype=jnp.float32)
        self.log_rate, self.time_bias = (exact.variable(n, heads) for n in ("A_log", "dt_bias"))
        self.norm = Norm(
            dataclasses.replace(source, gain_offset=0), "norm", spec.value_dim, epsilon
        )
        self.output = Linear(source, {"out_proj": width}, values)

    def new_state(self, batch: int, capacity: int, dtype: DTypeLike) -> RecurrentState:
        spec = self.spec
        return RecurrentState(
            jnp.zeros((batch, spec.value_heads, spec.key_dim, spec.value_dim), jnp.float32),
            jnp.zeros((batch, self.channels, spec.kernel - 1), dtype),
        )

    def _parts(self, projected: jax.Array) -> list[jax.Array]:
        """The convolution's input [B,T,C], the output's gate z, and b and a [B,T,H]."""
        spec, lead = self.spec, projected.shape[:2]
        parts = jnp.split(projected, np.cumsum(self.project.sizes[:-1]), axis=-1)
        if not spec.interleaved:
            return parts
        wide, narrow = (part.reshape(*lead, spec.key_heads, -1) for part in parts)
        values = spec.value_heads // spec.key_heads * spec.value_dim
        edges = np.cumsum([spec.key_dim, spec.key_dim, values])
        pieces = (*jnp.split(wide, edges, axis=-1), *jnp.split(narrow, 2, axis=-1))
        q, k, v, *others = (piece.reshape(*lead, -1) for piece in pieces)
        return [jnp.concatenate([q, k, v], axis=-1), *others]

    def _by_head(self, convolved: jax.Array) -> list[jax.Array]:
        """Queries, keys and values [B,H,T,width]."""
        spec, lead = self.spec, convolved.shape[:2]
        keys = spec.key_heads * spec.key_dim

        def unit(x: jax.Array) -> jax.Array:
            x = x.reshape(*lead, spec.key_heads, spec.key_dim)
            x *= jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)
            return jnp.repeat(x, spec.value_heads // spec.key_heads, axis=2)

        q, k, v = jnp.split(convolved, [keys, 2 * keys], axis=-1)
        heads = (unit(q) * spec.key_dim**-0.5, unit(k), v.reshape(*lead, spec.value_heads, -1))
        return [x.swapaxes(1, 2) for x in heads]

    def _mix(
        self, projected: jax.Array, state: RecurrentState, span: Span
    ) -> tuple[jax.Array, RecurrentState]:
        x, gate, b, a = self._parts(projected)
        ancestry = ancestry_of(span)
        windows = convolution_windows(x, state.recent, ancestry)
        kernel = self.convolution[...][:, 0].T
        convolved = jax.nn.silu((windows.astype(jnp.float32) * kernel).sum(2))
        queries, keys, values = self._by_head(convolved)
        step = jax.nn.softplus(a.astype(jnp.float32) + self.time_bias[...])
        log_a = (-jnp.exp(self.log_rate[...]) * step).swapaxes(1, 2)
        beta = jax.nn.sigmoid(b.astype(jnp.float32)).swapaxes(1, 2)
        outputs, updates, log_decay = delta_rule(
            state.matrix, queries, keys, values, log_a, beta, ancestry
        )
        mixed = self.norm(outputs.swapaxes(1, 2)).reshape(gate.shape) * jax.nn.silu(gate)
        writes = Writes(keys, updates, log_decay, ancestry, windows)
        return mixed.astype(x.dtype), dataclasses.replace(state, pending=writes)

    def _mix_whole(
        self, projected: jax.Array, state: RecurrentState, span: Span
    ) -> tuple[jax.Array, RecurrentState]:
        """In chunks that are committed one by one, since the rule is quadratic in its tokens."""
        batch, tokens, _ = projected.shape
        chunks = math.ceil(tokens / _CHUNK)
        padded = jnp.pad(projected, ((0, 0), (0, chunks * _CHUNK - tokens), (0, 0)))

        def take_chunk(state: RecurrentState, given: tuple) -> tuple[RecurrentState, jax.Array]:
            chunk, first = given
            own = chain(span.start + first, jnp.clip(span.count - first, 0, _CHUNK), _CHUNK)
            mixed, state = self._mix(chunk, state, own)
            return state.commit(Kept(own.start, own.count), self.backend), mixed

        given = (
            padded.reshape(batch, chunks, _CHUNK, -1).swapaxes(0, 1),
            _CHUNK * np.arange(chunks),
        )
        state, mixed = jax.lax.scan(take_chunk, state, given)
        return mixed.swapaxes(0, 1).reshape(batch, chunks * _CHUNK, -1)[:, :tokens], state

    def __call__(
        self, x: jax.Array, norm: Norm, state: RecurrentState, forward: ForwardPass
    ) -> tuple[jax.Array, RecurrentState]:
        span = forward.span
        mix = self._mix_whole if span.whole else self._mix
        return mix(self.project(x, span.count, norm=norm), state, span)
