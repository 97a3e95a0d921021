"""The compiled programs of one target and drafter, at one size of batch."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from specjax.decode import batch as batches
from specjax.decode.adaptive import RoundCounts
from specjax.decode.batch import Batch, Chunk, Models, Program
from specjax.decode.controls import Controls, controls, floor_at_load, stacked
from specjax.decode.requests import Request
from specjax.decode.round import Hints, draft, run
from specjax.drafters.interface import Drafter, Proposal
from specjax.io.errors import UserNotice, require
from specjax.ops.pieces import bucket
from specjax.settings import Decoding, Penalties
from specjax.target.loading import Target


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


def scratch_of(drafter: Drafter, budget: int | None) -> int:
    """The positions past the text that drafts can take."""
    return max(budget or drafter.budget, drafter.scratch)


@functools.lru_cache(maxsize=256)
def _compiled(function: Callable, structure: Any, donate: bool, *static: Any) -> Callable:
    """`function(models, *arguments, *static)`, taking the models as a flat list of arrays.

    Flattening modules at every call would take as long as a tenth of a round.
    """

    def flat(weights: list[jax.Array], *arguments: Any) -> Any:
        return function(jax.tree.unflatten(structure, weights), *arguments, *static)

    flat.__name__ = function.__name__
    return jax.jit(flat, donate_argnums=(1,) if donate else ())


def state_shapes(target: Target, drafter: Drafter) -> Any:
    """Of what the target's layers and the drafter keep for one row of one position."""
    return jax.eval_shape(lambda: (target.decoder.new_states(1, 1), drafter.start(1, 1)))


def _proposal(models: Models, batch: Batch, hints: Hints, program: Program) -> Proposal:
    return draft(models.drafter, batch, program, hints, backend=models.decoder.backend)[0]


