"""`specjax.tune`: from a log and a budget of time to a measured drafter and its command."""

import dataclasses
import hashlib
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from specjax.autotune import handover, pace, traffic
from specjax.autotune.choice import NEW, PREVIOUS, choose, priced
from specjax.autotune.free import free_drafters, ready_made
from specjax.autotune.learning import Clock, Learner
from specjax.autotune.results import Tuned
from specjax.autotune.settings import TuneOptions
from specjax.autotune.workspace import DRAFTER, EXPORT, PAGE, Workspace, claimed
from specjax.data.turns import Turn
from specjax.decode.controls import floor_at_load
from specjax.decode.requests import Request
from specjax.decode.rows import paging_for
from specjax.drafters.interface import Drafter
from specjax.drafters.settings import Training
from specjax.formats.llama_cpp import served_target
from specjax.io.errors import require
from specjax.io.files import local_path, spare_inputs
from specjax.io.keywords import as_keywords
from specjax.io.progress import Announce, Progress, silent, unannounced
from specjax.perf.comparison import compare_drafters
from specjax.perf.contenders import uncut
from specjax.perf.results import LocalEvaluation
from specjax.perf.timing import FEWEST_LAPS
from specjax.settings import Decoding
from specjax.target.loading import Target
from specjax.train.settings import Bookkeeping
from specjax.train.trackers import require_library

_SERVED: dict[str | None, Any] = {"vllm": {"recipe": "merlin", "budget": 4}}  # As its preset.
_LAST_WORDS = 0.02  # Of the budget, for the export and the report.


def _key(turns: Sequence[Turn], options: TuneOptions) -> str:
    """Of all that decides an attempt. A price does not."""
    own = options.workload
    settings = (
        options.minutes,
        options.init,
        own.decoding,
        own.concurrency,
        [*map(str, own.drafters)],
    )
    digest = hashlib.sha256(repr(settings).encode())
    for turn in turns:
        digest.update(turn.prompt.tobytes() + b"\n")
    return digest.hexdigest()[:16]


def _require_enough_requests(split: traffic.Split, options: TuneOptions) -> None:
    fewest = pace.fewest_test_prompts(options.workload.concurrency)
    require(
        len(split.test) >= fewest and len(split.training) >= pace.FEWEST_ANSWERS,
        f"{options.workload.source.label} is too small to tell whether training pays: it gives "
        f"{len(split.training)} requests to train on and {len(split.test)} conversations to hold "
        f"out, and {pace.FEWEST_ANSWERS} and {fewest} are the least. Give about "
        f"{2 * traffic.HELD_OUT * fewest} different conversations, or better a thousand. "
        "`specjax advise` judges the free options on any log.",
    )


def _require_enough_time(needed: float, options: TuneOptions) -> None:
    require(
        needed <= 60 * options.minutes,
        f"--minutes={options.minutes:g} is too short to train in: on this machine, the smallest "
        f"corpus, run and comparison take about {math.ceil(needed / 60)} minutes. Give more, or "
        "lower --max_new_tokens. `specjax advise` judges the free options in two minutes.",
    )


def _request(turn: Turn) -> Request:
    return Request(0, turn.prompt.tolist(), salt=turn.settings.cache_scope)


def _compare(
    target: Target,
    drafters: Mapping[str, Drafter],
    split: traffic.Split,
    options: TuneOptions,
    clock: Clock,
    progress: Progress,
) -> LocalEvaluation:
    """On as many held-out prompts as there is time for."""
    decoding, concurrency = options.workload.decoding, options.workload.concurrency
    decoding = uncut(decoding) if options.engine else decoding
    sets: dict[str, list[Request]] = {}
    # A batch is filled from one set, so only lone requests are told by task.
    for turn in split.test:
        sets.setdefault(turn.task if concurrency == 1 else "all", []).append(_request(turn))
    first = min(split.training, key=lambda turn: len(turn.prompt))  # It leaves the system prompt.
    fewest = pace.FEWEST_TEST_PROMPTS if concurrency == 1 else FEWEST_LAPS
    deadline = 60 * options.minutes * (1 - _LAST_WORDS)
    began = clock.spent

    def by_the_clock(task: str, done: float, total: float) -> None:
        """It ends with the prompts or with the time, whichever run out first."""
        share = max(done / total, (clock.spent - began) / max(deadline - began, 1))
        if task.startswith("Decoding"):
            task, done, total = "Comparing, in percent", 100 * min(share, 1), 100
        progress(task, done, total)

    return compare_drafters(
        target,
        drafters,
        sets,
        decoding,
        concurrencies=[concurrency],
        progress=by_the_clock,
        paging=paging_for([turn.prompt.tolist() for turn in split.test], target),
        earlier=[dataclasses.replace(_request(first), decoding=Decoding(1))],
        enough=lambda laps: laps >= fewest and clock.spent > deadline,
    )


