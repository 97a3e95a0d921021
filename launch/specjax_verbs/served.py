"""Shows what `specjax eval --endpoint` measured."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from specjax.io.errors import UserError

from .. import console

if TYPE_CHECKING:
    from specjax.perf.serving_results import ServedEvaluation, ServedLoad

_LABELS = ("Drafter", "Budget", "Concurrency")


def _labels(load: "ServedLoad") -> list[str]:
    return [load.drafter, str(load.budget or ""), str(load.concurrency)]


def _throughput(load: "ServedLoad") -> list[str]:
    acceptance = "" if load.acceptance_length is None else f"{load.acceptance_length:.2f}"
    if load.own_acceptance_length is not None:
        acceptance += f" ({load.own_acceptance_length:.2f})"
    speedup = "" if load.speedup is None else f"{load.speedup:.2f}×"
    if load.speedup_interval:
        low, high = load.speedup_interval
        speedup += f" ({low:.2f}–{high:.2f})"
    rates = (f"{load.requests_per_second:.2f}", f"{load.tokens_per_second:.1f}")
    return [*_labels(load), acceptance, *rates, speedup]


def _waits(load: "ServedLoad") -> list[str]:
    return [
        *_labels(load),
        f"{1e3 * load.first_token_median:.0f} ({1e3 * load.first_token_p95:.0f})",
        f"{1e3 * load.seconds_per_token:.1f}",
        f"{1e3 * load.latency_median:.0f} ({1e3 * load.latency_p95:.0f})",
    ]


def show(result: "ServedEvaluation", as_json: bool) -> None:
    if as_json:
        return console.print_json(result.to_json())
    console.print_table(
        (*_LABELS, "Acceptance length (ours)", "Requests/s", "Tokens/s", "Speed-up (95%)"),
        map(_throughput, result.results),
        title=f"{result.target.name} as served, {result.prompts} prompts, prefill included",
    )
    console.print_table(
        (*_LABELS, "TTFT median (p95)", "TPOT mean", "Latency median (p95)"),
        map(_waits, result.results),
        title="Milliseconds that a request waits",
    )


@contextlib.contextmanager
def showing_partial(as_json: bool) -> Iterator[None]:
    """Shows what was measured before a fault or a Ctrl-C, which then takes its course."""
    try:
        yield
    except (UserError, KeyboardInterrupt) as stop:
        if measured := getattr(stop, "measured", None):
            show(measured, as_json)
        raise
