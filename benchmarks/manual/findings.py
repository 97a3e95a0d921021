"""The tables and the picture of docs/study_findings.md."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from manual import studies
from manual.bench import Measurement
from manual.blocks import caption, table, times
from manual.claims import PLAIN_MS, ROUND_MS, claims, extremes, gap, projected
from manual.studies import LARGE, MIDDLE, SIZES, Drafter, run
from specjax.io.figures import new_figure

MEASUREMENTS = {"recipes": Measurement(120, studies.measure)}
_CURVES = {
    "kestrel": "#1b6ca8",
    "eagle3+tree": "#c2571a",
    "eagle3": "#e8a06b",
    "dspark": "#7a4fa3",
    "dcore": "#2e8b57",
    "dflash": "#5c6470",
}
_PAIRS = (("eagle3", "dspark"), ("dspark", "dcore"), ("dcore", "dflash"))


def _recipes(answers: int) -> list[str]:
    """Those that were trained on so many, from the one that accepts most."""
    own = (recipe for recipe, size in run("scaling").drafters if size == answers)
    return sorted(own, key=lambda recipe: run("scaling")(recipe, answers).length(8), reverse=True)


def _at_its_best(drafter: Drafter) -> str:
    """Bold if the whole interval is a gain."""
    value, *interval = drafter.speedup(drafter.best_budget)
    mark = "**" if interval[0] > 1 else ""
    return f"{mark}{times(value, interval)}{mark} at {drafter.best_budget}"


def learning_curves() -> Figure:
    scaling, (figure, panels) = run("scaling"), new_figure(2, height=3.8)
    measures = {
        "Acceptance length at budget 8": lambda own: own.length(8),
        "Speed-up on two cores, at its best budget": lambda own: own.speedup(own.best_budget),
    }
    for panel, (title, measure) in zip(panels, measures.items(), strict=True):
        for recipe, colour in _CURVES.items():
            values, lows, highs = np.transpose([measure(scaling(recipe, n)) for n in SIZES])
            panel.plot(SIZES, values, "o-", color=colour, label=recipe)
            panel.fill_between(SIZES, lows, highs, color=colour, alpha=0.12, lw=0)
        lookup = measure(scaling("ngram", 0)).value
        panel.axhline(lookup, color="#111827", ls=":", lw=1.2, label="ngram, untrained")
        panel.set_xscale("log")
        panel.set_xticks(SIZES, [f"{size:,}" for size in SIZES])
        panel.minorticks_off()
        panel.set_xlabel("Answers trained on")
        panel.set_title(title, loc="left")
    panels[1].axhline(1, color="#111827", lw=0.8)
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=7, frameon=False
    )
    return figure


def acceptance_by_data() -> Iterator[str]:
    scaling = run("scaling")

    def cells(recipe: str) -> Iterator[object]:
        found = (scaling.drafters.get((recipe, size)) for size in SIZES)
        return (own.length(8) if own else "" for own in found)

    def paired(one: str, other: str) -> tuple[str, ...]:
        ratios = (scaling(one, size).over(scaling(other, size), 8) for size in SIZES)
        return f"`{one}` over `{other}`", *(ratio.as_gain for ratio in ratios)

    gaps = ("{} (`{}`, `{}`)".format(gap(size).as_gain, *extremes(size)) for size in SIZES)
    yield table(
        ("Acceptance length at budget 8", *(f"{size:,} answers" for size in SIZES)),
        [
            *((f"`{recipe}`", *cells(recipe)) for recipe in _recipes(MIDDLE)),
            ("The best of the paper's chains over the worst", *gaps),
            *(paired(*pair) for pair in _PAIRS),
        ],
    )
    lookup = scaling("ngram", 0)
    yield (
        f"Prompt lookup, which needs no training, has {lookup.length(8)}. The standard deviation "
        f"between training seeds is {lookup.row(8).seed_noise:.1%}."
    )
    yield caption("recipes")


def speed_by_data() -> Iterator[str]:
    scaling = run("scaling")

    def cells(recipe: str) -> Iterator[str]:
        found = (scaling.drafters.get((recipe, size)) for size in SIZES)
        yield from (_at_its_best(own) if own else "" for own in found)
        most = scaling(recipe, scaling.most(recipe))
        yield from (times(most.speedup(budget).value) for budget in (8, 16))

    sizes = (f"{size:,} answers" for size in SIZES)
    yield table(
        ("Speed-up, and best budget", *sizes, "Most data, budget 8", "Budget 16"),
        ((f"`{recipe}`", *cells(recipe)) for recipe in _recipes(MIDDLE)),
    )
    live = [row for row in scaling.results.live if row.budget != 1]
    errors = [Drafter(scaling, r.drafter).speedup(int(r.budget)).value / r.speedup for r in live]
    yield (
        f"Prompt lookup gives {_at_its_best(scaling('ngram', 0))}. As a check, DCore and `kestrel` "
        f"on {LARGE:,} answers decoded {live[0].prompts} prompts at each of their timed budgets: "
        f"the speed-ups here are {min(errors):.2f} to {max(errors):.2f} of those measured."
    )
    yield (
        f"One timing of a round has a standard deviation of {studies.timing_noise():.1%} on this "
        f"machine. So each drafter is timed {studies.REPEATS} times and plain decoding more often, "
        "and a recipe's timings are averaged over its amounts of data."
    )
    yield caption("recipes")


def verdicts() -> Iterator[str]:
    yield table(
        ("The paper finds", "Here", "Our measure", "Answers", "Our result"),
        (
            (c.finding, f"**{c.verdict}**", c.measure, f"{c.answers:,}", c.ratio.as_gain)
            for c in claims()
        ),
        labels=3,
    )
    yield caption("recipes")


def projection() -> Iterator[str]:
    scaling = run("scaling")

    def cells(recipe: str) -> Iterator[str]:
        yield f"{ROUND_MS[recipe]:.2f}"
        yield f"{ROUND_MS[recipe] / PLAIN_MS:.2f}"
        for size in SIZES:
            own = scaling.drafters.get((recipe, size))
            value, *interval = projected(recipe, own) if own else (0,)
            yield times(value, interval) if own else ""

    sizes = (f"Projected, {size:,} answers" for size in SIZES)
    yield table(
        ("Budget 8", "The paper's round, ms", "Acceptance length that pays", *sizes),
        ((f"`{recipe}`", *cells(recipe)) for recipe in _recipes(MIDDLE) if recipe in ROUND_MS),
    )
    yield f"Plain decoding takes {PLAIN_MS} ms a token in that recording."


BLOCKS = (acceptance_by_data, speed_by_data, verdicts, projection)
PICTURES = (learning_curves,)
