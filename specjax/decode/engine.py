"""The host's side of decoding: it fills slots, calls the compiled loop and hands out answers."""

import dataclasses
import functools
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from specjax.decode import loop
from specjax.decode.adaptive import AdaptiveBudget, Controller
from specjax.drafters.interface import Drafter, Proposal, State
from specjax.io.errors import UserNotice, require
from specjax.ops.mesh import to_host
from specjax.settings import Decoding
from specjax.target.loading import Target

_MAX_CHUNK = 256  # Prompt tokens a call. XLA's attention scores take chunk × capacity of memory.
_ROUNDS = 64  # Between visits of the host, which is when Ctrl-C is noticed.
# A draft is worth verifying if its chance exceeds the cost of one more token in a step, over the
# mean time a token. By the kernels' lanes; XLA computes padding anyway, so there it costs nothing.
_MIN_CONFIDENCE = {16: 0.12, 8: 0.2, 4: 0.2}


class Request(NamedTuple):
    number: int  # Names the request in its answer, and picks its stream of random numbers.
    prompt: Sequence[int]


OnTokens = Callable[[Request, list[int]], None]


@dataclasses.dataclass(frozen=True)
class Answer:
    request: Request
    token_ids: list[int]  # The new tokens, with the end token if one came.
    finish_reason: str  # "stop" at an end token, else "length".
    round_lengths: list[int]  # Tokens that each round added. The first token came from prefill.
    round_widths: list[int]  # Tokens that each round verified.
    first_token_seconds: float  # From when a slot was free for it...
    seconds: float  # ...and to its last token.
    drafter_state: State = None  # Only if the engine was asked to keep it.


class Visit(NamedTuple):
    """What the host finds when it steps in."""

    so_far: list[tuple[Request, list[int]]]  # The new tokens in each slot, finished or not.
    finished: list[Answer]


