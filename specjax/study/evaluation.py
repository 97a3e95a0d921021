"""Acceptance and speed of drafters in live decoding, each beside plain decoding in the same run."""

import dataclasses
import itertools
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from specjax.decode.engine import Answer, Engine, Request, choose_budget
from specjax.decode.generation import acceptance_length
from specjax.drafters.interface import Drafter
from specjax.io.errors import UserNotice
from specjax.io.progress import Progress, silent
from specjax.settings import Decoding
from specjax.study.ties import margin_at_first_difference
from specjax.study.timing import Lap, interleave, speedup
from specjax.target.loading import Target

Laps = list[Lap[list[Answer]]]
_REFILLS = 4  # A lap has this many prompts for each slot, so that slots are mostly full.


@dataclasses.dataclass(frozen=True)
class Row:
    drafter: str
    prompt_set: str
    budget: int
    concurrency: int
    prompts: int
    tokens: int
    acceptance_length: float
    tokens_per_second: float  # Prefill included, compilation excluded.
    speedup: float
    speedup_interval: list[float] | None
    same_as_plain: int | None  # Greedy answers that equal plain decoding's, token for token.
    # Where answers first differ from plain decoding's, the widest gap between the target's logits
    # for the two tokens. Rounding makes it about the precision's step; a fault makes it large.
    largest_margin: float | None


def _row(name: str, prompt_set: str, engine: Engine, laps: Laps, plain: Laps) -> Row:
    def costs(some: Laps) -> np.ndarray:
        return np.array([(sum(len(a.token_ids) for a in lap.result), lap.seconds) for lap in some])

    answers, expected = ([a for lap in some for a in lap.result] for some in (laps, plain))
    tokens, seconds = costs(laps).sum(0)
    greedy = engine.decoding.sampling.greedy
    margins = [
        margin_at_first_difference(engine.target, a.request.prompt, a.token_ids, b.token_ids)
        for a, b in zip(answers, expected, strict=True)
        if greedy and a.token_ids != b.token_ids
    ]
    return Row(
        name,
        prompt_set,
        engine.budget,
        engine.concurrency,
        len(answers),
        int(tokens),
        acceptance_length([length for answer in answers for length in answer.round_lengths]),
        float(tokens / seconds),
        *speedup(costs(laps), costs(plain)),
        len(answers) - len(margins) if greedy else None,
        max(margins, default=None),
    )


def _laps(requests: list[Request], concurrency: int) -> list[list[Request]]:
    count = len(requests) if concurrency == 1 else max(1, len(requests) // (_REFILLS * concurrency))
    return [requests[index::count] for index in range(count)]


def evaluate(
    target: Target,
    drafters: Mapping[str, Drafter],
    prompt_sets: Mapping[str, Sequence[Sequence[int]]],
    decoding: Decoding,
    *,
    budgets: Sequence[int] = (),
    concurrencies: Sequence[int] = (1,),
    progress: Progress = silent,
) -> tuple[list[Row], list[Row]]:
    """A row for each drafter, prompt set, budget and concurrency; and the same over all sets."""
    numbers = itertools.count()
    requests = {
        name: [Request(next(numbers), p) for p in some] for name, some in prompt_sets.items()
    }
    longest = max(len(prompt) for some in prompt_sets.values() for prompt in some)
    entries = list(
        dict.fromkeys(
            (name, choose_budget(drafter, budget))
            for name, drafter in drafters.items()
            for budget in budgets or [drafter.budget]
        )
    )
    speculative = [entry for entry in entries if entry[1] > 1]
    if min(map(len, requests.values())) < max(concurrencies):
        message = f"A set has fewer than {max(concurrencies)} prompts, so some slots stay empty."
        warnings.warn(message, UserNotice, stacklevel=2)
    total, done = sum(map(len, requests.values())) * len(concurrencies), 0

    def advance(lap: list[Request]) -> None:
        nonlocal done
        done += len(lap)
        progress("Decoding", done, total)

    rows, pooled = [], []
    for concurrency in concurrencies:
        engines = [
            Engine(target, d, decoding, longest_prompt=longest, budget=b, concurrency=concurrency)
            for d, b in [(Drafter(), 1), *((drafters[name], b) for name, b in speculative)]
        ]
        for index, engine in enumerate(engines):
            progress("Compiling", index, len(engines))
            engine.warm_up()
        progress("Compiling", len(engines), len(engines))
        advance([])
        runners = [engine.answer for engine in engines]
        timed = {
            s: interleave(runners, _laps(r, concurrency), advance) for s, r in requests.items()
        }
        for entry in entries:
            index = 1 + speculative.index(entry) if entry in speculative else 0
            name, engine = entry[0], engines[index]
            rows += [_row(name, s, engine, laps[index], laps[0]) for s, laps in timed.items()]
            ours, plain = ([lap for laps in timed.values() for lap in laps[i]] for i in (index, 0))
            pooled.append(_row(name, "all", engine, ours, plain))
    return rows, pooled
