"""The host's side of decoding: it gives requests their rows, and hands out their tokens."""

import collections
import itertools
import time
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from specjax.decode.adaptive import AdaptiveBudget, Controller
from specjax.decode.batch import Batch
from specjax.decode.ongoing import Ongoing
from specjax.decode.requests import Answer, Request, Update, check_prompt
from specjax.decode.round import Program
from specjax.decode.runner import Runner
from specjax.drafters.interface import Drafter
from specjax.io.errors import require
from specjax.ops.mesh import to_host
from specjax.settings import Decoding
from specjax.target.loading import Target

ROUNDS = 64  # Between visits of the host, which is when Ctrl-C is noticed.


class Scheduler:
    """Continuous batching. Requests are added and aborted between any two steps."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter,
        decoding: Decoding,
        *,
        longest_prompt: int,
        budget: int | AdaptiveBudget | None = None,
        concurrency: int = 1,
        keep_drafter_state: bool = False,
    ) -> None:
        """Nothing is allocated or compiled until the first step.

        Args:
            target: The model whose text is decoded.
            drafter: What proposes tokens. A bare `Drafter()` is plain decoding.
            decoding: The settings of requests that bring none.
            longest_prompt: With `decoding.max_new_tokens`, it sizes each row's KV cache.
            budget: Tokens verified in a round. By default, the drafter's own.
            concurrency: Requests that run at a time. The others wait, first come first served.
            keep_drafter_state: Whether each answer comes with its row of the drafter's state.
        """
        self.controller = None
        if isinstance(budget, AdaptiveBudget):
            require(
                concurrency <= budget.concurrency,
                f"The adaptive budget is for {budget.concurrency} requests at a time, not "
                f"{concurrency}. Measure it at that concurrency.",
            )
            require(jax.process_count() == 1, "An adaptive budget is for one process.")
            self.controller = Controller(budget)
            require(
                self.controller.sizes[-1] <= (drafter.max_budget or self.controller.sizes[-1]),
                f"The adaptive budget goes up to {self.controller.sizes[-1]}, but this drafter "
                f"fills {drafter.max_budget}. Measure it with this drafter.",
            )
            concurrency = budget.concurrency
            budget = max(self.controller.sizes)
        self.runner = Runner(
            target,
            drafter,
            decoding,
            longest_prompt=longest_prompt,
            budget=budget,
            concurrency=concurrency,
        )
        self.target, self.drafter, self.decoding = target, drafter, decoding
        self.budget, self.concurrency = self.runner.budget, concurrency
        self._keeps_drafter_state = keep_drafter_state
        self._waiting: collections.deque[Ongoing] = collections.deque()
        self._running: dict[int, Ongoing] = {}  # By row.
        self._batch: Batch | None = None
        self._prefill_row: Batch | None = None
        self._timed_programs: set[Program] = set()

    @property
    def unfinished(self) -> int:
        """Requests that are running or waiting."""
        return len(self._running) + len(self._waiting)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, request: Request) -> None:
        """Queues a request. It starts in the next step in which a row is free."""
        check_prompt(request.prompt, self.target)
        length = len(request.prompt) + self.runner.decoding_of(request).max_new_tokens
        require(
            min(length, self.target.context) <= self.runner.max_length,
            f"The prompt and max_new_tokens come to {length} tokens, but the KV cache has room "
            f"for {self.runner.max_length}.",
        )
        self._waiting.append(Ongoing(request, self.runner.decoding_of(request), self.target))

    def abort(self, request: Request) -> Answer | None:
        """Drops a request and frees its row. Gives its answer so far, unless it had finished."""
        for own in self._waiting:
            if own.request is request:
                self._waiting.remove(own)
                return own.answer(aborted=True)
        for row, own in self._running.items():
            if own.request is request:
                self._batch = self.runner.halt(self._open_batch(), row)
                return self._finish(row, aborted=True)
        return None

    def step(self, rounds: int = ROUNDS) -> list[Update]:
        """Prefills the requests that can start or, if none can, decodes up to `rounds` rounds."""
        free = [row for row in range(self.concurrency) if row not in self._running]
        if free and self._waiting:
            for row in free[: len(self._waiting)]:
                self._start(self._waiting.popleft(), row)
        elif self._running:
            self._decode(rounds)
        return self._updates() if self._running else []

    def steps(self, requests: Iterable[Request], rounds: int = ROUNDS) -> Iterator[list[Update]]:
        """Steps until all have finished. A request is taken only when a row is free for it."""
        requests = iter(requests)
        try:
            while True:
                room = max(0, self.concurrency - self.unfinished)
                for request in itertools.islice(requests, room):
                    self.add(request)
                if not self.unfinished:
                    return
                yield self.step(rounds)
        finally:
            self.clear()

    def run(self, requests: Iterable[Request]) -> Iterator[Answer]:
        """Yields answers as they finish."""
        for updates in self.steps(requests):
            yield from (update.answer for update in updates if update.answer)

    def answer(self, requests: Iterable[Request]) -> list[Answer]:
        """Every answer, in the order of the requests' numbers."""
        return sorted(self.run(requests), key=lambda answer: answer.request.number)

    def clear(self) -> None:
        """Drops every request, and frees the KV cache."""
        self._waiting.clear()
        self._running.clear()
        self._batch = self._prefill_row = None

    def warm_up(self) -> None:
        """Compiles what requests with the default settings need, so that they can be timed."""
        batch = self.runner.prefill(Request(0, [0]))
        if self.concurrency > 1:
            batch = self.runner.place(self.runner.new_batch(), batch, 0)
        for size in self.controller.sizes if self.controller else [self.budget]:
            program = Program.serving(size - 1, [self.decoding.sampling])
            free = np.zeros(self.concurrency * (size - 1), np.float32) if self.controller else None
            batch, _ = jax.block_until_ready(self.runner.run(batch, 1, program, free))

    def _open_batch(self) -> Batch:
        return self._batch or self.runner.new_batch()

    def _start(self, own: Ongoing, row: int) -> None:
        request = own.request
        if self.concurrency == 1:
            self._batch = self.runner.prefill(request, self._batch)
        else:  # In a row of its own, prefill compiles once for any concurrency.
            self._prefill_row = self.runner.prefill(request, self._prefill_row)
            self._batch = self.runner.place(self._open_batch(), self._prefill_row, row)
        self._running[row] = own

    def _program(self, budget: int) -> Program:
        rows = (own.decoding.sampling for own in self._running.values())
        return Program.serving(budget - 1, rows)

    def _decode(self, rounds: int) -> None:
        batch = self._open_batch()
        if self.controller is None:
            self._batch, _ = self.runner.run(batch, rounds, self._program(self.budget))
            return
        size, most, prices = self.controller.choose(len(self._running))
        program = self._program(size)
        if program not in self._timed_programs:  # Compiling would be taken for a slow round.
            batch, _ = jax.block_until_ready(self.runner.run(batch, 0, program, prices))
            self._timed_programs.add(program)
        began = time.perf_counter()
        self._batch, counts = self.runner.run(batch, min(rounds, most), program, prices)
        counts = jax.device_get(counts)
        self.controller.learn(size, len(self._running), counts, 1e3 * (time.perf_counter() - began))

    def _updates(self) -> list[Update]:
        tokens, length, active = map(np.array, self._open_batch().history)
        updates = []
        for row, own in list(self._running.items()):
            own.extend(tokens[row, own.length : length[row]].tolist())
            if own.stop_string:
                self._batch = self.runner.halt(self._open_batch(), row)
            has_ended = own.stop_string or not active[row]
            updates.append(own.update(self._finish(row) if has_ended else None))
        return updates

    def _finish(self, row: int, aborted: bool = False) -> Answer:
        own, batch = self._running.pop(row), self._open_batch()
        lengths, widths = np.array(batch.round_lengths)[row], np.array(batch.round_widths)[row]
        own.add_rounds(lengths[lengths > 0].tolist(), widths[lengths > 0].tolist())
        state = None
        if self._keeps_drafter_state:
            state = jax.tree.map(lambda x: to_host(x[row]).copy(), batch.drafter)
        return own.answer(aborted, state)
