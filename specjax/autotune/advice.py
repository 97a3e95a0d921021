"""`specjax.advise`: whether speculation is worth it on this traffic, before any time is spent."""

import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from specjax.autotune import pace, traffic
from specjax.autotune.forecast import forecast
from specjax.autotune.free import free_drafters
from specjax.autotune.prediction import Predictor
from specjax.autotune.results import Advice, FreeOption, TrainingForecast
from specjax.autotune.settings import AdviceOptions
from specjax.autotune.survey import Answered, Survey
from specjax.data.corpus import Dating
from specjax.decode.controls import floor_at_load
from specjax.drafters.settings import Training
from specjax.formats.drafter import load_drafter
from specjax.io.errors import require
from specjax.io.keywords import as_keywords
from specjax.io.progress import Progress, silent
from specjax.perf.contenders import is_crowded, uncut
from specjax.plan.forecast import RESOLUTION
from specjax.target.loading import Target

_MOST_ROWS = 2000  # Of a log, rendered to find shared prefixes.
_FEW_ANSWERS = 16
_WORTH_TRAINING = 1.1  # Over the best free option.
_WORTH_A_CACHE = 0.2  # Of the time.


def _option(
    name: str,
    survey: Survey,
    answers: Sequence[Answered],
    predictor: Predictor,
    prefills: Mapping[str, float],
) -> FreeOption:
    drafter, timed = survey.drafters[name], survey.timed_as(name)
    if is_crowded(survey.decoding, survey.target, drafter, survey.concurrency):
        return FreeOption(name, 1, 1.0, 1.0, [1.0, 1.0])
    rounds = [own.rounds[name] for own in answers]
    decoding = predictor.decoding(timed, drafter.budget, rounds)
    speedup, interval = predictor.speedup(decoding, prefills[timed])
    length = (predictor.answers - 1).sum() / sum(own.number for own in rounds)
    return FreeOption(name, drafter.budget, float(length), speedup, interval)