def _learn(learner: Learner, options: TuneOptions, test_prompts: int, free_options: int) -> None:
    """Takes the stages that the attempt has not finished."""
    attempt, workspace, budget = learner.attempt, learner.workspace, 60 * options.minutes
    contenders = free_options + 2 + bool(workspace.previous())

    def testing(own: pace.Pace) -> float:
        concurrency = options.workload.concurrency
        return pace.testing_seconds(budget, own, contenders, test_prompts, concurrency)

    if not attempt.pace:
        answer_tokens = learner.decoding.max_new_tokens / 2
        guess = pace.estimate_pace(
            learner.target, learner.turns, learner.decoding, learner.training, answer_tokens
        )
        _require_enough_time(pace.least_seconds(guess) + testing(guess), options)
        starts = [
            options.init,
            workspace.last_trained(),
            *ready_made(learner.target, options.engine),
        ]
        attempt.init = next((str(start) for start in starts if start), None)
        learner.pilot(guess, may_start_afresh=not options.init)
    assert attempt.pace
    set_aside = testing(attempt.pace)
    if not attempt.is_trained:
        learner.collect(budget - set_aside)
        learner.announce(f"Starting from {attempt.init or 'random weights'}.")
        learner.train(budget - set_aside / 2)  # Finishing the schedule is worth a smaller test.


def _run(
    options: TuneOptions, target: Target, began: float, progress: Progress, announce: Announce
) -> Tuned:
    workload, folder = options.workload, local_path(options.output).absolute()
    workspace = Workspace(folder, target.identity, options.engine)
    decoding = workload.decoding
    turns, _ = traffic.read_turns(workload.source, target, decoding.thinking, workspace.dating)
    attempt = workspace.attempt(_key(turns, options))
    if attempt.result:
        announce(
            f"{options.output} was tuned on this log already. Other --minutes tune it further."
        )
        done = attempt.result
        if options.gguf_target:  # It decides only the export and its command.
            export = folder / EXPORT
            command = handover.engine_command(target, done.drafter, done.verdict, options, export)
            done = dataclasses.replace(done, command=command)
        return done
    split = traffic.split(turns, workspace.trained_on())
    require(
        bool(options.engine) or floor_at_load(decoding, target, workload.concurrency) < 1,
        f"At --concurrency={workload.concurrency}, this CPU is too busy for any drafter to pay. "
        "Give the load at which you want answers sooner, such as 1.",
    )
    _require_enough_requests(split, options)
    training = Training(
        engine=options.engine, seed=decoding.seed, **_SERVED.get(options.engine, {})
    )
    served_target(options.gguf_target, target)  # A wrong one is refused now.
    drafters = free_drafters(target, workload.drafters, options.engine)
    if "bundled+suffix" in drafters:  # It is what the server makes of bundled.
        del drafters["bundled"]
    handover.require_servable(target, training, [*drafters, *filter(None, [options.init])])
    if attempt.seconds:
        announce(f"Resuming after {attempt.seconds / 60:.1f} of {options.minutes:g} minutes.")

    clock = Clock(workspace, attempt, began)
    progress = clock.saving(progress)
    learner = Learner(
        target,
        split.training,
        decoding,
        training,
        workspace,
        attempt,
        clock,
        progress,
        announce,
        Bookkeeping(track=options.track),
    )
    _learn(learner, options, len(split.test), len(drafters))
    trained = {PREVIOUS: workspace.previous(), NEW: workspace.home() / DRAFTER}
    drafters |= {
        name: handover.load_as_served(path, target, options.engine)
        for name, path in trained.items()
        if path
    }
    evaluation = _compare(target, drafters, split, options, clock, progress)
    verdict = choose(evaluation)

    is_new = verdict.drafter == NEW
    if is_new:
        workspace.publish()
    drafter = str(folder / DRAFTER) if verdict.drafter in trained else verdict.drafter
    if options.engine:
        command = handover.engine_command(target, drafter, verdict, options, folder / EXPORT)
    else:
        command = handover.our_command(target, drafter, drafters.get(verdict.drafter), workload)
    attempt.result = Tuned(
        drafter=drafter,
        speedup=verdict.speedup,
        speedup_interval=verdict.speedup_interval,
        command=command,
        engine=options.engine,
        is_new=is_new,
        verdict=verdict,
        minutes=clock.spent / 60,
        training=learner.done(),
        evaluation=evaluation,
    )
    if verdict.drafter != PREVIOUS:
        workspace.manifest.serving = len(workspace.manifest.attempts) - 1 if is_new else None
    clock.save()
    workspace.tidy()
    return attempt.result


@as_keywords("options")
def tune(
    options: TuneOptions,
    *,
    progress: Progress = silent,
    announce: Announce = unannounced,
) -> Tuned:
    """Trains a drafter on a log within `minutes`, and measures it beside the free options.

    The same call resumes. With a newer log it adapts the last drafter, and replaces that only if
    the new one is clearly faster on held-out conversations.
    """
    began, folder = time.monotonic(), local_path(options.output)
    spare_inputs(folder / PAGE, ours=True, prompts=options.workload.source.sources)
    if options.track:
        require_library(options.track)
    target = options.workload.model.load()
    with claimed(folder):
        return priced(_run(options, target, began, progress, announce), options.price_per_hour)
