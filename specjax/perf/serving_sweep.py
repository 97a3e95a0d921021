"""Sweeps the load on running servers, and holds their acceptance length against our own."""

import dataclasses
import math
import warnings
from collections.abc import Sequence

from specjax.chat.records import Conversation
from specjax.data.endpoint import Endpoint
from specjax.data.settings import PromptSource
from specjax.data.turns import Renderer, Turn
from specjax.decode.requests import acceptance_length
from specjax.decode.settings import Model
from specjax.drafters.lookup import Lookup
from specjax.formats.drafter import load_drafter
from specjax.generation import generate_many
from specjax.io.documents import as_json, differences
from specjax.io.errors import UserError, UserNotice, require
from specjax.io.files import spare_inputs
from specjax.io.ledger import RowLedger
from specjax.io.progress import Announce, Progress, silent, unannounced
from specjax.perf.costs import PLAIN
from specjax.perf.serving import measure_load
from specjax.perf.serving_results import (
    FORMAT,
    ServedEvaluation,
    ServedLoad,
    SweepInterrupted,
    SweepStopped,
)
from specjax.perf.serving_settings import ServerComparison
from specjax.perf.settings import ADAPTIVE
from specjax.settings import Decoding
from specjax.target.loading import Target


def _over(load: ServedLoad, plain: ServedLoad | None) -> ServedLoad:
    if plain is None or not plain.tokens_per_second:
        return load
    speedup, interval = load.tokens_per_second / plain.tokens_per_second, None
    own, base = load.tokens_per_second_margin, plain.tokens_per_second_margin
    if load is not plain and own is not None and base is not None:
        factor = math.exp(math.hypot(own, base))
        interval = (speedup / factor, speedup * factor)
    return dataclasses.replace(load, speedup=speedup, speedup_interval=interval)


def with_speedups(loads: Sequence[ServedLoad], earlier: Sequence[ServedLoad]) -> list[ServedLoad]:
    """Over the plain server at the same concurrency, which may have been measured `earlier`."""
    plain = {load.concurrency: load for load in [*earlier, *loads] if load.drafter == PLAIN}
    return [_over(load, plain.get(load.concurrency)) for load in loads]


def _read_baseline(
    path: str, now: ServedEvaluation, turns: Sequence[Turn], concurrency: Sequence[int]
) -> list[ServedLoad]:
    """The plain server's loads in an earlier result. A notice names what was different then."""
    earlier = FORMAT.load(path, ServedEvaluation)
    plain = [load for load in earlier.results if load.drafter == PLAIN]
    require(bool(plain), f"{path} has no row for the drafter none.")
    changes = [
        *differences(as_json(earlier.settings), as_json(now.settings)),
        *differences({"the target": earlier.target.name}, {"the target": now.target.name}),
        *differences(*({"--prefix_cache": own.prefix_cache} for own in (earlier, now))),
    ]
    mean_prompt = sum(len(turn.prompt) for turn in turns) / len(turns)
    if not math.isclose(plain[0].prompt_tokens or mean_prompt, mean_prompt):
        changes.append("the prompts were others")
    measured = {load.concurrency for load in plain}
    changes += [f"concurrency {n} was not measured" for n in concurrency if n not in measured]
    if changes:
        message = f"The baseline {path} is not of the same work: {'; '.join(changes)}."
        warnings.warn(message, UserNotice, stacklevel=2)
    return plain


def own_acceptance(
    target: Target, name: str, budget: int | None, turns: Sequence[Turn], decoding: Decoding
) -> float:
    """Of a drafter as an engine runs it: without lookup, and with every greedy draft verified."""
    drafter = load_drafter(name, target)
    if isinstance(drafter, Lookup) and drafter.learned:
        drafter = drafter.learned
    greedy_drafts = dataclasses.replace(decoding.sampling, draft_temperature=0.0)
    uncut = dataclasses.replace(decoding, sampling=greedy_drafts, min_confidence=0.0)
    prompts = [turn.prompt.tolist() for turn in turns]
    answers = generate_many(target, drafter, prompts, budget=budget, concurrency=8, decoding=uncut)
    return acceptance_length([length for answer in answers for length in answer.round_lengths])


def falls_short(load: ServedLoad) -> bool:
    """Whether the server accepts clearly fewer drafts than our loop does.

    In another precision its text parts from ours, so a tenth fewer is no sign of a fault.
    """
    served, own = load.acceptance_length, load.own_acceptance_length
    return served is not None and own is not None and served - 1 < 0.9 * (own - 1) - 0.02