def bucket(size: int, unit: int) -> int:
    """Rounds up to a multiple of `unit`, and to at most four sizes an octave: few to compile."""
    unit = max(unit, 1 << max(0, size.bit_length() - 3))
    return -(-size // unit) * unit


def check_prompt(prompt: Sequence[int], target: Target, where: str = "The prompt") -> None:
    config = target.config
    require(len(prompt) > 0, f"{where} is empty.")
    require(
        len(prompt) < config.context,
        f"{where} has {len(prompt)} tokens, but the context of {target.identity.name} holds "
        f"{config.context}, answer included. Shorten it.",
    )
    require(
        min(prompt) >= 0 and max(prompt) < config.vocabulary,
        f"{where} has a token id outside the vocabulary, 0 to {config.vocabulary - 1}.",
    )


def choose_budget(drafter: Drafter, budget: int | None) -> int:
    """The budget asked for, or the drafter's own; never more than the drafter can fill."""
    require(budget is None or budget >= 1, f"The budget is {budget}, but must be at least 1.")
    budget = budget or drafter.budget
    most = drafter.max_budget or budget
    if budget > most > 1:
        message = (
            f"The drafter was trained for a budget of {most}, so it runs at that, not {budget}."
        )
        warnings.warn(message, UserNotice, stacklevel=2)
    return min(budget, most)


@functools.lru_cache(maxsize=256)
def _compiled(function: Callable, structure: Any, donate: bool, *static: Any) -> Callable:
    """`function(models, *arguments, *static)`, taking the models as a flat list of arrays.

    Flattening modules at every call would take as long as a tenth of a round.
    """

    def flat(weights: list[jax.Array], *arguments: Any) -> Any:
        return function(jax.tree.unflatten(structure, weights), *arguments, *static)

    flat.__name__ = function.__name__
    return jax.jit(flat, donate_argnums=(1,) if donate else ())


@dataclasses.dataclass
class _Running:
    request: Request
    began: float
    first_token: float | None = None


class Engine:
    """Decodes any number of requests, `concurrency` at a time, refilling slots as they finish."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter,
        decoding: Decoding,
        *,
        longest_prompt: int,
        budget: int | AdaptiveBudget | None = None,
        concurrency: int = 1,
    ) -> None:
        self.controller, self._is_warm = None, False
        if isinstance(budget, AdaptiveBudget):
            require(
                concurrency <= budget.concurrency,
                f"The adaptive budget is for {budget.concurrency} requests at a time, not "
                f"{concurrency}. Measure it at that concurrency.",
            )
            require(jax.process_count() == 1, "An adaptive budget is for one process.")
            concurrency = budget.concurrency
            self.controller, budget = Controller(budget), max(budget.overhead_ms)
        self.target, self.decoding, self.concurrency = target, decoding, concurrency
        self.drafter, self.budget = drafter, choose_budget(drafter, budget)
        if drafter.reach and longest_prompt > 2 * drafter.reach:
            message = (
                f"A prompt has {longest_prompt} tokens, and the drafter was trained on at most "
                f"{drafter.reach}. It may draft poorly there, unless trained with a --window."
            )
            warnings.warn(message, UserNotice, stacklevel=2)
        floor = decoding.min_confidence
        if floor is None:
            floor = _MIN_CONFIDENCE[target.kernels.lanes] if target.kernels else 0.0
        self.rules = loop.Rules(self.budget - 1, decoding.sampling, target.end_tokens, floor)
        longest = min(longest_prompt + decoding.max_new_tokens, target.config.context)
        # The kernels skip padding, so larger buckets cost them nothing and save compilations.
        self.capacity = bucket(
            longest + max(self.budget, drafter.scratch), 512 if target.kernels else 64
        )
        self._chunk = (
            _MAX_CHUNK // 2 if target.kernels else min(bucket(longest_prompt, 32), _MAX_CHUNK)
        )
        self._weights, self._structure = jax.tree.flatten(loop.Models(target.decoder, drafter))
        self._new_slot = self.bind(loop.empty, 1, self.capacity, donate=False)
        self.new_slots = self.bind(loop.empty, concurrency, self.capacity, donate=False)
        self._reset, self.place = self.bind(loop.reset), self.bind(loop.place)
        self._prefill = self.bind(loop.prefill, self.rules, self._chunk)
        self._runs = {
            size: self.bind(loop.run, dataclasses.replace(self.rules, drafts=size - 1))
            for size in (self.controller.sizes if self.controller else [self.budget])
        }
        self.draft = self.bind(loop.draft, self.rules, donate=False)

    def bind(self, function: Callable, *static: Any, donate: bool = True) -> Callable:
        """Compiles `function(models, *arguments, *static)`. The first argument is donated."""
        return functools.partial(
            _compiled(function, self._structure, donate, *static), self._weights
        )

    def advance(self, slots: loop.Slots, rounds: int | np.integer) -> loop.Slots:
        """Up to so many rounds, or until a request finishes. It consumes `slots`."""
        if self.controller is None:
            return self._runs[self.budget](slots, np.int32(rounds), None)[0]
        rows = int(np.sum(np.array(slots.history.active)))
        size, most, prices = self.controller.choose(rows)
        began = time.perf_counter()
        slots, tally = self._runs[size](slots, np.int32(min(int(rounds), most)), prices)
        tally = jax.device_get(tally)
        self.controller.learn(size, rows, tally, 1e3 * (time.perf_counter() - began))
        return slots

    def warm_up(self) -> None:
        """Compiles everything that `run` calls, so that it can be timed."""
        slots, self._is_warm = self.admit(Request(0, [0])), True
        if self.concurrency > 1:
            slots = self.place(self.new_slots(), slots, np.int32(0))
        for size, run in self._runs.items():
            free = np.zeros(self.concurrency * (size - 1), np.float32) if self.controller else None
            slots, _ = jax.block_until_ready(run(slots, np.int32(1), free))

    def propose(self, tokens: Sequence[int]) -> Proposal:
        """What the drafter proposes if the target's choice after the others is the last token."""
        return self.draft(self.admit(Request(0, tokens), anchored=True))[0]

    def admit(
        self, request: Request, slot: loop.Slots | None = None, anchored: bool = False
    ) -> loop.Slots:
        """A single slot with the prompt run and the first token chosen. It consumes `slot`.

        If `anchored`, the prompt's last token stands for that choice.
        """
        check_prompt(request.prompt, self.target)
        size = len(request.prompt)
        limit = min(size + self.decoding.max_new_tokens, self.target.config.context)
        require(
            limit + max(self.budget, self.drafter.scratch) <= self.capacity,
            "The prompt is longer than `longest_prompt`.",
        )
        tokens = np.zeros(self.capacity, np.int32)
        tokens[:size] = request.prompt
        seed, number = np.uint32(self.decoding.seed), np.uint32(request.number)
        ready = self._reset(slot or self._new_slot(), tokens, np.int32(limit), seed, number)
        for start in range(0, size - anchored, self._chunk):
            count = min(self._chunk, size - anchored - start)
            ready = self._prefill(ready, np.int32(count), np.bool_(start + count == size))
        return ready

    def visits(
        self, requests: Iterable[Request], rounds: int, keep_drafter_state: bool = False
    ) -> Iterator[Visit]:
        """Decodes up to `rounds` at a time. The answers' clocks stop while the caller works."""
        if self.controller and not self._is_warm:  # It would take compiling for a slow round.
            self.warm_up()
        waiting = iter(requests)
        running: dict[int, _Running] = {}
        slots, spare, away = self.new_slots(), None, 0.0
        while True:
            began = time.perf_counter() - away
            free = (row for row in range(self.concurrency) if row not in running)
            for row, request in zip(free, waiting, strict=False):
                running[row] = _Running(request, began)
                if self.concurrency == 1:
                    slots = self.admit(request, slots)
                else:
                    spare = self.admit(request, spare)
                    slots = self.place(slots, spare, np.int32(row))
            if not running:
                return
            while True:
                tokens, length, active = map(np.array, slots.history)
                visit, now = Visit([], []), time.perf_counter() - away
                for row, own in list(running.items()):
                    own.first_token = own.first_token or now
                    new = tokens[row, len(own.request.prompt) : length[row]].tolist()
                    visit.so_far.append((own.request, new))
                    if not active[row]:
                        answer = self._collect(slots, row, own, new, now, keep_drafter_state)
                        visit.finished.append(answer)
                        del running[row]
                left = time.perf_counter()
                yield visit
                away += time.perf_counter() - left
                if visit.finished:
                    break
                slots = self.advance(slots, rounds)

    def run(
        self,
        requests: Iterable[Request],
        on_tokens: OnTokens | None = None,
        keep_drafter_state: bool = False,
    ) -> Iterator[Answer]:
        """Yields answers as they finish. `on_tokens` is shown each answer so far, as it grows."""
        for visit in self.visits(requests, 2 if on_tokens else _ROUNDS, keep_drafter_state):
            if on_tokens:
                for request, new in visit.so_far:
                    on_tokens(request, new)
            yield from visit.finished

    def answer(
        self, requests: Iterable[Request], on_tokens: OnTokens | None = None
    ) -> list[Answer]:
        """Every answer, in the order of the requests' numbers."""
        return sorted(self.run(requests, on_tokens), key=lambda answer: answer.request.number)

    def _collect(
        self, slots: loop.Slots, row: int, own: _Running, new: list[int], now: float, keep: bool
    ) -> Answer:
        commits, widths = np.array(slots.commits)[row], np.array(slots.widths)[row]
        return Answer(
            own.request,
            new,
            "stop" if new[-1] in self.target.end_tokens else "length",
            commits[commits > 0].tolist(),
            widths[commits > 0].tolist(),
            (own.first_token or now) - own.began,
            now - own.began,
            jax.tree.map(lambda x: to_host(x[row]).copy(), slots.drafter) if keep else None,
        )
