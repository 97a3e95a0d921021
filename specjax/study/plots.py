"""The study's figures. Users' names are drawn as text, never as mathematics."""

import itertools
from collections.abc import Iterable, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from specjax.io.documents import Json
from specjax.io.figures import new_figure
from specjax.plan.planner import Planner
from specjax.plan.study_results import AcceptanceRow, StudyResults

_COLOURS = (
    "#1b6ca8", "#d9782d", "#2f9e6e", "#c23b4b", "#8e5bb5", "#8a6240",
    "#d667b0", "#9a9a1f", "#1fb0c4", "#1f2937",
)  # fmt: skip
_MARKERS, _GREY = "osD^vPX", "#8b93a1"
_LONGEST_NAME = 32
_LEGEND_ROW = 0.22  # Inches.
NAMES = ("cost", "load", "entropy", "survival")


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}"


class Plots:
    def __init__(self, results: StudyResults) -> None:
        assert results.plan
        self._results, self._plan, self._task = results, results.plan, results.plan.task
        self._planner: Planner = results.plan.planner
        self._entries = {name: own.entry for name, own in results.drafters.items()}
        looks = zip(itertools.cycle(_COLOURS), itertools.cycle(_MARKERS), strict=False)
        self._looks: dict[str, Json] = {
            entry: {"color": colour, "marker": marker}
            for entry, (colour, marker) in zip(
                dict.fromkeys(self._entries.values()), looks, strict=False
            )
        }

    def _look(self, drafter: str, **more: object) -> Json:
        return self._looks[self._entries[drafter]] | more

    def _legend(self, figure: Figure, drafters: Iterable[str]) -> Figure:
        entries = dict.fromkeys(self._entries[name] for name in drafters)
        marks = [Line2D([], [], linestyle="", **self._looks[entry]) for entry in entries]
        figure.legend(marks, [*map(_short, entries)], loc="outside right upper", frameon=False)
        figure.set_figheight(max(figure.get_figheight(), _LEGEND_ROW * (len(entries) + 1)))
        return figure

    def _own_rows(self) -> list[AcceptanceRow]:
        return self._results.rows(self._task, self._plan.temperatures)

    def _equal_speed(self, panel: Axes, plain: float) -> None:
        """A speed-up s needs an acceptance length of s × round / plain step."""
        x, (low, high) = np.array([0, panel.get_xlim()[1] * 1.08]), panel.get_ylim()
        needs = 1 + x / plain
        speeds = np.array(MaxNLocator(7).tick_values(low / needs[1], high / needs[0]))
        taken = [(0.0, high)]  # Where a label would crowd the axis or another label.
        for speed in (1, *speeds[abs(speeds - 1) > (speeds[1] - speeds[0]) / 2]):
            start, end = speed * needs
            if speed > 0 and start < high and end > low:
                style = "-" if speed == 1 else ":"
                panel.plot(x, [start, end], color=_GREY, lw=0.8, ls=style, zorder=1)
                top = min(end, high)  # The label stands where the line leaves the panel.
                right = x[1] * (top - start) / (end - start)
                if all(abs(right - at) > x[1] / 7 for at, height in taken if height == top):
                    taken.append((right, top))
                    panel.text(right, top, f" {speed:.3g}×", color=_GREY, va="top", size="small")
        panel.set(xlim=x, ylim=(low, high))

    def acceptance_against_cost(self) -> Figure | None:
        costs = {(r.drafter, r.budget): r for r in self._plan.break_even if r.concurrency == 1}
        rows = [row for row in self._own_rows() if (row.drafter, row.budget) in costs]
        plain = self._planner.round_ms(self._task, 1, 0)
        budgets = sorted({row.budget for row in rows})[-3:]
        if not budgets:
            return None
        figure, panels = new_figure(len(budgets), 4)
        for panel, budget in zip(panels, budgets, strict=True):
            for row in (row for row in rows if row.budget == budget):
                cost, length = costs[row.drafter, budget].round_ms, row.acceptance_length
                spread = np.abs(np.subtract(row.interval or [length] * 2, length))[:, None]
                look = self._look(row.drafter, elinewidth=0.8)
                panel.errorbar(max(cost - plain, 0), length, spread, **look)
            self._equal_speed(panel, plain)
            panel.grid(False)
            panel.set(title=f"Budget {budget}, one request at a time", ylabel="Acceptance length")
            panel.set_xlabel(f"Drafting and verifying drafts, ms (a step is {plain:.3g})")
        return self._legend(figure, (row.drafter for row in rows))

    def throughput_against_load(self) -> Figure:
        planner, task = self._planner, self._task
        figure, (speed, gain) = new_figure(2)
        plain, names = planner.forecasts[task].tokens_per_second[0], list(planner.rank(task))
        at_marks = [load - 1 for load in planner.marks]
        # A recipe trained for each budget has one name in the legend, and so one curve.
        for entry in reversed(dict.fromkeys(self._entries[name] for name in names)):
            own = [self._entries.get(c.drafter) == entry for c in planner.candidates]
            best = planner.forecasts[task].tokens_per_second[own].max(0)
            look: Json = self._looks[entry] | {"markevery": at_marks, "lw": 1.2, "markersize": 4}
            speed.plot(planner.loads, best, **look)
            gain.plot(planner.loads, best / plain, **look)
        dashed: Json = {"color": _GREY, "lw": 2, "ls": "--"}
        if len(plain) > 1:
            speed.plot(planner.loads, plain, label="plain decoding", **dashed)
        else:
            speed.axhline(plain[0], label="plain decoding", **dashed)
        gain.axhline(1, **dashed)
        speed.legend(frameon=False, loc="lower right")
        speed.set(ylabel="Tokens a second", ylim=(0, None))
        gain.set_ylabel("Over plain decoding")
        gain.yaxis.set_major_formatter(StrMethodFormatter("{x:.3g}×"))
        for panel in (speed, gain):
            _logarithmic(panel, planner.marks)
            panel.set_xlabel("Concurrency (requests at a time)")
        return self._legend(figure, names)

    def entropy_against_gain(self) -> Figure | None:
        """From half the largest budget to it: weights trained for that half, or else cut to it."""
        planner, tasks = self._planner, self._results.tasks
        large = max(candidate.budget for candidate in planner.candidates)
        indices: dict[tuple[str | None, int], int] = {}
        for index, candidate in enumerate(planner.candidates):
            indices.setdefault((self._entries.get(candidate.drafter), candidate.budget), index)
        pairs = [(indices.get((e, large // 2)), i) for (e, b), i in indices.items() if b == large]
        entropies = {
            task: own.entropy
            for task, own in tasks.items()
            if task in planner.forecasts and own.entropy is not None
        }
        if not (entropies and any(small for small, _ in pairs)):
            return None
        figure, panels = new_figure(2, 4)
        for (small, big), (task, entropy) in itertools.product(pairs, entropies.items()):
            if small:
                before, after = (planner.candidates[index] for index in (small, big))
                speedups = planner.forecasts[task].speedups
                gains = (
                    after.tasks[task].acceptance_length / before.tasks[task].acceptance_length,
                    speedups[big, 0] / speedups[small, 0],
                )
                for panel, gain in zip(panels, gains, strict=True):
                    panel.plot(entropy, gain - 1, markersize=4, **self._look(after.drafter))
        for panel, name in zip(panels, ("acceptance", "speed, one request"), strict=True):
            panel.axhline(0, color=_GREY, lw=0.8)
            panel.set(xlabel="Task entropy, nats", ylabel=f"Gain in {name}")
            panel.set_title(f"From budget {large // 2} to {large}")
            panel.yaxis.set_major_formatter(PercentFormatter(1))
        return self._legend(figure, (planner.candidates[i].drafter for small, i in pairs if small))

    def survival_and_context(self) -> Figure:
        figure, (survival, context) = new_figure(2)
        rows = {self._entries[row.drafter]: row for row in self._own_rows()}.values()
        for row in rows:  # Each at its largest budget.
            look = self._look(row.drafter, lw=1.2, markersize=4)
            survival.plot(range(1, row.budget), np.array(row.survival, float), **look)
            bins = row.by_context
            context.plot([b.up_to for b in bins], [b.acceptance_length for b in bins], **look)
        survival.set(xlabel="Draft position", ylabel="Rounds that accept it", ylim=(0, None))
        survival.xaxis.set_major_locator(MaxNLocator(integer=True))
        survival.yaxis.set_major_formatter(PercentFormatter(1))
        _logarithmic(context, sorted({b.up_to for row in rows for b in row.by_context}))
        context.set(xlabel="Tokens of context, up to", ylabel="Acceptance length")
        return self._legend(figure, (row.drafter for row in rows))


def draw(results: StudyResults) -> dict[str, Figure]:
    """Those of the figures `NAMES` that a planned study has the data for."""
    plots = Plots(results)
    with matplotlib.rc_context({"text.parse_math": False}):
        figures = (
            plots.acceptance_against_cost(),
            plots.throughput_against_load(),
            plots.entropy_against_gain(),
            plots.survival_and_context(),
        )
    return {name: figure for name, figure in zip(NAMES, figures, strict=True) if figure}


def _logarithmic(panel: Axes, ticks: Sequence[int]) -> None:
    panel.set_xscale("log")
    panel.set_xticks(ticks, map(str, ticks))
    panel.xaxis.set_minor_formatter(NullFormatter())
    panel.tick_params(axis="x", which="minor", bottom=False)
