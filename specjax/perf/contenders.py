"""Engines that are compiled, profiled and, if their budget is adaptive, given their costs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.optimize

from specjax.decode import adaptive
from specjax.decode.adaptive import AdaptiveBudget
from specjax.decode.engine import Engine
from specjax.decode.generation import to_decoding
from specjax.drafters.interface import Drafter
from specjax.io.errors import require
from specjax.io.progress import Progress, silent
from specjax.ops.platform import on_cpu
from specjax.perf.costs import PLAIN, CostModel, Timings
from specjax.perf.profiling import Profiler
from specjax.perf.settings import ADAPTIVE
from specjax.settings import Decoding
from specjax.target.loading import Target


def _table(
    model: CostModel, name: str, budgets: Sequence[int], load: int, context: float
) -> AdaptiveBudget:
    ms = model.verify_ms(load, np.arange(load * max(budgets) + 1), context)
    if not model.timings.padded:  # Tiles leave steps, and prices must not fall: go below them.
        ms[1:] = ms[0] + scipy.optimize.isotonic_regression(np.diff(ms)).x.cumsum()
    overheads = {budget: model.overhead_ms(name, budget, np.arange(load + 1)) for budget in budgets}
    return AdaptiveBudget(ms, overheads, model.timings.padded, corrected=True)


def _as_served(decoding: Decoding, drafter: Drafter) -> Decoding:
    """vLLM and SGLang verify every draft, so a drafter for them is uncut unless the user says."""
    if getattr(drafter, "for_engine", False) and decoding.min_confidence is None:
        return dataclasses.replace(decoding, min_confidence=0.0)
    return decoding


class SideBySide:
    """Engines at one concurrency, and a profile that may be taken while they work."""

    def __init__(
        self,
        target: Target,
        drafters: Mapping[str, Drafter],
        entries: Sequence[tuple[str, int | str]],  # Each drafter's name, with a budget.
        decoding: Decoding,
        prompts: Sequence[int],  # Their lengths.
        concurrency: int,
        timings: Timings | None = None,
        progress: Progress = silent,
    ) -> None:
        def engine(drafter: Drafter, budget: int | AdaptiveBudget) -> Engine:
            sizes = {"longest_prompt": max(prompts), "concurrency": concurrency}
            return Engine(target, drafter, _as_served(decoding, drafter), budget=budget, **sizes)

        def budgets(name: str, budget: int | str) -> list[int]:
            return [budget] if isinstance(budget, int) else adaptive.sizes(drafters[name].budget)

        fixed = [(PLAIN, engine(Drafter(), 1))] + [
            (name, engine(drafters[name], size))
            for name, size in dict.fromkeys((e[0], size) for e in entries for size in budgets(*e))
        ]
        for index, (_, own) in enumerate(fixed):
            progress("Compiling", index, len(fixed))
            own.warm_up()
        sizes, self._timings = [own.budget for _, own in fixed], timings
        self.profile = (
            None if timings else Profiler(fixed[0][1], max(sizes), prompts).profile(fixed, sizes)
        )
        if self.profile and not on_cpu():  # An accelerator hardly drifts, and needs the memory.
            self._timings, self.profile = self.profile.finish(), None
        self.tables = {}
        if adapting := [name for name, budget in entries if budget == ADAPTIVE]:
            model, context = self.model(), float(np.mean(prompts)) + decoding.max_new_tokens / 2
            self.tables = {
                name: _table(model, name, budgets(name, ADAPTIVE), concurrency, context)
                for name in adapting
            }
        self.engines = [fixed[0][1]] + [
            engine(drafters[name], budget if isinstance(budget, int) else self.tables[name])
            for name, budget in entries
        ]
        for own in self.engines:
            own.warm_up()
        progress("Compiling", len(fixed), len(fixed))

    def model(self) -> CostModel:
        timings = self.profile.finish() if self.profile else self._timings
        assert timings
        return CostModel(timings)


def adaptive_budget(
    target: Target,
    drafter: Drafter,
    *,
    concurrency: int = 16,
    prompt_tokens: int = 128,
    **settings: Any,
) -> AdaptiveBudget:
    """Times rounds for a few seconds, and returns a `budget` for `generate` and `generate_many`.

    It then follows confidence and load, from the drafter's own budget down to plain decoding.
    """
    require(concurrency >= 1, f"concurrency is {concurrency}, but must be at least 1.")
    entries, decoding = [("own", ADAPTIVE)], to_decoding(settings)
    lengths = [max(1, min(prompt_tokens, target.config.context - 1))]
    return SideBySide(target, {"own": drafter}, entries, decoding, lengths, concurrency).tables[
        "own"
    ]