class Runner:
    """It holds no requests. A method that takes a batch and returns one consumes the first."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter,
        decoding: Decoding,
        *,
        longest_prompt: int,
        budget: int | None = None,
        concurrency: int = 1,
        reproducible: bool = False,
        load: int = 0,
    ) -> None:
        """Takes the arguments of `Scheduler`."""
        floor = floor_at_load(decoding, target, load)
        if floor == 1:
            drafter, budget = Drafter(), 1
        elif floor:
            decoding = dataclasses.replace(decoding, min_confidence=floor)
        self.target, self.drafter, self.decoding = target, drafter, decoding
        self.budget, self.concurrency = choose_budget(drafter, budget), concurrency
        require(
            self.budget <= target.context,
            f"The budget is {self.budget}, which is more tokens than the context of "
            f"{target.identity.name} holds, {target.context}. Usual budgets are 4 to 16.",
        )
        if drafter.reach and longest_prompt > 2 * drafter.reach:
            message = (
                f"A prompt has {longest_prompt} tokens, and the drafter was trained on at most "
                f"{drafter.reach}. It may draft poorly there, unless trained with a --window."
            )
            warnings.warn(message, UserNotice, stacklevel=2)
        tuning = target.backend.tuning
        self.reproducible = reproducible
        # Walking keeps a seed's sample from following drafts that depend on other requests.
        self._shields = reproducible or drafter.remembers or (floor > 0 and self.budget > 1)
        self.longest = min(longest_prompt + decoding.max_new_tokens, target.context)
        self.scratch = scratch_of(drafter, self.budget)
        self.capacity = bucket(self.longest + self.scratch, tuning.capacity_step)  # Of a row.
        self.max_length = self.capacity - self.scratch  # Of a prompt with its answer.
        self.chunk, self.prefill_rows = tuning.prefill_chunk, min(tuning.prefill_rows, concurrency)
        if not tuning.skips_padding:
            self.chunk = min(self.chunk, bucket(longest_prompt, 32))
        self._weights, self._structure = jax.tree.flatten(Models(target.decoder, drafter))
        self._bound: dict[tuple, Callable] = {}

    def bind(self, function: Callable, *static: Any, donate: bool = True) -> Callable:
        """Compiles `function(models, *arguments, *static)`. The first argument is donated."""
        key = (function, donate, *static)
        if key not in self._bound:  # Looking the models' structure up takes milliseconds.
            compiled = _compiled(function, self._structure, donate, *static)
            self._bound[key] = functools.partial(compiled, self._weights)
        return self._bound[key]

    def decoding_of(self, request: Request) -> Decoding:
        return request.decoding or self.decoding

    def walks(self, request: Request) -> bool:
        """Whether it needs more than the best token or rejection sampling can give."""
        decoding = self.decoding_of(request)
        is_steered = decoding.penalties != Penalties() or decoding.logprobs is not None
        is_shielded = self._shields and not decoding.sampling.greedy
        return is_steered or is_shielded or request.grammar is not None

    def controls(self, request: Request) -> Controls:
        decoding, ends = self.decoding_of(request), request.ends(self.target)
        size, walks = len(request.prompt), self.walks(request)
        return controls(self.target, decoding, request.number, size, ends, walks, request.grammar)

    @property
    def idle_controls(self) -> Controls:
        return self.controls(Request(0, [0]))

    def program_for(self, drafts: int, requests: Sequence[Request]) -> Program:
        if self.reproducible:  # One program serves every request.
            return Program(drafts, walks=True)
        others = [self.decoding_of(own).sampling for own in requests if not self.walks(own)]
        return Program.serving(drafts, others, walks=len(others) < len(requests))

    @property
    def program(self) -> Program:
        """The one for requests that bring no settings of their own."""
        return self.program_for(self.budget - 1, [Request(0, [0])])

    def new_batch(self, rows: int | None = None) -> Batch:
        empty = self.bind(batches.empty, rows or self.concurrency, self.capacity, donate=False)
        return empty(self.idle_controls)

    def padded(self, tokens: Sequence[int]) -> np.ndarray:
        return np.pad(np.array(tokens, np.int32), (0, self.capacity - len(tokens)))

    def prefill(self, request: Request, row: Batch | None = None, anchored: bool = False) -> Batch:
        """A batch of one row, with the prompt run and the first token chosen. It reuses `row`.

        If `anchored`, the prompt's last token stands for that choice.
        """
        return self.prefill_many([request], row or self.new_batch(1), anchored)

    def prefill_many(
        self, requests: Sequence[Request], rows: Batch, anchored: bool = False
    ) -> Batch:
        """The same in the first of some `rows`. Short prompts begin late, so all end together."""
        idle = [Request(0, [0])] * (len(rows.history.length) - len(requests))
        tokens = np.stack([self.padded(own.prompt) for own in (*requests, *idle)])
        each = stacked([self.controls(own) for own in (*requests, *idle)])
        rows = self.bind(batches.reset)(rows, tokens, each)
        run_chunk = self.bind(batches.prefill, self.program_for(0, requests), self.chunk)
        ends = np.array([len(own.prompt) - anchored for own in requests] + [0] * len(idle))
        chunks = (ends + self.chunk - 1) // self.chunk
        for left in range(chunks.max(), 0, -1):
            counts = np.clip(ends - (chunks - left) * self.chunk, 0, self.chunk) * (left <= chunks)
            rows = run_chunk(rows, Chunk.of((n, left == 1 and n > 0, anchored) for n in counts))
        return rows

    def place(self, batch: Batch, rows: Batch, index: int, source: int = 0) -> Batch:
        return self.bind(batches.place)(batch, rows, np.int32(index), np.int32(source))

    def halt(self, batch: Batch, index: int) -> Batch:
        return self.bind(batches.halt)(batch, np.int32(index))

    def run(
        self,
        batch: Batch,
        rounds: int | np.integer,
        program: Program | None = None,
        hints: Hints = Hints(),
    ) -> tuple[Batch, RoundCounts]:
        """Up to so many rounds, or until a request finishes."""
        return self.bind(run, program or self.program)(batch, np.int32(rounds), hints)

    def propose(
        self, batch: Batch, program: Program | None = None, hints: Hints = Hints()
    ) -> Proposal:
        """What the next round would verify."""
        return self.bind(_proposal, program or self.program, donate=False)(batch, hints)
