"""What `advise` measures: a few of the log's requests, answered here or by the user's server."""

import dataclasses
import itertools
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from specjax.autotune.free import without_suffix
from specjax.autotune.prediction import Rounds
from specjax.data.corpus import Sample
from specjax.data.endpoint import Endpoint
from specjax.data.replaying import records_of
from specjax.data.rewriting import served
from specjax.data.turns import Turn
from specjax.data.writing import write_turns
from specjax.decode.controls import floor_at_load
from specjax.decode.replay import Record, record, replay
from specjax.decode.requests import Request
from specjax.drafters.interface import Drafter
from specjax.io.errors import require
from specjax.io.ledger import RowLedger
from specjax.io.progress import Progress
from specjax.perf.contenders import SideBySide, as_served
from specjax.perf.costs import PLAIN, CostModel, Prefill, Step, Timings
from specjax.perf.serving import measure_load
from specjax.settings import Decoding
from specjax.target.loading import Target

_MOST_ANSWERS = 128
_SERVED_ANSWERS, _TIMED_PROMPTS, _TIMED_TOKENS = 32, 8, 64  # What a server is asked for.


class Answered(NamedTuple):
    number: int  # Of its turn in the log.
    sample: Sample
    rounds: Mapping[str, Rounds]  # By drafter.

    @property
    def tokens(self) -> int:
        return len(self.sample.tokens) - self.sample.prompt_length


def with_fair_baseline(timings: Timings) -> Timings:
    """Beside the forward pass, a plain round does no work that a drafter's round does not.

    Where it was timed as doing more, that is a stall, which would flatter every drafter.
    """
    plain, *drafted = timings.steps
    spare = min(
        max(0.0, own.round_ms - (own.verify_ms or 0) - (own.draft_ms or 0)) for own in timings.steps
    )
    plain = dataclasses.replace(plain, round_ms=(plain.verify_ms or 0) + spare)
    return dataclasses.replace(timings, steps=(plain, *drafted))


