"""`specjax eval --endpoint`: sweeps the load on running servers."""

import dataclasses
import warnings
from typing import TYPE_CHECKING

from specjax.data.endpoint_settings import Endpoints
from specjax.io.errors import UserError, UserNotice, require
from specjax.io.options import option

from .. import console

if TYPE_CHECKING:
    from specjax.data.turns import Turn
    from specjax.perf.serving import Load

    from .eval import Options


@dataclasses.dataclass(frozen=True)
class ServedFlags:
    server: Endpoints
    baseline: str | None = option(
        None, "With --endpoint: an earlier --output with the plain server, to give speed-ups over."
    )
    compare: bool = option(
        True, "With --endpoint: also decode here with each drafter, to compare acceptance."
    )


def _cells(load: "Load") -> list[str]:
    figures = (load.acceptance_length, load.own_acceptance_length)
    return [
        load.drafter,
        str(load.budget or ""),
        str(load.concurrency),
        f"{load.requests_per_second:.2f}",
        f"{load.tokens_per_second:.1f}",
        f"{load.latency_median:.2f}",
        f"{load.latency_p95:.2f}",
        *("" if figure is None else f"{figure:.2f}" for figure in figures),
        "" if load.speedup is None else f"{load.speedup:.2f}×",
    ]


def _compared(options: "Options", loads: list["Load"], turns: list["Turn"]) -> list["Load"]:
    from specjax.perf import serving

    # An engine's lookup is another algorithm than ours.
    trained = [x for x in loads if x.drafter in {*options.drafters} - {"none", "ngram"}]
    if not (trained and options.served.compare):
        return loads
    console.note("Decoding the same prompts here, to compare acceptance; --nocompare does not.")
    try:
        target = options.common.load()
        own = {
            pair: serving.own_acceptance(target, *pair, turns, options.decoding)
            for pair in {(load.drafter, load.budget) for load in trained}
        }
    except UserError as error:
        warnings.warn(f"Acceptance is not compared with ours. {error}", UserNotice, stacklevel=2)
        return loads
    loads = [
        dataclasses.replace(x, own_acceptance_length=own.get((x.drafter, x.budget))) for x in loads
    ]
    for name, load in {x.drafter: x for x in loads if serving.falls_short(x)}.items():
        warnings.warn(
            f"Served acceptance with {name} is {load.acceptance_length:.2f}, below our "
            f"{load.own_acceptance_length:.2f} on the same prompts. The server may read the "
            f"drafter by another convention, or serve other weights: `specjax check "
            f"--drafter={name}` tries the neighbouring conventions.",
            UserNotice,
            stacklevel=2,
        )
    return loads


def run(options: "Options") -> None:
    from specjax.io.ledger import RowLedger

    urls = options.served.server.endpoint
    require(
        len(options.drafters) in (0, len(urls)),
        f"--drafters names what each --endpoint serves, so it needs {len(urls)} names: none for "
        "the plain server, ngram, or the drafter's folder.",
    )
    require(
        len(options.budgets) in (0, len(urls)) and "adaptive" not in options.budgets,
        "With --endpoint the server sets the budget. Give --budgets only to label each server.",
    )
    ledger = RowLedger(options.source.skip_bad_rows)
    conversations = options.source.conversations(ledger)

    from specjax.data.turns import Renderer
    from specjax.perf import serving

    earlier = serving.read_loads(options.served.baseline) if options.served.baseline else []
    target, decoding = options.common.card(), options.decoding
    endpoints = options.served.server.connect(target)
    context = min(endpoint.context for endpoint in endpoints)
    turns = Renderer(target, ledger, context, thinking=decoding.thinking).turns(conversations)
    ledger.warn()
    loads: list[Load] = []

    def save() -> None:
        if options.output and loads:
            serving.FORMAT.write(options.output, serving.document(loads, target, decoding))

    try:
        with console.progress() as progress:
            for concurrency in options.concurrency:  # Servers take turns, so drift hits all alike.
                for index, endpoint in enumerate(endpoints):
                    name = options.drafters[index] if options.drafters else None
                    load = serving.measure(endpoint, name, turns, decoding, concurrency, progress)
                    if load.budget is None and options.budgets:
                        load = dataclasses.replace(load, budget=int(options.budgets[index]))
                    loads = serving.with_speedups([*loads, load], earlier)
                    save()
        loads = _compared(options, loads, turns)
        save()
    finally:  # What was measured before a fault is still shown.
        if loads and options.common.json:
            console.print_json(serving.FORMAT.stamp(serving.document(loads, target, decoding)))
        elif loads:
            columns = ("Drafter", "Budget", "At once", "Requests/s", "Tokens/s", "Median s")
            console.print_table(
                (*columns, "95% s", "Tokens a round", "Ours", "Speed-up"),
                map(_cells, loads),
                title=f"{target.identity.name} as served, {len(turns)} prompts, prefill included",
            )
