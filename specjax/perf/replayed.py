"""Acceptance lengths of drafters on a corpus's answers, by replay. Nothing is decoded or timed."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from specjax.data.corpus import Corpus
from specjax.data.extraction.opening import open_source
from specjax.data.extraction.settings import Extraction
from specjax.data.replaying import records_of, replay_settings
from specjax.decode.replay import replay
from specjax.decode.requests import acceptance_length
from specjax.decode.runner import choose_budget
from specjax.drafters.interface import Drafter
from specjax.io.documents import Format, Json
from specjax.io.errors import require
from specjax.io.progress import Progress, silent
from specjax.perf.results import Provenance, provenance_of
from specjax.settings import Decoding
from specjax.target.loading import Target

FORMAT = Format("specjax-replay", 1)


@dataclasses.dataclass(frozen=True)
class ReplayRow:
    drafter: str
    prompt_set: str
    budget: int
    prompts: int
    rounds: int
    acceptance_length: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplayedEvaluation(Provenance):
    results: list[ReplayRow]  # For each drafter, budget and task of the corpus.
    pooled: list[ReplayRow]  # The same over all tasks.
    settings: Decoding

    def to_json(self) -> Json:
        return FORMAT.stamp(self)


def _row(name: str, task: str, budget: int, answers: Sequence[list[int]]) -> ReplayRow:
    rounds = list(itertools.chain.from_iterable(answers))
    return ReplayRow(name, task, budget, len(answers), len(rounds), acceptance_length(rounds))


def replay_drafters(
    target: Target,
    drafters: Mapping[str, Drafter],
    corpus: Corpus,
    extraction: Extraction,
    decoding: Decoding,
    *,
    budgets: Sequence[int] = (),
    limit: int | None = None,
    progress: Progress = silent,
) -> ReplayedEvaluation:
    """Each answer's hidden states are read once, for all the drafters."""
    decoding = replay_settings(corpus, target, decoding)
    # By drafter and budget, then by task: the lengths of each answer's rounds.
    found: dict[tuple[str, int], dict[str, list[list[int]]]] = {
        (name, choose_budget(drafter, budget)): collections.defaultdict(list)
        for name, drafter in drafters.items()
        for budget in budgets or [drafter.budget]
    }
    taps = tuple(sorted({tap for drafter in drafters.values() for tap in drafter.taps}))
    with contextlib.ExitStack() as stack:
        source = None
        if taps or not decoding.sampling.for_drafts().greedy:
            source = open_source(extraction, target, corpus, taps)
            stack.callback(source.close)
        records = records_of(corpus, target, source, decoding, limit)
        while some := list(itertools.islice(records, target.backend.tuning.replay_concurrency)):
            progress("Replaying", some[0].number, len(corpus.tasks))
            for (name, budget), tasks in found.items():
                rounds = [[1] * (len(own.answer) - 1) for own in some]
                if budget > 1:
                    replays = replay(target, drafters[name], some, decoding, budget)
                    rounds = [own.round_lengths() for own in replays]
                for own, lengths in zip(some, rounds, strict=True):
                    tasks[corpus.tasks[own.number] or "prompts"].append(lengths)
    require(any(found.values()), f"{corpus.folder} has no answer of two or more tokens to replay.")
    return ReplayedEvaluation(
        results=[
            _row(name, task, budget, answers)
            for (name, budget), tasks in found.items()
            for task, answers in tasks.items()
        ],
        pooled=[
            _row(name, "all", budget, list(itertools.chain.from_iterable(tasks.values())))
            for (name, budget), tasks in found.items()
        ],
        settings=decoding,
        **provenance_of(target),
    )