@dataclasses.dataclass(frozen=True)
class Survey:
    target: Target
    drafters: Mapping[str, Drafter]
    turns: Sequence[Turn]
    decoding: Decoding
    concurrency: int
    progress: Progress

    def timed_as(self, name: str) -> str:
        """Looking in earlier answers takes no time to speak of, so it is not compiled for."""
        twin = self.drafters.get(without_suffix(name))
        return without_suffix(name) if twin and twin.looks_up else name

    def _rounds(
        self, drafter: Drafter, records: Sequence[Record], earlier: Sequence[Record]
    ) -> Iterator[Rounds]:
        """Suffix lookup sees the other half of `records` too, as it would on average in turn."""
        decoding = as_served(self.decoding, drafter)
        if floor := floor_at_load(decoding, self.target, self.concurrency):
            decoding = dataclasses.replace(decoding, min_confidence=floor)
        middle = len(records) // 2 if drafter.remembers else 0
        first, second = records[:middle], records[middle:]
        for own, others in ((first, second), (second, first)):
            seen = [*earlier, *others]
            replays = replay(self.target, drafter, own, decoding, walks=floor > 0, earlier=seen)
            yield from map(Rounds.of, replays)

    def _replayed(self, recorded: Iterator[Record]) -> Iterator[Answered]:
        """Records are numbered by their turns."""
        earlier: list[Record] = []
        while batch := [*itertools.islice(recorded, self.target.backend.tuning.replay_concurrency)]:
            records = [r._replace(salt=self.turns[r.number].settings.cache_scope) for r in batch]
            replays = {
                n: [*self._rounds(own, records, earlier)] for n, own in self.drafters.items()
            }
            for index, own in enumerate(records):
                rounds = {name: each[index] for name, each in replays.items()}
                yield Answered(own.number, Sample(own.tokens, own.start), rounds)
            earlier += (own._replace(taps={}) for own in records)

    def _order(self) -> list[int]:
        return np.random.default_rng(0).permutation(len(self.turns))[:_MOST_ANSWERS].tolist()

    def answer_here(self, deadline: float) -> list[Answered]:
        """One batch, and more while they fit. Each that begins ends, or long ones would be few."""
        taps = sorted({tap for drafter in self.drafters.values() for tap in drafter.taps})
        size, began = self.target.backend.tuning.record_concurrency, time.monotonic()

        def enough(begun: int) -> bool:
            now = time.monotonic()
            self.progress("Answering", now - began, max(deadline, now + 1) - began)
            return begun >= size and now + (now - began) * size / begun > deadline

        requests = [Request(n, self.turns[n].prompt.tolist()) for n in self._order()]
        return list(self._replayed(record(self.target, requests, self.decoding, taps, enough)))

    def time_here(self) -> tuple[CostModel, dict[str, float]]:
        """The cost model, and each drafter's time for prefill over plain decoding's."""
        lengths = [len(self.turns[number].prompt) for number in self._order()]
        names = [name for name in self.drafters if self.timed_as(name) == name]
        pairs = [(name, self.drafters[name].budget) for name in names]
        timed = SideBySide(
            self.target,
            self.drafters,
            pairs,
            self.decoding,
            lengths,
            self.concurrency,
            progress=self.progress,
        )
        chunk = Request(0, [0] * min(max(lengths), self.target.backend.tuning.prefill_chunk))
        seconds = np.zeros((3, len(timed.schedulers)))
        for turn, index in np.ndindex(seconds.shape):
            began = time.perf_counter()
            jax.block_until_ready(timed.schedulers[index].runner.prefill(chunk))
            seconds[turn, index] = time.perf_counter() - began
        plain, *drafted = seconds.min(0)
        factors = (max(1.0, own / plain) for own in drafted)
        model = CostModel(with_fair_baseline(timed.model().timings))
        return model, dict(zip(names, factors, strict=True))

    def ask(self, endpoint: Endpoint) -> tuple[CostModel, list[Answered]]:
        """The server's answers and costs.

        Verifying K tokens of a request is taken to cost what a token of K requests does.
        """
        (name, lookup), *_ = self.drafters.items()
        loads = [self.concurrency, self.concurrency * lookup.budget]
        numbers = [n for n in self._order() if not endpoint.obstacle(self.turns[n])]
        require(bool(numbers), f"{endpoint.server.url} can answer none of the log's requests.")
        numbers = numbers[:_SERVED_ANSWERS]
        turns = [self.turns[n]._replace(task=str(n), follow=None) for n in numbers]
        with tempfile.TemporaryDirectory() as folder:
            answerer = served(endpoint, self.decoding, loads[-1], RowLedger())
            corpus = write_turns(
                Path(folder), turns, answerer, self.target.provenance(), self.progress
            )
        records = list(records_of(corpus, self.target, None, self.decoding))
        require(bool(records), f"{endpoint.server.url} gave no answer of two or more tokens.")
        answered = self._replayed(r._replace(number=int(corpus.tasks[r.number])) for r in records)

        briefly = dataclasses.replace(
            self.decoding, max_new_tokens=min(self.decoding.max_new_tokens, _TIMED_TOKENS)
        )
        first, heavy = (
            measure_load(endpoint, None, turns[:_TIMED_PROMPTS], briefly, load, self.progress)
            for load in loads
        )
        require(
            first.drafter == PLAIN or first.acceptance_length is None,
            f"{endpoint.server.url} speculates already. Give a server that decodes plainly, or "
            "compare the two with `specjax eval --endpoint`.",
        )
        plain = [
            Step(PLAIN, 1, own.concurrency, 1e3 * own.seconds_per_token, first.context)
            for own in (first, heavy)
        ]
        looking_up = Step(name, lookup.budget, self.concurrency, 0.0, verify_ms=0.0)  # Free.
        prefill = Prefill(first.prompt_tokens or 1, 1e3 * first.first_token_median)
        return CostModel(Timings((*plain, looking_up), prefills=(prefill,))), list(answered)