def _with_own_acceptance(
    result: ServedEvaluation, model: Model, trained: set[str], turns: Sequence[Turn]
) -> list[ServedLoad]:
    pairs = {(load.drafter, load.budget) for load in result.results if load.drafter in trained}
    try:
        target = model.load()
        own = {pair: own_acceptance(target, *pair, turns, result.settings) for pair in pairs}
    except UserError as error:  # Such as a target that only the server can run.
        warnings.warn(f"Acceptance is not compared with ours. {error}", UserNotice, stacklevel=2)
        return result.results
    loads = [
        dataclasses.replace(load, own_acceptance_length=own.get((load.drafter, load.budget)))
        for load in result.results
    ]
    for name, load in {load.drafter: load for load in loads if falls_short(load)}.items():
        warnings.warn(
            f"The served acceptance length with {name} is {load.acceptance_length:.2f}, below our "
            f"{load.own_acceptance_length:.2f} on the same prompts. The server may read the "
            f"drafter by another convention, or serve other weights: `specjax check "
            f"--drafter={name}` tries the neighbouring conventions.",
            UserNotice,
            stacklevel=2,
        )
    return loads


def _check_labels(servers: int, drafters: Sequence[str], budgets: Sequence[int | str]) -> None:
    require(
        len(drafters) in (0, servers),
        f"--drafters names what each --endpoint serves, so it needs {servers} names: none for "
        "the plain server, ngram, or the drafter's folder.",
    )
    require(
        len(budgets) in (0, servers) and ADAPTIVE not in budgets,
        "With --endpoint the server sets the budget. Give --budgets only to label each server.",
    )


def _askable_turns(
    conversations: Sequence[Conversation],
    endpoints: Sequence[Endpoint],
    ledger: RowLedger,
    thinking: bool,
) -> list[Turn]:
    """The turns that every server can take, so that all do the same work."""
    context = min(endpoint.context for endpoint in endpoints)
    renderer, turns = Renderer(endpoints[0].target, ledger, context, thinking=thinking), []
    for turn in renderer.turns(conversations):
        if obstacles := [reason for endpoint in endpoints if (reason := endpoint.obstacle(turn))]:
            ledger.drop(turn.where, obstacles[0])
        else:
            turns.append(turn)
    require(bool(turns), " ".join(["No prompt is left to send.", *ledger.lines()]))
    ledger.warn()
    return turns


def evaluate_servers(
    model: Model,
    source: PromptSource,
    decoding: Decoding,
    served: ServerComparison,
    *,
    drafters: Sequence[str] = (),
    budgets: Sequence[int | str] = (),
    concurrency: Sequence[int] = (1,),
    output: str | None = None,
    progress: Progress = silent,
    announce: Announce = unannounced,
) -> ServedEvaluation:
    """Measures each server at each concurrency. It needs only the model's card.

    `drafters` and `budgets` say what each server runs. The result is written to `output` after
    each load, and an error or a Ctrl-C that comes after one holds it as `measured`.
    """
    _check_labels(len(served.server.endpoint), drafters, budgets)
    spare_inputs(
        output,
        ours=output is not None and FORMAT.wrote(output),
        prompts=source.sources,
        baseline=served.baseline,
        target=model.target,
        adapter=model.adapter,
        drafters=drafters,
    )
    ledger = RowLedger(source.skip_bad_rows)
    conversations = source.conversations(ledger)
    card = model.card()
    endpoints = served.server.connect(card)
    turns = _askable_turns(conversations, endpoints, ledger, decoding.thinking)

    machine = card.provenance()
    result = ServedEvaluation(
        [],
        decoding,
        card.identity,
        machine["versions"],
        machine["hardware"],
        len(turns),
        served.prefix_cache,
    )
    earlier = _read_baseline(served.baseline, result, turns, concurrency) if served.baseline else []

    def keep(loads: list[ServedLoad]) -> None:
        nonlocal result
        result = dataclasses.replace(result, results=loads)
        if output:
            FORMAT.write(output, result.to_json())

    try:
        for level in concurrency:  # Servers take turns, so that drift hits all alike.
            for index, endpoint in enumerate(endpoints):
                name = drafters[index] if drafters else None
                load = measure_load(
                    endpoint, name, turns, decoding, level, progress, served.prefix_cache
                )
                if load.budget is None and budgets:
                    load = dataclasses.replace(load, budget=int(budgets[index]))
                keep(with_speedups([*result.results, load], earlier))
        trained = set(drafters) - {PLAIN, "ngram"}  # An engine's lookup is not our algorithm.
        if trained and served.compare:
            announce("Decoding the same prompts here, to compare acceptance; --nocompare does not.")
            keep(_with_own_acceptance(result, model, trained, turns))
    except UserError as error:
        if result.results:
            raise SweepStopped(str(error), result) from None
        raise
    except KeyboardInterrupt:
        if result.results:
            raise SweepInterrupted(result) from None
        raise
    return result
