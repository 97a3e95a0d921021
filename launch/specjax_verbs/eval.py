"""Measures drafters' acceptance length and speed on your prompts, beside plain decoding."""

import dataclasses
from typing import TYPE_CHECKING

from specjax.data.settings import PromptSource
from specjax.io.documents import Format
from specjax.io.errors import require
from specjax.io.options import at_least, option
from specjax.settings import Decoding

from .. import console
from . import served
from .common import Common

if TYPE_CHECKING:
    from specjax.perf.evaluation import Row

FORMAT = Format("specjax-eval", 1)


@dataclasses.dataclass(frozen=True)
class Options:
    common: Common
    source: PromptSource
    decoding: Decoding
    served: served.ServedFlags
    drafters: tuple[str, ...] = option(
        (),
        "Each is none, ngram, bundled, a folder or a hub id; NAME+ngram adds prompt lookup. "
        "Default: none, ngram and, for the target that it was trained for, bundled.",
    )
    budgets: tuple[str, ...] = option(
        (),
        "Tokens verified in a round; or adaptive, which follows confidence and load. Default: each "
        "drafter's own.",
    )
    concurrency: tuple[int, ...] = option((1,), "How many requests are decoded at a time.")
    output: str | None = option(None, "Also write the result to this JSON file.")

    def __post_init__(self) -> None:
        at_least(1, self, "concurrency")
        for budget in self.budgets:
            require(
                budget == "adaptive" or (budget.isdecimal() and int(budget) > 0),
                f"--budgets has {budget}, but takes numbers of at least 1, or adaptive.",
            )
        require(bool(self.concurrency), "--concurrency needs at least one number.")


def _cells(row: "Row") -> list[str]:
    interval = row.speedup_interval if row.budget != 1 else None
    margin = "" if row.largest_margin is None else f" (logits within {row.largest_margin:.2g})"
    return [
        row.prompt_set,
        row.drafter,
        str(row.budget),
        str(row.concurrency),
        f"{row.acceptance_length:.2f}",
        f"{row.tokens_per_second:.1f} ({row.predicted_tokens_per_second:.0f})",
        f"{row.speedup:.2f}×" + (f" ({interval[0]:.2f}–{interval[1]:.2f})" if interval else ""),
        "" if row.same_as_plain is None else f"{row.same_as_plain}/{row.prompts}{margin}",
    ]


def _times(row: "Row") -> list[str]:
    waits = (row.first_token_seconds, row.seconds_per_token or 0)
    times = (*(1e3 * wait for wait in waits), row.draft_ms, row.verify_ms, row.other_ms)
    return [*_cells(row)[1:4], *(f"{ms:.1f}" for ms in times)]


def run(options: Options) -> None:
    if options.served.server.endpoint:
        return served.run(options)
    prompts = options.source.read()
    from specjax.decode.generation import to_tokens
    from specjax.formats.drafter import default_drafter, load_drafter
    from specjax.perf.evaluation import evaluate

    target, decoding = options.common.load(), options.decoding
    names = options.drafters or ("none", "ngram", default_drafter(target))
    drafters = {name: load_drafter(name, target) for name in names}
    sets: dict[str, list[list[int]]] = {}
    for messages, task, where in prompts:
        sets.setdefault(task, []).append(to_tokens(messages, target, decoding.thinking, where))
    with console.progress() as progress:
        rows, pooled, timings = evaluate(
            target,
            drafters,
            sets,
            decoding,
            budgets=[int(b) if b.isdecimal() else b for b in options.budgets],
            concurrencies=options.concurrency,
            progress=progress,
        )
    result = {
        "results": [dataclasses.asdict(row) for row in rows],
        "pooled": [dataclasses.asdict(row) for row in pooled],
        "timings": timings.to_json(),
        "settings": dataclasses.asdict(decoding),
        **target.provenance(),
    }
    if options.common.json:
        console.print_json(FORMAT.stamp(result))
    else:
        rows.sort(key=lambda row: (row.concurrency, list(sets).index(row.prompt_set)))
        shape, speed = ("Drafter", "Budget", "At once"), ("Tokens/s (predicted)", "Speed-up (95%)")
        console.print_table(
            ("Prompts", *shape, "Tokens a round", *speed, "Same text"),
            map(_cells, rows + pooled if len(sets) > 1 else rows),
            title=f"{target.identity.name}, {target.dtype}, prefill included",
            labels=2,
        )
        console.print_table(
            (*shape, "First token", "Each later", "Draft", "Verify", "Other"),
            map(_times, pooled),
            title="Milliseconds that a request waits, and that a round takes",
        )
    if options.output:
        FORMAT.write(options.output, result)
