"""Each kernel on random inputs, through a back end, so that two back ends can be compared."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax.ops import span as spans
from specjax.ops.backend import XLA, Backend
from specjax.ops.heads import Heads
from specjax.ops.rotary import Rotary
from specjax.ops.trees import ancestry

Noise = Callable[..., jax.Array]  # Of a shape.


def _cached(backend: Backend, noise: Noise, dim: int) -> Any:
    """A tree over pages, in a window; and a chain over a dense cache. Each keeps a path."""
    start = jnp.array([141, 0, 70])
    chain = spans.chain(start, jnp.array([5, 80, 0]), 80)
    tree = spans.tree(start, jnp.array([6, 3, 0]), ancestry(jnp.array([[0, 0, 1, 2, 3]] * 3)))
    table = jnp.array(np.random.default_rng(0).permutation(30).reshape(3, 10), jnp.int32)
    cases = ((tree, table, 100, (30, 2, 16)), (chain, None, 0, (3, 2, 160)))
    results = []
    for span, pages, window, shape in cases:
        heads = Heads(2, dim, window, 1 + noise(dim) / 8, 1 + noise(dim) / 8, 1e-6, None)
        cache, angles = (noise(*shape, dim), noise(*shape, dim)), Rotary(1e4)(span.positions, dim)
        qkv = noise(*span.positions.shape, 10 * dim)
        mixed, cache = backend.attend(heads, qkv, cache, span, angles, pages)
        is_live = jnp.arange(qkv.shape[1]) < span.count[:, None]
        results += [jnp.where(is_live[..., None], mixed, 0), *cache]
        path = jnp.array([[0, 2, 4], [0, 2, 0], [0, 1, 3]])
        results += backend.compact(cache, start, path, jnp.array([3, 2, 0]), pages)
    return results


def _ranges(backend: Backend, noise: Noise, dim: int) -> Any:
    end = jnp.array([np.arange(50) * 3 + 1, np.arange(50) % 7 * 20 + 5])
    first, pulls = jnp.maximum(end - 90, 0), (noise(2, 50, 2, 3, dim), noise(2, 50, 2, 3))

    def attend(queries: jax.Array, keys: jax.Array, values: jax.Array) -> tuple[jax.Array, ...]:
        mixed, total = backend.attend_ranges(queries, keys, values, first, end)
        return mixed, total.astype(mixed.dtype)

    arrays = (noise(2, 50, 2, 3, dim), noise(2, 150, 2, dim), noise(2, 150, 2, dim))
    results, pull_back = jax.vjp(attend, *arrays)
    return results, pull_back(pulls)


def _grouped(backend: Backend, noise: Noise, dim: int) -> Any:
    sizes = jnp.array([37, 0, 1, 16, 3])
    return backend.multiply_groups(noise(60, 80), noise(5, 136, 80), sizes)[:57]


def _cutoff(backend: Backend, noise: Noise, dim: int) -> Any:
    logits = jnp.round(16 * noise(3, 9000).astype(jnp.float32)) / 4  # With ties.
    return (
        backend.leading(logits, jnp.array([[1], [40], [8000]]), by_mass=False),
        backend.leading(jax.nn.softmax(logits), jnp.array([[0.1], [0.6], [0.95]]), by_mass=True),
    )


TRIALS = {
    "attention over the KV cache": _cached,
    "flash attention": _ranges,
    "grouped products": _grouped,
    "top-k and top-p": _cutoff,
}


def run(name: str, backend: Backend, dtype: Any, dim: int) -> list[jax.Array]:
    rng = np.random.default_rng(0)
    results = TRIALS[name](backend, lambda *shape: jnp.array(rng.normal(size=shape), dtype), dim)
    return [x.astype(jnp.float32) for x in jax.tree.leaves(results)]


def error(name: str, backend: Backend, dtype: Any, dim: int) -> float:
    """The largest difference from XLA, over the largest value. NaN if either gives one."""
    ours, theirs = (jax.jit(functools.partial(run, name, b, dtype, dim))() for b in (backend, XLA))
    pairs = zip(jax.device_get(ours), jax.device_get(theirs), strict=True)
    return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))
