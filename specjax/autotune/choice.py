"""Which drafter to serve, by paired comparisons on the same held-out prompts."""

import dataclasses

from specjax.autotune.results import Tuned
from specjax.perf.results import EvaluationRow, LocalEvaluation
from specjax.perf.timing import speedup
from specjax.perf.verdict import Verdict, judge, pays, saving_of

NEW, PREVIOUS = "the new drafter", "the previous drafter"


def _duel(challenger: EvaluationRow, holder: EvaluationRow) -> tuple[EvaluationRow, str]:
    """The holder stays unless the challenger is clearly faster."""
    ratio, interval = speedup(challenger.laps, holder.laps)
    wins = bool(interval and interval[0] > 1)
    spread = " (interval {:.2f} to {:.2f})".format(*interval) if interval else ""
    outcome = "" if wins else f", so {holder.drafter} stays"
    sentence = (
        f"Against {holder.drafter}, {challenger.drafter} gives {ratio:.2f}×{spread}{outcome}."
    )
    return (challenger if wins else holder), sentence


def choose(evaluation: LocalEvaluation) -> Verdict:
    """What is in use has precedence over a free option, and that over the new drafter."""
    rows = {row.drafter: row for row in evaluation.pooled}
    free = [row for name, row in rows.items() if name not in (NEW, PREVIOUS)]
    ranked = [rows.get(PREVIOUS), max(free, key=lambda row: row.speedup), rows[NEW]]
    paying = [row for row in ranked if row and pays(row)]
    if not paying:
        return judge(evaluation.pooled)
    chosen, reasons = paying[0], []
    for challenger in paying[1:]:
        chosen, reason = _duel(challenger, chosen)
        reasons.append(reason)
    if not pays(rows[NEW]):
        reasons.append(f"The new drafter has no clear gain: {rows[NEW].speedup:.2f}×.")
    verdict = judge([chosen], evaluation.results)
    headline, *rest = verdict.advice
    return dataclasses.replace(verdict, advice=[headline, *reasons, *rest])


def priced(tuned: Tuned, price_per_hour: float | None) -> Tuned:
    """With the saving. Only a new drafter has the run's time to pay back."""
    rows = [row for row in tuned.evaluation.pooled if row.drafter == tuned.verdict.drafter]
    if not (price_per_hour and rows):
        return tuned
    saving = saving_of(rows[0], price_per_hour, 60 * tuned.minutes * tuned.is_new)
    return dataclasses.replace(tuned, verdict=dataclasses.replace(tuned.verdict, saving=saving))
