"""The host's side of decoding: it gives requests their rows, and hands out their tokens."""

import collections
import itertools
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from specjax.decode.adaptive import AdaptiveBudget, Controller
from specjax.decode.driver import Driver
from specjax.decode.ongoing import Ongoing
from specjax.decode.pool import Paging
from specjax.decode.requests import Answer, Request, Update, check_prompt
from specjax.decode.rows import PagedRows, Rows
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
        paging: Paging | None = None,
        interactive: bool = False,
        load: int = 0,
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
            paging: If given, rows share a pool of pages, and cached prefixes are reused.
            interactive: For requests that others wait for. A long prefill takes turns with
                decoding, no setting compiles anything, and a seed gives plain decoding's sample.
            load: Unless 0, the requests that will be kept running. The default floor on drafts
                rises with it, as far as plain decoding, and a seed gives that sample too.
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
            concurrency = budget.concurrency
            budget = max(self.controller.sizes)
            require(
                budget <= (drafter.max_budget or budget),
                f"The adaptive budget goes up to {budget}, but this drafter fills "
                f"{drafter.max_budget}. Measure it with this drafter.",
            )
        self.runner = Runner(
            target,
            drafter,
            decoding,
            longest_prompt=longest_prompt,
            budget=budget,
            concurrency=concurrency,
            reproducible=interactive,
            load=load,
        )
        self.target, self.drafter, self.decoding = target, self.runner.drafter, self.runner.decoding
        self.budget, self.concurrency = self.runner.budget, concurrency
        self._keeps_drafter_state, self._interactive = keep_drafter_state, interactive
        self._paging = paging
        self._waiting: collections.deque[Ongoing] = collections.deque()
        self._running: dict[int, Ongoing] = {}  # By row, the oldest first.
        self._starting: dict[int, Ongoing] = {}  # Those whose prefill has not ended.
        self.rows = self._new_rows()
        narrows = interactive and bool(paging) and target.backend.tuning.skips_padding
        self.driver = Driver(self.runner, self.controller, narrows)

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
        own = Ongoing(request, self.runner.decoding_of(request), self.target)
        most = self.runner.longest if self._paging else self.runner.max_length
        require(
            own.limit <= most,
            f"The prompt and max_new_tokens come to {own.limit} tokens, but the KV cache has room "
            f"for {most}.",
        )
        vocabulary = self.target.config.vocabulary
        require(
            max(own.decoding.penalties.biases, default=0) < vocabulary,
            f"--logit_bias has a token id outside the vocabulary, 0 to {vocabulary - 1}.",
        )
        self._waiting.append(own)

    def abort(self, request: Request) -> Answer | None:
        """Drops a request and frees its row. Gives its answer so far, unless it had finished."""
        for own in self._waiting:
            if own.request is request:
                self._waiting.remove(own)
                return own.answer(aborted=True)
        for row, own in self._running.items():
            if own.request is request:
                self._halt(row)
                return self._finish(row, aborted=True)
        return None

    def step(self, rounds: int = ROUNDS) -> list[Update]:
        """Prefills the requests that can start or, if none does, decodes up to `rounds` rounds."""
        if not self._prefill(rounds):
            self._make_room(rounds)
            if self._decoding:
                self.rows.batch = self.driver.decode(self.rows.batch, self._decoding, rounds)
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
            if self.unfinished or not self._paging:  # Otherwise later requests find their prefixes.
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
        self._starting, self.rows = {}, self._new_rows()

    def take_over(self, other: "Scheduler") -> None:
        """Takes the memory of an idle scheduler of the same sizes, and none of its prefixes."""
        self.rows.batch = other.rows.batch
        other.clear()

    def warm_up(self) -> None:
        """Compiles what requests with the default settings need, so that they can be timed."""
        rows, own = self.rows, Ongoing(Request(0, [0]), self.decoding, self.target)
        for size in sorted({1, self.runner.prefill_rows}):
            rows.admit(0, own, self.runner.longest + self.runner.scratch)
            rows.prefill({0: own}, size)
            rows.batch = self.driver.warm_up(rows.batch, own)
            if self._paging:
                self._halt(0)
                rows.release(0, own, None)
        if not self._paging:
            self.clear()

    def _new_rows(self) -> Rows:
        if self._paging is None:
            return Rows(self.runner)
        return PagedRows(self.runner, self._paging, self._keeps_drafter_state)

    @property
    def _decoding(self) -> dict[int, Ongoing]:
        return {row: own for row, own in self._running.items() if row not in self._starting}

    def _reach(self, own: Ongoing, rounds: int) -> int:
        """The positions that a request can need by the end of so many rounds."""
        return min(own.length + 1 + rounds * self.budget, own.limit) + self.runner.scratch

    def _admit(self, rounds: int) -> int | None:
        """The row of the first in line, if there is a row and room for it."""
        free = [row for row in range(self.concurrency) if row not in self._running]
        if not (free and self._waiting):
            return None
        if not self.rows.admit(free[0], self._waiting[0], self._reach(self._waiting[0], rounds)):
            return None
        self._running[free[0]] = self._waiting.popleft()
        return free[0]

    def _prefill(self, rounds: int) -> bool:
        """Whether a request got to the end of its prompt."""
        has_started = False
        while True:
            most = self.runner.prefill_rows
            while len(self._starting) < most and (row := self._admit(rounds)) is not None:
                self._starting[row] = self._running[row]
            if not self._starting:
                break
            for done in self.rows.prefill(self._starting, most if len(self._starting) > 1 else 1):
                has_started = True
                del self._starting[done]
            if self._interactive:
                break
        return has_started

    def _make_room(self, rounds: int) -> None:
        """While pages are lacking, the youngest request goes back to the head of the line."""
        for row, own in self._decoding.items():
            while row in self._running and not self.rows.reserve(row, self._reach(own, rounds)):
                youngest = next(reversed(self._running))
                self._halt(youngest)
                preempted = self._leave(youngest)
                self.rows.release(youngest, preempted, None)
                self._waiting.appendleft(preempted)
                preempted.preemptions += 1

    def _updates(self) -> list[Update]:
        history = self.rows.batch.history
        tokens, length, active = map(np.array, (history.tokens, history.length, history.active))
        logprobs, updates = None, []
        for row, own in self._decoding.items():
            own.extend(tokens[row, own.length : length[row]].tolist())
            if own.decoding.logprobs is not None:
                logprobs = logprobs or jax.tree.map(np.array, self.rows.batch.logprobs)
                own.add_logprobs(logprobs.ids[row], logprobs.values[row])
            if is_cut := own.stop_string or own.grammar_error:
                self._halt(row)
            has_ended = is_cut or not active[row]
            updates.append(own.update(self._finish(row) if has_ended else None))
        return updates

    def _halt(self, row: int) -> None:
        self.rows.batch = self.runner.halt(self.rows.batch, row)

    def _leave(self, row: int) -> Ongoing:
        own, batch = self._running.pop(row), self.rows.batch
        lengths, widths = np.array(batch.round_lengths)[row], np.array(batch.round_widths)[row]
        own.add_rounds(lengths[lengths > 0].tolist(), widths[lengths > 0].tolist())
        self._starting.pop(row, None)
        return own

    def _finish(self, row: int, aborted: bool = False) -> Answer:
        own, state = self._leave(row), None
        if self._keeps_drafter_state:
            state = jax.tree.map(lambda x: to_host(x[row]).copy(), self.rows.batch.drafter)
        answer = own.answer(aborted, state)
        self.rows.release(row, own, answer.finish_reason)
        self.driver.remember(own)
        return answer