def _forecast(
    options: AdviceOptions,
    survey: Survey,
    requests: int,
    predictor: Predictor,
    answers: Sequence[Answered],
    free: Mapping[str, FreeOption],
) -> TrainingForecast | str:
    """Or why `tune` would refuse."""
    split, concurrency = traffic.split(survey.turns), survey.concurrency
    if floor_at_load(survey.decoding, survey.target, concurrency) == 1:
        return "At this concurrency the CPU is too busy for any drafter to pay, so none is run."
    training, test = (len(side) * requests // len(survey.turns) for side in split)
    if training < pace.FEWEST_ANSWERS or test < pace.fewest_test_prompts(concurrency):
        return "The log is too small to train on, so nothing is forecast for `specjax tune`."
    guess = pace.estimate_pace(
        survey.target, survey.turns, survey.decoding, Training(), predictor.answers.mean()
    )
    budget = 60 * options.training_minutes
    testing = pace.testing_seconds(budget, guess, len(free) + 2, test, concurrency)
    if (least := pace.least_seconds(guess) + testing) > budget:
        return f"`specjax tune` would need {least / 60:.0f} minutes or more on this machine."
    aside = testing + pace.pilot_seconds(guess)
    share = pace.allot(budget - aside, guess, training)
    return forecast(survey.target, predictor, share, [own.sample for own in answers], free, aside)


def _pays(option: FreeOption) -> bool:
    """Clearly, by its interval and by what timings can resolve."""
    low = option.speedup_interval[0] if option.speedup_interval else 0
    return low > 1 and option.predicted_speedup > 1 + RESOLUTION


def recommend(advice: Advice) -> str:
    """One sentence, from the figures beside it."""
    best, training = advice.options[0], advice.training
    today = best.predicted_speedup if _pays(best) else 1.0
    free = f"{best.drafter}, which should give {today:.2f}× with no training"
    if training and training.predicted_speedup > _WORTH_TRAINING * today:
        tuning = (
            f"`specjax tune --minutes={np.ceil(training.minutes):.0f}`, which may reach about "
            f"{training.predicted_speedup:.1f}×"
        )
        return f"Use {free}, and then run {tuning}." if today > 1 else f"Run {tuning}."
    if today > 1:
        return f"Use {free}."
    if not best.speedup_interval:
        return f"Give a longer log: {advice.answered} requests are too few to tell."
    if advice.cached_prefill_share > 0.5:
        return (
            f"Do not speculate: prefill is {advice.cached_prefill_share:.0%} of the time, so even "
            f"a perfect drafter gives only {advice.ceiling:.2f}×."
        )
    untrained = "" if training else " with a free option"
    return (
        f"Do not speculate{untrained}: the nearest is {best.drafter}, whose "
        f"{best.predicted_speedup:.2f}× is no clear gain."
    )


def _notes(
    options: AdviceOptions, predictor: Predictor, suffix: FreeOption, rendered: float
) -> Iterator[str]:
    without, cached = (
        (predictor.prefill(with_cache) + predictor.plain()).sum() for with_cache in (False, True)
    )
    if cached < (1 - _WORTH_A_CACHE) * without:
        yield (
            f"Keep your engine's prefix cache on: it alone gives {without / cached:.2f}×, and the "
            "speed-ups here are on top of that."
        )
    if suffix.budget > 1:
        yield (
            f"Suffix lookup is predicted for a server's first {len(predictor.answers)} requests. "
            "It gains more as answers accumulate."
        )
    if len(predictor.answers) < _FEW_ANSWERS:
        yield "So few answers may be unlike the rest. A longer log, or more --seconds, gives more."
    if rendered < 1:
        yield f"The figures are of the log's first {_MOST_ROWS:,} rows."
    if options.server.endpoint:
        yield (
            "Lookup's acceptance is that of ours, which your engine's may not reach. Training is "
            "not forecast, as its pace is timed on our own decoder."
        )


def _survey(options: AdviceOptions, progress: Progress) -> tuple[Survey, int]:
    workload, decoding = options.workload, options.workload.decoding
    target: Target = workload.model.load(layers=not options.server.endpoint)
    turns, requests = traffic.read_turns(
        workload.source, target, decoding.thinking, Dating.today(), _MOST_ROWS
    )
    if options.server.endpoint:
        drafters = {name: load_drafter(name, target) for name in ("ngram", "suffix")}
        decoding = uncut(decoding)
    else:
        drafters = free_drafters(target, workload.drafters)
    return Survey(target, drafters, turns, decoding, workload.concurrency, progress), requests


@as_keywords("options")
def advise(options: AdviceOptions, *, progress: Progress = silent) -> Advice:
    """Predicts what the free drafters gain on a log, and forecasts what training would add.

    A sample of its requests is answered, here or at `endpoint`. Each drafter is replayed on those
    answers, and its rounds are priced by a few seconds of timing.
    """
    deadline = time.monotonic() + options.seconds
    survey, requests = _survey(options, progress)
    target, turns = survey.target, survey.turns
    if endpoints := options.server.connect(target):
        (model, answers), prefills = survey.ask(endpoints[0]), {"ngram": 1.0}
    else:
        (model, prefills), answers = survey.time_here(), survey.answer_here(deadline)
    require(
        any(own.tokens > 1 for own in answers),
        "Every answer ended with its first token, so there is nothing to draft.",
    )
    prompts = np.array([len(turn.prompt) for turn in turns])
    cached, numbers = traffic.cached_tokens(turns, target.end_tokens), [a.number for a in answers]
    lengths = np.array([own.tokens for own in answers])
    predictor = Predictor(model, survey.concurrency, prompts[numbers], cached[numbers], lengths)
    free = {name: _option(name, survey, answers, predictor, prefills) for name in survey.drafters}
    training = None if endpoints else _forecast(options, survey, requests, predictor, answers, free)
    notes = [*_notes(options, predictor, free["suffix"], len(turns) / requests)]
    if isinstance(training, TrainingForecast) and training.minutes < 0.9 * options.training_minutes:
        notes.append(f"The log has enough to train on for only {training.minutes:.0f} minutes.")
    machine = target.provenance()
    advice = Advice(
        recommendation="",
        prefill_share=predictor.prefill_share(with_cache=False),
        shared_prefix_share=float(cached.sum() / prompts.sum()),
        cached_prefill_share=predictor.prefill_share(with_cache=True),
        ceiling=predictor.ceiling(),
        options=sorted(free.values(), key=lambda own: -own.predicted_speedup),
        training=None if isinstance(training, str) else training,
        notes=[*notes, training] if isinstance(training, str) else notes,
        concurrency=survey.concurrency,
        requests=requests,
        answered=len(answers),
        prompt_tokens=float(prompts.mean()),
        answer_tokens=float(lengths.mean()),
        target=target.identity,
        versions=machine["versions"],
        hardware=machine["hardware"],
    )
    return dataclasses.replace(advice, recommendation=recommend(advice))
