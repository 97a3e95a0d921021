"""The sublayers that mix tokens: attention, and Gated DeltaNet."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from specjax.ops.attention import Attention
from specjax.ops.delta import RecurrentState, Writes, ancestry_of, convolution_windows, delta_rule
from specjax.ops.heads import Angles, Heads
from specjax.ops.linear import Linear
from specjax.ops.matrices import unit_rms
from specjax.ops.norm import Norm
from specjax.ops.span import Kept, Span, chain
from specjax.ops.state import KVCache, LayerState
from specjax.ops.weights import Source
from specjax.target.architecture import AttentionSpec, DeltaNetSpec, Positions

_CHUNK = 64  # Tokens of a whole sequence that the delta rule takes at once.


@dataclasses.dataclass
class ForwardPass:
    """What the layers of one forward pass share."""

    span: Span
    # By layer: its keys and values before attention, and its keys' gain, for layers that borrow.
    lent: dict[int, tuple[jax.Array, jax.Array | None]] = dataclasses.field(default_factory=dict)
    _angles: dict[tuple[Positions, int], Angles] = dataclasses.field(default_factory=dict)

    def angles(self, spec: AttentionSpec) -> Angles:
        key = (spec.positions, spec.head_dim)
        if key not in self._angles:
            self._angles[key] = angles_at(spec, self.span.positions)
        return self._angles[key]


def angles_at(spec: AttentionSpec, positions: jax.Array) -> Angles:
    """For every pair of a head's channels. Those that do not turn come last."""
    own = spec.positions
    cos, sin = (x[..., : own.turning // 2] for x in own.rotary(positions, own.channels))
    still = [(0, 0)] * positions.ndim + [(0, (spec.head_dim - own.turning) // 2)]
    return jnp.pad(cos, still, constant_values=1), jnp.pad(sin, still)


class Mixer(nnx.Module):
    """Built from (a layer's source, its spec, the width, epsilon, the layer's index)."""

    output: Linear  # From what `__call__` gives to the residual stream.

    def new_state(self, batch: int, capacity: int, dtype: DTypeLike) -> LayerState:
        raise NotImplementedError

    def __call__(
        self, x: jax.Array, norm: Norm, state: Any, forward: ForwardPass
    ) -> tuple[jax.Array, LayerState]:
        """Of `x` [B,T,D], which it normalises first."""
        raise NotImplementedError


class SelfAttention(Mixer):
    def __init__(
        self,
        source: Source,
        spec: AttentionSpec,
        width: int,
        epsilon: float,
        index: int = 0,
        inputs: int | None = None,  # The width that it reads, if not the residual stream's.
    ) -> None:
        source, self.spec, self.index, self.epsilon = (
            source.scope("self_attn"),
            spec,
            index,
            epsilon,
        )
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        projections = {"q_proj": 2 * queries if spec.output_gate else queries}
        if spec.borrows_from is None:
            projections |= {"k_proj": keys} | ({} if spec.keys_as_values else {"v_proj": keys})
        self.qkv = Linear(source, projections, inputs or width, spec.qkv_bias)
        self.attention = Attention(
            source,
            spec.kv_heads,
            spec.head_dim,
            epsilon if spec.head_norms else None,
            spec.window,
            has_keys=spec.borrows_from is None,
        )
        self.output = Linear(source, {"o_proj": width}, queries, spec.output_bias)

    def new_state(self, batch: int, capacity: int, dtype: DTypeLike) -> KVCache:
        return self.attention.new_cache(batch, capacity, dtype)

    def _paired(self, x: jax.Array) -> jax.Array:
        """Orders heads [...,n·E] so that channel i turns with i + E/2, as the back ends expect."""
        dim, channels = self.spec.head_dim, self.spec.positions.channels
        if channels == dim:
            return x
        heads = x.reshape(*x.shape[:-1], -1, dim)
        first, second, rest, more = jnp.split(
            heads, [channels // 2, channels, (channels + dim) // 2], axis=-1
        )
        return jnp.concatenate([first, rest, second, more], axis=-1).reshape(x.shape)

    @property
    def heads(self) -> Heads:
        spec, heads = self.spec, self.attention.heads
        query_gain, key_gain = (
            None if gain is None else self._paired(gain)
            for gain in (heads.query_gain, heads.key_gain)
        )
        if query_gain is not None and spec.scale is not None:
            query_gain = query_gain * (spec.scale * math.sqrt(spec.head_dim))
        return heads._replace(query_gain=query_gain, key_gain=key_gain)

    def arrange(
        self, projected: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """From `qkv`'s result: queries [...,H·E], keys and values [...,2G·E], and output gates."""
        spec, lead, gates = self.spec, projected.shape[:-1], None
        queries, kv = jnp.split(projected, self.qkv.sizes[:1], axis=-1)
        if spec.output_gate:
            both = queries.reshape(*lead, spec.heads, 2, spec.head_dim)
            queries, gates = (part.reshape(*lead, -1) for part in jnp.unstack(both, axis=-2))
        if spec.query_growth:
            contexts = positions // spec.positions.rotary.original_context
            queries *= (1 + spec.query_growth * jnp.log1p(contexts))[..., None].astype(kv.dtype)
        if spec.borrows_from is None:
            keys, values = (kv, kv) if spec.keys_as_values else jnp.split(kv, 2, axis=-1)
            if spec.value_norm:
                by_head = values.reshape(*lead, spec.kv_heads, spec.head_dim)
                values = unit_rms(by_head, self.epsilon).reshape(values.shape)
            kv = jnp.concatenate([self._paired(keys), values], axis=-1)
        return self._paired(queries), kv, gates

    def __call__(
        self, x: jax.Array, norm: Norm, state: KVCache, forward: ForwardPass
    ) -> tuple[jax.Array, KVCache]:
        spec, span, heads, gates = self.spec, forward.span, self.heads, None
        qkv = self.qkv(x, span.count, norm=norm)
        if not spec.is_plain:
            queries, kv, gates = self.arrange(qkv, span.positions)
            if spec.borrows_from is None:
                forward.lent[self.index] = (kv, heads.key_gain)
            else:  # It writes the lender's keys and values again, to the lender's cache.
                kv, key_gain = forward.lent[spec.borrows_from]
                heads = heads._replace(key_gain=key_gain)
            qkv = jnp.concatenate([queries, kv], axis=-1)
        mixed, state = self.attention(qkv, state, span, forward.angles(spec), heads)
        return mixed if gates is None else mixed * jax.nn.sigmoid(gates), state


class GatedDeltaNet(Mixer):
    """Qwen3.5's and Qwen3-Next's linear attention. ops/delta.py has its rule."""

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
        self.norm = Norm(source, "norm", spec.value_dim, epsilon)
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


MIXERS: dict[type, Any] = {AttentionSpec: SelfAttention, DeltaNetSpec: GatedDeltaNet}
