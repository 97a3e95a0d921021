"""Acceptance and speed of drafters in live decoding, each beside plain decoding in the same run."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from specjax.checks.ties import first_difference
from specjax.decode.controls import min_confidence
from specjax.decode.pool import Paging
from specjax.decode.requests import Request, acceptance_length
from specjax.decode.runner import choose_budget
from specjax.decode.scheduler import Scheduler
from specjax.drafters.interface import Drafter
from specjax.io.errors import UserNotice
from specjax.io.progress import Progress, silent
from specjax.perf.contenders import SideBySide, is_crowded
from specjax.perf.costs import PLAIN, CostModel, RequestRounds, Step, Timings, join
from specjax.perf.logged import LoggedRequest, answer_on_arrival, stretches
from specjax.perf.results import EvaluationRow, LocalEvaluation, Percentiles, provenance_of
from specjax.perf.settings import ADAPTIVE
from specjax.perf.timing import FEWEST_LAPS, Lap, TimedAnswer, answer_in_steps, interleave, speedup
from specjax.settings import Decoding
from specjax.target.loading import Target

Laps = list[Lap[list[TimedAnswer]]]
_REFILLS = 4  # A lap has this many prompts for each row of the batch, so that it is mostly full.


def _typical_step(
    name: str, scheduler: Scheduler, answers: Sequence[TimedAnswer], model: CostModel
) -> Step:
    """For an adaptive budget, at the size that it chose most."""
    rows, budget = scheduler.concurrency, scheduler.budget
    if scheduler.controller and scheduler.controller.rounds:
        budget = scheduler.controller.rounds.most_common(1)[0][0]
    widths = [width for answer in answers for width in answer.round_widths] or [1]
    tokens = rows * (budget if model.timings.padded else float(np.mean(widths)))
    context = float(np.mean([len(a.request.prompt) + len(a.token_ids) / 2 for a in answers]))
    timed = next(
        s
        for s in model.timings.steps
        if (s.drafter, s.budget, s.concurrency) == (name, budget, rows)
    )
    return dataclasses.replace(
        timed,
        round_ms=float(model.round_ms(name, budget, rows, tokens, context)),
        verify_ms=float(model.verify_ms(rows, tokens, context)),
        context=context,
        tokens=tokens,
        acceptance_length=acceptance_length([n for a in answers for n in a.round_lengths]),
    )


def _percentiles(seconds: Sequence[float]) -> Percentiles | None:
    return Percentiles(*map(float, np.percentile(seconds, [50, 95]))) if seconds else None


def _row(
    name: str, prompt_set: str, scheduler: Scheduler, laps: Laps, plain: Laps, model: CostModel
) -> tuple[EvaluationRow, Step]:
    def costs(some: Laps) -> np.ndarray:
        return np.array([(sum(len(a.token_ids) for a in lap.result), lap.seconds) for lap in some])

    answers, expected = ([a for lap in some for a in lap.result] for some in (laps, plain))
    tokens, seconds = costs(laps).sum(0)
    greedy = all(scheduler.runner.decoding_of(a.request).sampling.greedy for a in answers)
    margins = [
        first_difference(scheduler.target, a.request.prompt, a.token_ids, b.token_ids)[1]
        for a, b in zip(answers, expected, strict=True)
        if greedy and a.token_ids != b.token_ids
    ]
    step = _typical_step(name if scheduler.budget > 1 else PLAIN, scheduler, answers, model)
    predicted = sum(
        model.seconds(
            step.drafter,
            step.budget,
            scheduler.concurrency,
            [
                RequestRounds(
                    len(a.request.prompt), a.round_lengths, a.round_widths, a.cached_tokens
                )
                for a in lap.result
            ],
        )
        for lap in laps
    )
    decoding_seconds = sum(answer.seconds - answer.first_token_seconds for answer in answers)
    later_tokens = tokens - len(answers)
    draft, verify = step.draft_ms or 0.0, step.verify_ms or 0.0
    gain, interval = speedup(costs(laps), costs(plain))
    cut = min_confidence(scheduler.decoding, scheduler.target) if scheduler.budget > 1 else 0.0
    row = EvaluationRow(
        drafter=name,
        prompt_set=prompt_set,
        budget=ADAPTIVE if scheduler.controller else scheduler.budget,
        concurrency=scheduler.concurrency,
        prompts=len(answers),
        tokens=int(tokens),
        acceptance_length=step.acceptance_length or 1.0,
        tokens_per_second=float(tokens / seconds),
        speedup=gain,
        speedup_interval=interval,
        same_as_plain=len(answers) - len(margins) if greedy else None,
        largest_margin=max(margins, default=None),
        predicted_tokens_per_second=float(tokens / predicted),
        first_token_seconds=float(np.mean([answer.first_token_seconds for answer in answers])),
        seconds_per_token=float(decoding_seconds / later_tokens) if later_tokens else None,
        draft_ms=draft,
        verify_ms=verify,
        other_ms=max(0.0, step.round_ms - draft - verify),
        min_confidence=cut,
        prompt_tokens=sum(len(answer.request.prompt) for answer in answers),
        cached_tokens=sum(answer.cached_tokens for answer in answers),
        first_token_percentiles=_percentiles([answer.first_token_seconds for answer in answers]),
        per_token_percentiles=_percentiles(
            [
                (a.seconds - a.first_token_seconds) / n
                for a in answers
                if (n := len(a.token_ids) - 1)
            ]
        ),
        laps=costs(laps),
    )
    return row, step


def _laps(requests: list[Request], concurrency: int) -> list[list[Request]]:
    if isinstance(requests[0], LoggedRequest):
        return stretches(requests, concurrency)
    count = len(requests) if concurrency == 1 else max(1, len(requests) // (_REFILLS * concurrency))
    return [requests[index::count] for index in range(count)]


def fewest_prompts(concurrency: int) -> int:
    """That give a speed-up an interval."""
    return FEWEST_LAPS * (1 if concurrency == 1 else _REFILLS * concurrency)


def _in_turns(sets: Mapping[str, list[list[Request]]]) -> list[tuple[str, list[Request]]]:
    """Each set's laps, spread evenly among the others', so that any first part is a fair sample."""
    placed = [
        ((index + 0.5) / len(laps), name, lap)
        for name, laps in sets.items()
        for index, lap in enumerate(laps)
    ]
    return [(name, lap) for _, name, lap in sorted(placed, key=lambda own: own[0])]


def _race(
    contenders: SideBySide,
    laps: list[list[Request]],
    progress: Progress,
    enough: Callable[[int], bool],
) -> list[Laps]:
    """Each scheduler's laps. The profile is taken among them, off their clock."""
    ends = np.cumsum([0, *map(len, laps)])

    def between(laps_done: float) -> None:
        done = float(np.interp(laps_done, range(len(ends)), ends))
        progress(f"Decoding, {contenders.schedulers[0].concurrency} at a time", done, int(ends[-1]))
        if contenders.profile:
            contenders.profile.advance(done / ends[-1])

    between(0)
    answer: Any = answer_on_arrival if isinstance(laps[0][0], LoggedRequest) else answer_in_steps
    runners = [functools.partial(answer, scheduler) for scheduler in contenders.schedulers]
    begun = itertools.takewhile(lambda done: not enough(done), range(len(laps)))
    return interleave(runners, (laps[done] for done in begun), between)


