"""The batch, as the host holds it: how a request comes into a row, finds room, and leaves."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from specjax.decode import paged
from specjax.decode.batch import Batch, Chunk
from specjax.decode.ongoing import Ongoing
from specjax.decode.pool import Lease, PagePool, Paging
from specjax.decode.runner import Runner, state_shapes
from specjax.io.errors import require
from specjax.ops.state import all_rewind
from specjax.target.loading import Target

_SNAPSHOTS = 8  # Beside one for each row.


def paging_for(prompts: Sequence[Sequence[int]], target: Target) -> Paging | None:
    """For work whose prompts are known: pages, if two of them begin alike for two pages.

    A mesh keeps a cache for each row, since it splits them by row.
    """
    size = 2 * Paging.page_size
    openings = [tuple(prompt[:size]) for prompt in prompts if len(prompt) > size]
    return Paging() if len(set(openings)) < len(openings) and not target.mesh else None


class Rows:
    """Each has a KV cache of its own, as long as a request can be. Nothing is reused."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._batch: Batch | None = None
        self._apart: dict[int, Batch] = {}  # For prefill, by their size.

    @property
    def batch(self) -> Batch:
        """It is allocated at first use."""
        self._batch = self._batch or self._allocate()
        return self._batch

    @batch.setter
    def batch(self, batch: Batch) -> None:
        self._batch = batch

    def _allocate(self) -> Batch:
        return self.runner.new_batch()

    @property
    def usage(self) -> float:
        """The share of a paged cache that running requests hold."""
        return 0.0

    def admit(self, row: int, own: Ongoing, positions: int) -> bool:
        """Whether there was room for so many positions."""
        return True

    def reserve(self, row: int, positions: int) -> bool:
        return True

    def prefill(self, starting: Mapping[int, Ongoing], size: int) -> list[int]:
        """Runs some of each prompt, in a forward pass of `size` rows. Gives those that are done."""
        runner, requests = self.runner, [own.request for own in starting.values()]
        if runner.concurrency == 1:
            self.batch = runner.prefill(requests[0], self._batch)
        else:  # In rows of its own, prefill compiles once for any concurrency.
            apart = self._apart.pop(size, None) or runner.new_batch(size)
            self._apart[size] = apart = runner.prefill_many(requests, apart)
            for source, row in enumerate(starting):
                self.batch = runner.place(self.batch, apart, row, source)
        return list(starting)

    def release(self, row: int, own: Ongoing, finish_reason: str | None) -> None:
        """Of a row that is idle."""


@dataclasses.dataclass
class _Tenancy:
    lease: Lease
    computed: int  # Positions that prefill has run, or found cached.
    stops: list[int]  # Positions after which prefill leaves a snapshot.
    is_decoding: bool = False


