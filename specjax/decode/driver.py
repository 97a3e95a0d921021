"""What the host adds to rounds: the adaptive budget, earlier answers, and grammars."""

import functools
import time
from collections.abc import Mapping

import jax
import numpy as np

from specjax.decode import grammar
from specjax.decode.adaptive import Controller
from specjax.decode.batch import Batch, Program
from specjax.decode.grammar import Guide
from specjax.decode.ongoing import Ongoing
from specjax.decode.round import Hints
from specjax.decode.runner import Runner
from specjax.drafters.suffixes import Earlier, hashed, new_table, remember

Running = Mapping[int, Ongoing]  # By row.


class Driver:
    def __init__(self, runner: Runner, controller: Controller | None) -> None:
        self._runner, self._controller = runner, controller
        self._unguided: dict[int, Guide] = {}  # By the number of drafts.
        self._timed: set[tuple[Program, bool]] = set()

    @functools.cached_property
    def _suffixes(self) -> jax.Array:
        return new_table()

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
            return runner.run(batch, most, program, hints)[0]
        if (compiled := (program, hints.guide is None)) not in self._timed:
            # Compiling would pass for a slow round.
            batch, _ = runner.run(batch, 0, program, hints)
            self._timed.add(compiled)
        jax.block_until_ready(batch.history)  # So would a chunk of prefill.
        began = time.perf_counter()
        batch, counts = runner.run(batch, min(rounds, most), program, hints)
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
            batch, _ = jax.block_until_ready(runner.run(batch, 1, program, hints))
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
