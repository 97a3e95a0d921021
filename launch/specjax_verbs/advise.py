"""Says in about two minutes what speculation would gain on your log, and what to do."""

import dataclasses
from typing import TYPE_CHECKING

from specjax.autotune.settings import AdviceOptions
from specjax.io.options import option

from .. import console
from . import views

if TYPE_CHECKING:
    from specjax.autotune.results import Advice


@dataclasses.dataclass(frozen=True)
class Options:
    advice: AdviceOptions
    json: bool = option(False, "Print the result as one JSON document.")


def _options(advice: "Advice") -> console.Table:
    rows = [
        [
            own.drafter,
            f"{own.acceptance_length:.2f}",
            views.speedup(own.predicted_speedup, own.speedup_interval),
        ]
        for own in advice.options
    ]
    if own := advice.training:
        rows.append(
            [
                f"tuned for {own.minutes:.0f} min, on {own.answers:,} answers (a rough forecast)",
                f"{own.acceptance_length:.1f}",
                "{:.1f}× ({:.1f} to {:.1f})".format(own.predicted_speedup, *own.speedup_range),
            ]
        )
    rows.append(["any drafter, at most", "", f"{advice.ceiling:.2f}×"])
    return console.Table(
        f"Predicted from {advice.answered} answers, end to end, {advice.concurrency} at a time",
        ["Drafter", "Acceptance length", "Speed-up"],
        rows,
    )


def show(advice: "Advice") -> None:
    print(
        f"{advice.target.name} on {advice.requests:,} requests, whose prompts average "
        f"{advice.prompt_tokens:,.0f} tokens, and answers {advice.answer_tokens:,.0f}.",
        f"Prefill is {advice.prefill_share:.0%} of the time. A prefix cache would hold "
        f"{advice.shared_prefix_share:.0%} of the prompts' tokens, and make that "
        f"{advice.cached_prefill_share:.0%}.\n",
        sep="\n",
    )
    _options(advice).show()
    print(*advice.notes, advice.recommendation, sep="\n")


def run(options: Options) -> None:
    from specjax.autotune.advice import advise

    with console.progress() as progress:
        advice = advise(options=options.advice, progress=progress)
    if options.json:
        console.print_json(advice.to_json())
    else:
        show(advice)