class PagedRows(Rows):
    """They share a pool of pages, and with it the prefixes that their texts share."""

    def __init__(self, runner: Runner, paging: Paging, keeps_drafter_state: bool) -> None:
        super().__init__(runner)
        size = paging.page_size
        per_row = runner.capacity // size
        pages = paging.pages or (runner.concurrency + 1) * per_row
        require(
            pages * size >= runner.longest + runner.scratch,
            f"The KV cache has {pages} pages of {size} tokens, but one request can need "
            f"{runner.longest + runner.scratch} with its drafts. Enlarge it, or shorten requests.",
        )
        states = state_shapes(runner.target, runner.drafter)
        self._needs_snapshots = keeps_drafter_state or not all_rewind(states)
        self.pool = PagePool(
            pages,
            size,
            paging.eviction,
            # An EAGLE row depends on the next token. Where drafts can change a sample, so that no
            # row may be stale, a page is reused only before the same token.
            lookahead=0 if runner.reproducible else 1,
            snapshots=(runner.concurrency + _SNAPSHOTS) * self._needs_snapshots,
        )
        self._tenancies: dict[int, _Tenancy] = {}
        self._table = np.zeros((runner.concurrency, per_row), np.int32)

    def _allocate(self) -> Batch:
        runner, pool = self.runner, self.pool
        sizes = (runner.concurrency, runner.capacity, pool.size + 1, pool.page_size)
        return runner.bind(paged.empty, *sizes, donate=False)(runner.idle_controls)

    @property
    def usage(self) -> float:
        return self.pool.in_use / self.pool.size

    def admit(self, row: int, own: Ongoing, positions: int) -> bool:
        lease = self.pool.acquire(own.to_prefill, own.request.salt, positions)
        if lease is None:
            return False
        size = self.pool.page_size
        cached = lease.shared * size
        # Where it left a cached text, others may too. A repeat or a next turn leaves it at its end.
        stops = {lease.known * size, (len(own.to_prefill) - 1) // size * size}
        stops = {stop for stop in stops if stop > cached and self._needs_snapshots}
        self._tenancies[row] = _Tenancy(lease, cached, sorted(stops))
        if not own.token_ids:
            own.cached_tokens = cached
        runner, index = self.runner, np.int32(row)
        given = (runner.padded(own.tokens), runner.controls(own.request), np.int32(cached))
        self.batch = runner.bind(paged.begin)(self.batch, index, *given)
        if (snapshot := self.pool.snapshot(lease)) is not None:
            self.batch = runner.bind(paged.restore)(self.batch, index, snapshot)
        self._show_pages(row)
        return True

    def reserve(self, row: int, positions: int) -> bool:
        has_room = self.pool.grow(self._tenancies[row].lease, positions)
        self._show_pages(row)
        return has_room

    def prefill(self, starting: Mapping[int, Ongoing], size: int) -> list[int]:
        runner, chunks, idle = self.runner, [], size - len(starting)
        for row, own in starting.items():
            tenancy, end = self._tenancies[row], len(own.to_prefill)
            reach = min(tenancy.computed + runner.chunk, end, *tenancy.stops)
            chunks.append((reach - tenancy.computed, reach == end, bool(own.token_ids)))
            tenancy.computed, tenancy.is_decoding = reach, reach == end
        program = runner.program_for(0, [own.request for own in starting.values()])
        rows = np.array([*starting, *[runner.concurrency] * idle], np.int32)
        run = runner.bind(paged.prefill, program, runner.chunk)
        self.batch = run(self.batch, rows, Chunk.of([*chunks, *[(0, False, False)] * idle]))
        for row, own in starting.items():
            self._publish(row, own)
        return [row for row in starting if self._tenancies[row].is_decoding]

    def _publish(self, row: int, own: Ongoing) -> None:
        """What prefill has computed so far."""
        tenancy, runner, index = self._tenancies[row], self.runner, np.int32(row)
        reach = tenancy.computed
        self.pool.publish(tenancy.lease, own.tokens, min(reach, own.length - 1))
        self._show_pages(row)
        if reach in tenancy.stops:
            tenancy.stops.remove(reach)
            snapshot = runner.bind(paged.snapshot, donate=False)(self.batch, index)
            # Until it has been taken, the batch could not be donated, and would be copied.
            self.pool.keep_snapshot(tenancy.lease, jax.block_until_ready(snapshot))

    def release(self, row: int, own: Ongoing, finish_reason: str | None) -> None:
        tenancy = self._tenancies.pop(row)
        if tenancy.is_decoding:
            self.pool.publish(tenancy.lease, own.tokens, own.length - 1)
        self.pool.release(tenancy.lease, finish_reason, len(own.request.prompt), len(own.token_ids))

    def _show_pages(self, row: int) -> None:
        pages = np.zeros_like(self._table[row])
        indices = self._tenancies[row].lease.indices
        pages[: len(indices)] = indices
        if (pages != self._table[row]).any():
            self._table[row] = pages
            self.batch = self.runner.bind(paged.set_table)(self.batch, self._table.copy())
