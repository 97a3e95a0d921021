"""What the host adds to rounds: the adaptive budget, earlier answers, and grammars."""

import functools
import time
from collections.abc import Collection, Mapping

import jax
import numpy as np

from specjax.decode import grammar, paged
from specjax.decode.adaptive import Controller, RoundCounts
from specjax.decode.batch import Batch, Program
from specjax.decode.grammar import Guide
from specjax.decode.ongoing import Ongoing
from specjax.decode.round import Hints
from specjax.decode.runner import Runner
from specjax.drafters.suffixes import Earlier, hashed, new_table, remember

Running = Mapping[int, Ongoing]  # By row.
_NARROWER = 4  # Each smaller batch has this many times fewer rows, and costs a compilation.


class Driver:
    def __init__(self, runner: Runner, controller: Controller | None, narrows: bool) -> None:
        """If it `narrows` a paged batch, a few requests run in a smaller one.

        Kernels skip idle rows, but XLA's arrays have them, and a server is mostly far from full.
        """
        self._runner, self._controller = runner, controller
        self.widths = [runner.concurrency]  # In rising order.
        while narrows and self.widths[0] >= _NARROWER:
            self.widths.insert(0, self.widths[0] // _NARROWER)
        self._unguided: dict[int, Guide] = {}  # By the number of drafts.
        self._timed: set[tuple[Program, bool, int]] = set()

    @functools.cached_property
    def _suffixes(self) -> jax.Array:
        return new_table()

    def _width(self, rows: Collection[int]) -> int:
        return next(width for width in self.widths if width >= len(rows))

    def run(
        self, batch: Batch, rows: Collection[int], rounds: int, program: Program, hints: Hints
    ) -> tuple[Batch, RoundCounts]:
        """No other `rows` are active."""
        runner, width = self._runner, self._width(rows)
        if width == runner.concurrency:
            return runner.run(batch, rounds, program, hints)
        index = np.array([*rows, *[runner.concurrency] * (width - len(rows))], np.int32)
        return runner.bind(paged.run, program)(batch, index, np.int32(rounds), hints)

    def decode(self, batch: Batch, running: Running, rounds: int) -> Batch:
        """Up to so many rounds."""
        runner, controller = self._runner, self._controller
        size, most, prices = (
            controller.choose(len(running)) if controller else (runner.budget, rounds, None)
        )
        program = runner.program_for(size - 1, [own.request for own in running.values()])
        hints = self.hints(program, running, prices)
        if any(own.matcher for own in running.values()):
            hints, most = hints._replace(guide=self._guide(batch, program, hints, running)), 1
        if controller is None:
            return self.run(batch, running, most, program, hints)[0]
        if (compiled := (program, hints.guide is None, self._width(running))) not in self._timed:
            # Compiling would pass for a slow round.
            batch, _ = self.run(batch, running, 0, program, hints)
            self._timed.add(compiled)
        jax.block_until_ready(batch.history)  # So would a chunk of prefill.
        began = time.perf_counter()
        batch, counts = self.run(batch, running, min(rounds, most), program, hints)
        counts = jax.device_get(counts)
        controller.learn(size, len(running), counts, 1e3 * (time.perf_counter() - began))
        return batch

    def remember(self, own: Ongoing) -> None:
        """Lets later requests of its salt draft from its answer."""
        if self._runner.drafter.remembers:
            text = (self._runner.padded(own.tokens), len(own.request.prompt), own.length)
            self._suffixes = remember(self._suffixes, hashed(own.request.salt), *text)

    def warm_up(self, batch: Batch, own: Ongoing) -> Batch:
        """Compiles every size of round, for a request that has no answer yet."""
        runner, controller = self._runner, self._controller
        self.remember(own)
        for size in controller.sizes if controller else [runner.budget]:
            program = runner.program_for(size - 1, [own.request])
            free = np.zeros(runner.concurrency * (size - 1), np.float32) if controller else None
            hints = self.hints(program, {}, free)
            if runner.reproducible:
                self._guide(batch, program, hints, {})
            for width in self.widths:
                batch, _ = jax.block_until_ready(self.run(batch, range(width), 1, program, hints))
        return batch

    def hints(self, program: Program, running: Running, prices: np.ndarray | None) -> Hints:
        """With no row guided."""
        runner, earlier, drafts = self._runner, None, program.drafts
        if runner.drafter.remembers:
            salts = np.zeros((runner.concurrency, 2), np.uint32)
            for row, own in running.items():
                salts[row] = hashed(own.request.salt)
            earlier = Earlier(self._suffixes, salts)
        if runner.reproducible and drafts not in self._unguided:  # Then a grammar compiles nothing.
            self._unguided[drafts] = jax.device_put(self._blank_guide(drafts))
        return Hints(prices, earlier, self._unguided.get(drafts))

    def _blank_guide(self, drafts: int) -> Guide:
        return Guide.none(self._runner.concurrency, drafts, self._runner.target.config.vocabulary)

    def _guide(self, batch: Batch, program: Program, hints: Hints, running: Running) -> Guide:
        runner, guide = self._runner, self._blank_guide(program.drafts)
        proposal = jax.device_get(runner.propose(batch, program, hints))
        for row, own in running.items():
            if own.matcher:
                grammar.fill(guide, row, own.matcher, proposal, runner.target.end_tokens)
        return guide