def _settled(drafter: Drafter, budget: int | str) -> int | str:
    if isinstance(budget, int):
        return choose_budget(drafter, budget)
    return ADAPTIVE if drafter.budget > 1 else 1


def _numbered(prompt: Request | Sequence[int], number: int) -> Request:
    if isinstance(prompt, Request):
        return dataclasses.replace(prompt, number=number)
    return Request(number, prompt)


def compare_drafters(
    target: Target,
    drafters: Mapping[str, Drafter],
    prompt_sets: Mapping[str, Sequence[Request | Sequence[int]]],
    decoding: Decoding,
    *,
    budgets: Sequence[int | str] = (),
    concurrencies: Sequence[int] = (1,),
    timings: Timings | None = None,  # An earlier profile of these drafters, instead of a new one.
    progress: Progress = silent,
    paging: Paging | None = None,  # With it, each contender reuses the prefixes that it has run.
    enough: Callable[[int], bool] = lambda laps: False,  # Asked before each lap, with those done.
    earlier: Sequence[Request] = (),  # Answered first and off the clock, as a running server had.
) -> LocalEvaluation:
    numbers = itertools.count()
    requests = {
        name: [_numbered(own, next(numbers)) for own in some] for name, some in prompt_sets.items()
    }
    every = [request for some in requests.values() for request in some]
    lengths, as_logged = [len(own.prompt) for own in every], isinstance(every[0], LoggedRequest)
    pairs = list(
        dict.fromkeys(
            (name, _settled(drafter, budget))
            for name, drafter in drafters.items()
            for budget in budgets or [drafter.budget]
        )
    )
    largest_set = max(map(len, requests.values()))
    if min(map(len, requests.values())) < max(concurrencies):
        message = f"A set has fewer than {max(concurrencies)} prompts, so the batch is never full."
        warnings.warn(message, UserNotice, stacklevel=2)
    rows, pooled, plain, profiles = [], [], [], []
    for concurrency in concurrencies:
        # As in `generate_many`, a batch is no fuller than its prompts can make it.
        load = 0 if budgets or as_logged else min(concurrency, largest_set)
        speculative = [
            (name, budget)
            for name, budget in pairs
            if budget != 1 and not is_crowded(decoding, target, drafters[name], load)
        ]
        contenders = SideBySide(
            target,
            drafters,
            speculative,
            decoding,
            lengths,
            concurrency,
            timings=timings,
            progress=progress,
            paging=paging,
            interactive=as_logged,
            load=load,
        )
        order = _in_turns({name: _laps(own, concurrency) for name, own in requests.items()})
        schedulers, names = contenders.schedulers, [PLAIN, *(name for name, _ in speculative)]
        if paging and earlier:
            for scheduler in schedulers:
                scheduler.answer(earlier)
        everything = _race(contenders, [lap for _, lap in order], progress, enough)
        sets = [name for name, _ in order[: len(everything[0])]]  # Of each lap that was run.
        timed = {
            name: [list(itertools.compress(own, (s == name for s in sets))) for own in everything]
            for name in requests
            if name in sets
        }
        model = contenders.model()
        totals = [
            _row(name, "all", scheduler, laps, everything[0], model)
            for name, scheduler, laps in zip(names, schedulers, everything, strict=True)
        ]
        plain.append(totals[0][0])
        steps = tuple(step for row, step in totals if row.budget != ADAPTIVE)
        profiles.append(dataclasses.replace(model.timings, steps=steps))
        for pair in pairs:
            index = 1 + speculative.index(pair) if pair in speculative else 0
            name, scheduler = pair[0], schedulers[index]
            rows += [_row(name, s, scheduler, t[index], t[0], model)[0] for s, t in timed.items()]
            pooled.append(dataclasses.replace(totals[index][0], drafter=name))
    cut = max(row.min_confidence or 0.0 for row in pooled)
    return LocalEvaluation(
        results=rows,
        pooled=pooled,
        plain=plain,
        as_logged=as_logged,
        timings=join(profiles),
        settings=dataclasses.replace(decoding, min_confidence=cut),
        **provenance_of(target),
    )
