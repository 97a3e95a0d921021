"""The table of an adaptive budget, timed on the very programs that will serve.

`specjax.adaptive_budget` compiles programs of its own, which would double the server's start.
"""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

from specjax.decode import adaptive, paged
from specjax.decode.adaptive import AdaptiveBudget
from specjax.decode.driver import Driver
from specjax.decode.grammar import Guide
from specjax.decode.rows import PagedRows
from specjax.decode.scheduler import Scheduler
from specjax.drafters.interface import History
from specjax.perf.costs import convex

_REPEATS = 3  # Of which the quickest counts, since other work only ever adds time.
_CONTEXT = 512  # Tokens in each row. The times of real rounds correct for other lengths.


class _Bench:
    """A paged batch of random text."""

    def __init__(self, paged_rows: PagedRows, driver: Driver) -> None:
        runner, pool = paged_rows.runner, paged_rows.pool
        rows, capacity = runner.concurrency, runner.capacity
        self._runner, self._driver = runner, driver
        self._length = max(1, min(_CONTEXT, runner.longest - 2 * runner.budget))
        vocabulary = runner.target.config.vocabulary
        self._text = np.random.default_rng(0).integers(
            vocabulary, size=(rows, capacity), dtype="i4"
        )
        table = 1 + np.arange(rows * capacity // pool.page_size, dtype=np.int32) % pool.size
        limit = jnp.array(np.full(rows, runner.longest, np.int32))
        batch = runner.bind(paged.set_table)(paged_rows.batch, table.reshape(rows, -1))
        self.batch = batch._replace(controls=batch.controls._replace(limit=limit))

    def round(self, size: int, rows: int, guide: Guide | None = None) -> tuple[float, int]:
        """Its milliseconds, and the tokens that it verified."""
        runner, each = self._runner, np.arange(self._runner.concurrency, dtype=np.int32)
        history = History._make([self._text, np.full_like(each, self._length), each < rows])
        batch = self.batch._replace(history=jax.tree.map(jnp.array, history))
        program, free = runner.program_for(size - 1, []), np.zeros(len(each) * (size - 1), "f4")
        hints = self._driver.hints(program, {}, free)
        hints = hints._replace(guide=guide or hints.guide)
        jax.block_until_ready(batch)
        began = time.perf_counter()
        self.batch, counts = jax.block_until_ready(
            self._driver.run(batch, range(rows), 1, program, hints)
        )
        return 1e3 * (time.perf_counter() - began), rows + int(np.sum(np.array(counts.verified)))

    def forward_pass(self, tokens: int) -> tuple[float, int]:
        """A round of so many tokens in the fewest rows, with nothing for the drafter to do."""
        runner, size = self._runner, self._runner.budget
        guide = Guide.none(runner.concurrency, size - 1, runner.target.config.vocabulary)
        widths = np.clip(tokens - size * np.arange(runner.concurrency), 0, size)
        guide.rows[:], guide.confidence[:], guide.length[:] = True, 1, np.maximum(widths - 1, 0)
        return self.round(size, int((widths > 0).sum()), guide)


def measure_budget(scheduler: Scheduler) -> AdaptiveBudget:
    """Of a paged scheduler that has no requests."""
    runner, idle, driver = scheduler.runner, scheduler.rows, scheduler.driver
    assert isinstance(idle, PagedRows)
    load, largest = runner.concurrency, runner.budget
    padded, most = not runner.target.backend.tuning.skips_padding, load * largest
    # Where padding is free, prices shorten a round, and only no drafting at all needs a program.
    sizes = adaptive.sizes(largest) if padded else [1, largest]
    counts = sorted({most, *(2**power for power in range(most.bit_length()))})
    loads, bench = sorted({1, *driver.widths}), _Bench(idle, driver)
    timings = [functools.partial(bench.forward_pass, tokens) for tokens in counts]
    timings += [functools.partial(bench.round, size, rows) for size in sizes for rows in loads]
    turns = np.array([[time_it() for time_it in timings] for _ in range(1 + _REPEATS)])
    ms, verified = turns[1:].min(0).T  # The first turn compiles.
    bench.round(1, rows=0)  # It leaves every row idle.
    idle.batch = bench.batch

    line = np.interp(np.arange(most + 1), counts, ms[: len(counts)])
    pass_ms = np.full_like(line, line[0]) if padded else convex(line)
    extra = (ms - pass_ms[verified.astype(int)])[len(counts) :].reshape(len(sizes), -1)
    overheads = {
        size: np.interp(np.arange(load + 1), loads, own)
        for size, own in zip(sizes, extra, strict=True)
    }
    return AdaptiveBudget(pass_ms, overheads, padded, corrected=True)
