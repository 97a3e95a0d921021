"""`specjax.evaluate`: drafters beside plain decoding, in our loop or on running servers."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from specjax.data.corpus import as_corpus
from specjax.decode.requests import Request, to_tokens
from specjax.decode.rows import paging_for
from specjax.drafters.interface import Drafter
from specjax.drafters.lookup import Lookup
from specjax.formats.drafter import default_drafter, load_drafter
from specjax.io.errors import require
from specjax.io.files import spare_inputs
from specjax.io.keywords import as_keywords
from specjax.io.progress import Announce, Progress, silent, unannounced
from specjax.perf import logged, replayed
from specjax.perf.comparison import compare_drafters
from specjax.perf.costs import PLAIN
from specjax.perf.results import FORMAT, LocalEvaluation
from specjax.perf.serving_results import ServedEvaluation
from specjax.perf.serving_sweep import evaluate_servers
from specjax.perf.settings import ADAPTIVE, EvaluationOptions
from specjax.target.loading import Target


def _named(drafters: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each with its name in the results."""
    for number, drafter in enumerate(drafters, 1):
        if isinstance(drafter, Mapping):
            yield from ((str(name), own) for name, own in drafter.items())
        elif isinstance(drafter, str):
            yield drafter, drafter
        elif drafter is None or type(drafter) is Drafter:
            yield PLAIN, PLAIN
        else:
            yield ("drafter" if len(drafters) == 1 else f"drafter {number}"), drafter


def _loaded(name: str, given: Any, target: Target) -> Drafter:
    is_name = given is None or isinstance(given, str | os.PathLike)
    drafter = load_drafter(given or PLAIN, target) if is_name else given
    require(
        isinstance(drafter, Drafter),
        f"drafters has a {type(given).__name__}, but takes names and results of `load_drafter`.",
    )
    require(name != PLAIN or drafter.budget == 1, f"The name {PLAIN} is for plain decoding.")
    require(
        name != "ngram" or (isinstance(drafter, Lookup) and not drafter.learned),
        "The name ngram is for prompt lookup, which a plan would tell the engine to run.",
    )
    require(
        name not in ("mtp", "bundled") or not is_name or given == name,
        f"The name {name} is another drafter's. Give {given} a name of its own.",
    )
    return drafter


def _drafters(options: EvaluationOptions, target: Target) -> dict[str, Drafter]:
    named = _named(options.drafters or (PLAIN, "ngram", default_drafter(target)))
    return {name: _loaded(name, given, target) for name, given in dict(named).items()}


def _by_replay(options: EvaluationOptions, progress: Progress) -> replayed.ReplayedEvaluation:
    corpus = as_corpus(options.data)
    spare_inputs(
        options.output,
        ours=bool(options.output and replayed.FORMAT.wrote(options.output)),
        data=corpus.folder,
        **options.inputs,
    )
    target = options.model.load(layers=options.extraction.needs_layers)
    evaluation = replayed.replay_drafters(
        target,
        _drafters(options, target),
        corpus,
        options.extraction,
        options.decoding,
        budgets=list(map(int, options.budgets)),
        limit=options.source.limit,
        progress=progress,
    )
    if options.output:
        replayed.FORMAT.write(options.output, evaluation)
    return evaluation


def _here(options: EvaluationOptions, progress: Progress) -> LocalEvaluation:
    is_ours = bool(options.output and FORMAT.wrote(options.output))
    spare_inputs(options.output, ours=is_ours, **options.inputs)
    prompts = options.source.read(logged.APPLIED if options.as_logged else ())
    target, decoding = options.model.load(), options.decoding
    drafters = _drafters(options, target)
    requests = [
        Request(
            0,
            to_tokens(own.messages, target, decoding.thinking, own.where),
            salt=own.settings.cache_scope,
        )
        for own in prompts
    ]
    sets: dict[str, list[Request]] = {}
    if options.as_logged:  # Tasks share the server, so they cannot be timed apart.
        sets["all"] = [*logged.as_logged(requests, prompts, target, decoding, options.arrival_rate)]
    else:
        for prompt, request in zip(prompts, requests, strict=True):
            sets.setdefault(prompt.task, []).append(request)
    evaluation = compare_drafters(
        target,
        drafters,
        sets,
        decoding,
        budgets=[budget if budget == ADAPTIVE else int(budget) for budget in options.budgets],
        concurrencies=options.concurrency,
        progress=progress,
        paging=paging_for([request.prompt for request in requests], target),
    )
    if options.output:
        FORMAT.write(options.output, evaluation.to_json())
    return evaluation


@as_keywords("options")
def evaluate(
    options: EvaluationOptions,
    *,
    progress: Progress = silent,
    announce: Announce = unannounced,
) -> LocalEvaluation | ServedEvaluation | replayed.ReplayedEvaluation:
    """Measures drafters' acceptance length and end-to-end speed-up over plain decoding.

    `target` may be loaded already. So may `drafters`; a mapping gives each its name. With
    `endpoint`, running servers are measured instead. `make_plan` takes the result as `timings`.
    With `data`, a corpus's answers are replayed, which gives acceptance lengths and no timings.
    """
    if options.data is not None:
        return _by_replay(options, progress)
    if not options.served.server.endpoint:
        return _here(options, progress)
    require(
        all(isinstance(name, str) for name in options.drafters),
        "With endpoint, drafters names what each server runs, so it takes no loaded drafter.",
    )
    return evaluate_servers(
        options.model,
        options.source,
        options.decoding,
        options.served,
        drafters=options.drafters,
        budgets=options.budgets,
        concurrency=options.concurrency,
        output=options.output,
        progress=progress,
        announce=announce,
    )
