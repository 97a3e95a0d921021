"""Pure functions on a batch whose KV caches are pools of pages, which all its rows share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from specjax.decode import batch as batches
from specjax.decode import round as rounds
from specjax.decode.adaptive import RoundCounts
from specjax.decode.batch import Batch, Models, Program, sharded
from specjax.decode.controls import Controls
from specjax.ops.state import KVCache


def _is_cache(part: Any) -> bool:
    return isinstance(part, KVCache)


def _map(on_cache: Callable, on_array: Callable, *trees: Any) -> Any:
    def either(*parts: Any) -> Any:
        return on_cache(*parts) if _is_cache(parts[0]) else on_array(*parts)

    return jax.tree.map(either, *trees, is_leaf=_is_cache)


def with_caches(tree: Any, other: Any) -> Any:
    """`tree`, but for its KV caches, which are `other`'s."""
    return _map(lambda cache, _: cache, lambda _, own: own, other, tree)


def _taken(x: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take(x, index.reshape(-1), axis=0, mode="clip")


def _row(batch: Batch, index: jax.Array) -> Batch:
    """`index` is [] or [R]. A row past the last is only padding, and `_with_row` drops it."""
    take = functools.partial(_taken, index=index)
    return _map(lambda cache: cache.with_table(take(cache.table)), take, batch)


def _with_row(models: Models, batch: Batch, row: Batch, index: jax.Array) -> Batch:
    def put(many: jax.Array, one: jax.Array) -> jax.Array:
        return many.at[index.reshape(-1)].set(one, mode="drop")

    return sharded(models, _map(lambda old, new: new.with_table(old.table), put, batch, row))


def empty(
    models: Models, one: Controls, rows: int, capacity: int, pages: int, page_size: int
) -> Batch:
    """The target's caches and the drafter's are paged alike, so one table serves them all."""
    dense = batches.empty(models, one, rows, capacity)
    return sharded(models, _map(lambda cache: cache.paged(pages, page_size), lambda x: x, dense))


def set_table(models: Models, batch: Batch, table: jax.Array) -> Batch:
    return sharded(models, _map(lambda cache: cache.with_table(table), lambda x: x, batch))


def begin(
    models: Models,
    batch: Batch,
    index: jax.Array,
    tokens: jax.Array,  # [S]
    controls: Controls,
    cached: jax.Array,  # []: the tokens that its pages hold already.
) -> Batch:
    """Gives a row a new request. It stays idle until its prefill is done."""
    old = _row(batch, index)
    row = with_caches(batches.reset(models, old, tokens[None], controls), old)
    history = row.history._replace(length=cached[None] + 1, active=jnp.zeros(1, bool))
    return _with_row(models, batch, row._replace(history=history), index)


def prefill(
    models: Models,
    batch: Batch,
    index: jax.Array,
    chunk: batches.Chunk,
    program: Program,
    size: int,
) -> Batch:
    row = batches.prefill(models, _row(batch, index), chunk, program, size)
    return _with_row(models, batch, row, index)


def run(
    models: Models,
    batch: Batch,
    index: jax.Array,  # [R]
    most: jax.Array,
    hints: rounds.Hints,
    program: Program,
) -> tuple[Batch, RoundCounts]:
    """Up to `most` rounds in those rows alone, so that the others cost nothing."""
    few, (prices, earlier, guide) = _row(batch, index), hints
    is_real = index < len(batch.history.active)
    few = few._replace(history=few.history._replace(active=few.history.active & is_real))
    own = rounds.Hints(
        None if prices is None else prices[: len(index) * program.drafts],
        earlier and earlier._replace(salts=_taken(earlier.salts, index)),
        jax.tree.map(lambda x: _taken(x, index), guide),
    )
    few, counts = rounds.run(models, few, most, own, program)
    return _with_row(models, batch, few, index), counts


def snapshot(models: Models, batch: Batch, index: jax.Array) -> Any:
    """What a row's layers and drafter remember outside their pages, such as a recurrent state."""
    row = _row(batch, index)
    return _map(lambda cache: None, lambda x: x, (row.layers, row.drafter))


def restore(models: Models, batch: Batch, index: jax.Array, kept: Any) -> Batch:
    """The inverse of `snapshot`."""
    row = _row(batch, index)
    layers, drafter = with_caches(kept, (row.layers, row.drafter))
    return _with_row(models, batch, row._replace(layers=layers, drafter=drafter), index)
