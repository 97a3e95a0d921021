"""Each family's attention, brought to the one form that the back ends compute."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from specjax.ops.attention import Attention
from specjax.ops.heads import Angles, Heads
from specjax.ops.linear import Linear
from specjax.ops.matrices import unit_rms
from specjax.ops.norm import Norm
from specjax.ops.state import KVCache
from specjax.ops.weights import Source
from specjax.target.architecture import AttentionSpec, LatentAttentionSpec
from specjax.target.mixer import ForwardPass, Mixer

_LATENT_EPSILON = 1e-6  # Whatever the config says.
Gates = jax.Array | None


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
        source = source.scope("self_attn")
        self.spec, self.index, self.epsilon = spec, index, epsilon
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

    def angles(self, positions: jax.Array) -> Angles:
        """For every pair of a head's channels. Those that do not turn come last."""
        own = self.spec.positions
        cos, sin = (x[..., : own.turning // 2] for x in own.rotary(positions, own.channels))
        still = [(0, 0)] * positions.ndim + [(0, (self.spec.head_dim - own.turning) // 2)]
        return jnp.pad(cos, still, constant_values=1), jnp.pad(sin, still)

    def project(
        self, x: jax.Array, norm: Norm, positions: jax.Array, count: jax.Array | None = None
    ) -> tuple[jax.Array, Gates]:
        """Queries, keys and values [...,(H+2G)·E]. A layer that borrows has queries alone."""
        spec, lead, gates = self.spec, x.shape[:-1], None
        projected = self.qkv(x, count, norm=norm)
        if spec.is_plain:
            return projected, None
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
        return jnp.concatenate([self._paired(queries), kv], axis=-1), gates

    def finish(self, mixed: jax.Array, gates: Gates) -> jax.Array:
        """From attention's result to what `output` takes."""
        return mixed if gates is None else mixed * jax.nn.sigmoid(gates)

    def __call__(
        self, x: jax.Array, norm: Norm, state: KVCache, forward: ForwardPass
    ) -> tuple[jax.Array, KVCache]:
        spec, span, heads = self.spec, forward.span, self.heads
        qkv, gates = self.project(x, norm, span.positions, span.count)
        if spec.borrows_from is not None:  # It writes the lender's keys and values again.
            kv, key_gain = forward.lent[spec.borrows_from]
            qkv, heads = jnp.concatenate([qkv, kv], axis=-1), heads._replace(key_gain=key_gain)
        elif not spec.is_plain:
            forward.lent[self.index] = (qkv[..., spec.heads * spec.head_dim :], heads.key_gain)
        kind = (spec.positions, spec.head_dim)
        if kind not in forward.angles:
            forward.angles[kind] = self.angles(span.positions)
        mixed, state = self.attention(qkv, state, span, forward.angles[kind], heads)
        return self.finish(mixed, gates), state


class LatentAttention(SelfAttention):
    """DeepSeek's MLA (arXiv 2405.04434). We cache each head's keys and values, not the latent."""

    spec: LatentAttentionSpec

    def __init__(
        self, source: Source, spec: LatentAttentionSpec, width: int, epsilon: float, index: int = 0
    ) -> None:
        source, self.spec, self.index = source.scope("self_attn"), spec, index
        queries, rotary = spec.heads * spec.head_dim, spec.positions.channels
        first = {"q_a_proj": spec.query_rank} if spec.query_rank else {"q_proj": queries}
        self.narrow = Linear(source, first | {"kv_a_proj_with_mqa": spec.kv_rank + rotary}, width)
        if spec.query_rank:
            self.query_norm = Norm(source, "q_a_layernorm", spec.query_rank, _LATENT_EPSILON)
            self.widen_queries = Linear(source, {"q_b_proj": queries}, spec.query_rank)
        self.latent_norm = Norm(source, "kv_a_layernorm", spec.kv_rank, _LATENT_EPSILON)
        each = spec.head_dim - rotary + spec.value_dim
        self.widen_latent = Linear(source, {"kv_b_proj": spec.heads * each}, spec.kv_rank)
        self.attention = Attention(source, spec.heads, spec.head_dim, None)
        self.output = Linear(source, {"o_proj": width}, spec.heads * spec.value_dim)

    def _joined(self, still: jax.Array, turning: jax.Array) -> jax.Array:
        """Heads [...,H·E] from their two parts [...,H,n]."""
        if self.spec.interleaved:
            turning = jnp.concatenate([turning[..., 0::2], turning[..., 1::2]], axis=-1)
        return self._paired(jnp.concatenate([turning, still], -1).reshape(*still.shape[:-2], -1))

    def project(
        self, x: jax.Array, norm: Norm, positions: jax.Array, count: jax.Array | None = None
    ) -> tuple[jax.Array, Gates]:
        spec, by_head = self.spec, (*x.shape[:-1], self.spec.heads, -1)
        still, first = spec.head_dim - spec.positions.channels, self.narrow.sizes[0]
        narrow = self.narrow(x, count, norm=norm)
        queries, latent, turning = jnp.split(narrow, [first, first + spec.kv_rank], axis=-1)
        if spec.query_rank:
            queries = self.widen_queries(queries, count, norm=self.query_norm)
        queries = self._joined(*jnp.split(queries.reshape(by_head), [still], axis=-1))
        wide = self.widen_latent(latent, count, norm=self.latent_norm).reshape(by_head)
        keys, values = jnp.split(wide, [still], axis=-1)
        keys = self._joined(keys, jnp.repeat(turning[..., None, :], spec.heads, axis=-2))
        padding = [(0, 0)] * x.ndim + [(0, spec.head_dim - spec.value_dim)]
        values = jnp.pad(values, padding).reshape(keys.shape)
        return jnp.concatenate([queries * spec.sharpness, keys, values], axis=-1), None

    def finish(self, mixed: jax.Array, gates: Gates) -> jax.Array:
        heads = mixed.reshape(*mixed.shape[:-1], self.spec.heads, -1)
        return heads[..., : self.spec.value_dim].reshape(*mixed.shape[:-1], -1)
