"""The back end for NVIDIA's GPUs: XLA, with cuDNN's attention over whole sequences."""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp

from specjax.ops.backend import Backend, KeysValues
from specjax.ops.heads import Angles, Heads
from specjax.ops.mesh import DATA, MODEL, Mesh
from specjax.ops.pages import Table
from specjax.ops.span import Span

Implementation = Literal["xla", "cudnn"]


def _causal(
    queries: jax.Array,  # [B,T,H,E]
    keys: jax.Array,  # [B,T,G,E]
    values: jax.Array,
    implementation: Implementation,
    mesh: Mesh | None = None,
) -> jax.Array:
    attend = functools.partial(
        jax.nn.dot_product_attention, is_causal=True, implementation=implementation
    )
    if mesh is None:
        return attend(queries, keys, values)
    spec = mesh.sharding(keys.shape, (DATA, None, MODEL)).spec
    each = jax.shard_map(attend, mesh=mesh.devices, in_specs=spec, out_specs=spec, check_vma=False)
    return each(queries, keys, values)


@functools.cache
def _cudnn_agrees(dim: int) -> bool:
    queries, keys, values = jax.random.normal(jax.random.key(0), (3, 2, 64, 4, dim), jnp.bfloat16)
    given = (queries, keys[:, :, :2], values[:, :, :2])
    try:
        return float(jnp.abs(_causal(*given, "cudnn") - _causal(*given, "xla")).max()) < 0.1
    except (RuntimeError, ValueError):  # An old card, an odd width or no library.
        return False


@dataclasses.dataclass(frozen=True)
class FusedAttention(Backend):
    head_dim: int  # The width at which it was tried.
    implementation: Implementation = "cudnn"

    @classmethod
    def open(cls, dtype: jnp.dtype, head_dim: int, mesh: Mesh | None) -> Backend | None:
        """If on this card cuDNN runs, and agrees with XLA."""
        return cls(head_dim) if dtype == jnp.bfloat16 and _cudnn_agrees(head_dim) else None

    @property
    def name(self) -> str:
        return "cudnn"

    def attend(
        self,
        heads: Heads,
        qkv: jax.Array,
        cache: KeysValues,
        span: Span,
        angles: Angles,
        table: Table = None,
    ) -> tuple[jax.Array, KeysValues]:
        # Where its mixed values go unused, XLA computes only the cache.
        mixed, cache = super().attend(heads, qkv, cache, span, angles, table)
        if span.whole and not heads.window and heads.dim == self.head_dim:
            queries, keys, values = heads.split(qkv, angles)
            queries = queries.reshape(*qkv.shape[:2], -1, heads.dim)
            fused = _causal(queries, keys, values, self.implementation, heads.mesh)
            mixed = fused.reshape(mixed.shape)
        return mixed, cache
