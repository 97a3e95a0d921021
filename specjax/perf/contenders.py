"""Schedulers that are compiled, profiled and, if their budget is adaptive, given their costs."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from specjax.decode import adaptive
from specjax.decode.adaptive import AdaptiveBudget
from specjax.decode.controls import floor_at_load
from specjax.decode.pool import Paging
from specjax.decode.scheduler import Scheduler
from specjax.drafters.interface import Drafter
from specjax.formats.drafter import load_drafter
from specjax.io.errors import require
from specjax.io.files import PathLike
from specjax.io.keywords import as_keywords, convert
from specjax.io.progress import Progress, silent
from specjax.perf.costs import PLAIN, CostModel, Timings, convex
from specjax.perf.profiling import Profiler
from specjax.perf.settings import ADAPTIVE
from specjax.settings import Decoding
from specjax.target.loading import Target


def _table(
    model: CostModel, name: str, budgets: Sequence[int], load: int, context: float
) -> AdaptiveBudget:
    ms = model.verify_ms(load, np.arange(load * max(budgets) + 1), context)
    ms = ms if model.timings.padded else convex(ms)
    overheads = {budget: model.overhead_ms(name, budget, np.arange(load + 1)) for budget in budgets}
    return AdaptiveBudget(ms, overheads, model.timings.padded, corrected=True)


def uncut(decoding: Decoding) -> Decoding:
    """As in vLLM and SGLang, which verify every draft, unless the user has set a floor."""
    return dataclasses.replace(decoding, min_confidence=decoding.min_confidence or 0.0)


def as_served(decoding: Decoding, drafter: Drafter) -> Decoding:
    return uncut(decoding) if drafter.for_engine else decoding


def is_crowded(decoding: Decoding, target: Target, drafter: Drafter, concurrency: int) -> bool:
    """Whether, by default, so many requests at a time are decoded plainly."""
    return floor_at_load(as_served(decoding, drafter), target, concurrency) == 1


class SideBySide:
    """Schedulers at one concurrency, and a profile that may be taken while they work."""

    def __init__(
        self,
        target: Target,
        drafters: Mapping[str, Drafter],
        pairs: Sequence[tuple[str, int | str]],  # Each drafter's name, with a budget.
        decoding: Decoding,
        prompts: Sequence[int],  # Their lengths.
        concurrency: int,
        *,
        timings: Timings | None = None,
        progress: Progress = silent,
        paging: Paging | None = None,  # For `schedulers`. The profile is always of whole prompts.
        interactive: bool = False,  # Whether they are as in the server.
        load: int = 0,  # For `schedulers`, too: see `Scheduler`.
    ) -> None:
        def scheduler(
            drafter: Drafter,
            budget: int | AdaptiveBudget,
            paging: Paging | None = None,
            load: int = 0,
        ) -> Scheduler:
            return Scheduler(
                target,
                drafter,
                as_served(decoding, drafter),
                longest_prompt=max(prompts),
                budget=budget,
                concurrency=concurrency,
                paging=paging,
                interactive=interactive,
                load=load,
            )

        def budgets(name: str, budget: int | str) -> list[int]:
            return [budget] if isinstance(budget, int) else adaptive.sizes(drafters[name].budget)

        fixed = [(PLAIN, scheduler(Drafter(), 1))] + [
            (name, scheduler(drafters[name], size))
            for name, size in dict.fromkeys(
                (name, size) for name, budget in pairs for size in budgets(name, budget)
            )
        ]
        for index, (_, own) in enumerate(fixed):
            progress("Compiling", index, len(fixed))
            own.warm_up()
        sizes, self._timings = [own.budget for _, own in fixed], timings
        self.profile = (
            None if timings else Profiler(fixed[0][1], max(sizes), prompts).profile(fixed, sizes)
        )
        if self.profile and not target.backend.tuning.drifts:  # Then its memory is freed at once.
            self._timings, self.profile = self.profile.finish(), None
        self.tables = {}
        if adapting := [name for name, budget in pairs if budget == ADAPTIVE]:
            model, context = self.model(), float(np.mean(prompts)) + decoding.max_new_tokens / 2
            self.tables = {
                name: _table(model, name, budgets(name, ADAPTIVE), concurrency, context)
                for name in adapting
            }
        self.schedulers = [scheduler(Drafter(), 1, paging)] + [
            scheduler(
                drafters[name],
                budget if isinstance(budget, int) else self.tables[name],
                paging,
                load,
            )
            for name, budget in pairs
        ]
        for own in self.schedulers:
            own.warm_up()
        progress("Compiling", len(fixed), len(fixed))

    def model(self) -> CostModel:
        timings = self.profile.finish() if self.profile else self._timings
        assert timings
        return CostModel(timings)


@as_keywords("decoding")
def adaptive_budget(
    target: Target,
    drafter: Drafter | PathLike,
    *,
    concurrency: int = 16,
    prompt_tokens: int = 128,
    decoding: Decoding,
) -> AdaptiveBudget:
    """Times rounds for a few seconds, and returns a `budget` for `generate` and `generate_many`.

    It then follows confidence and load, from the drafter's own budget down to plain decoding.
    """
    concurrency = convert("concurrency", concurrency, int)
    require(concurrency >= 1, f"concurrency is {concurrency}, but must be at least 1.")
    drafter = load_drafter(drafter, target)
    length = max(1, min(convert("prompt_tokens", prompt_tokens, int), target.context - 1))
    timed = SideBySide(
        target, {"own": drafter}, [("own", ADAPTIVE)], decoding, [length], concurrency
    )
    return timed.tables["own"]
