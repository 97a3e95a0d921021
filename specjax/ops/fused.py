"""Causal attention over whole sequences by `jax.nn.dot_product_attention`, which can use cuDNN."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp

from specjax.ops.mesh import DATA, MODEL, Mesh

Implementation = Literal["xla", "cudnn"]


def causal(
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
def choose(dtype: jnp.dtype, dim: int) -> Implementation | None:
    """cuDNN, if on this card it runs and agrees with XLA."""
    if jax.default_backend() != "gpu" or dtype != jnp.bfloat16:
        return None
    queries, keys, values = jax.random.normal(jax.random.key(0), (3, 2, 64, 4, dim), dtype)
    given = (queries, keys[:, :, :2], values[:, :, :2])
    try:
        gap = float(jnp.abs(causal(*given, "cudnn") - causal(*given, "xla")).max())
    except (RuntimeError, ValueError):  # An old card, an odd width or no library.
        return None
    return "cudnn" if gap < 0.1 else None
