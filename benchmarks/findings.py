"""The figures of docs/study_findings.md, from the results of one scaled study for each target.

python benchmarks/findings.py benchmarks/results/study_{135m,360m}.json.gz
"""

import collections
import itertools
import sys
from collections.abc import Iterator, Sequence

import numpy as np
from tables import print_header, print_row

from specjax.plan.planning import make_plan
from specjax.plan.settings import ALL
from specjax.plan.study_results import AcceptanceRow, open_study
from specjax.study.protocol import GROUPS

BLOCKS = ("dflash", "dflare", "dpace", "domino", "dspark", "dcore")
RECIPES = ("eagle3", "eagle3+tree", *BLOCKS)
BUDGETS, PAIRS, GREEDY = (8, 16), ("0|0", "1|0", "1|1"), "0|0"
CONTRASTS = (
    ("dflare", "dflash"),
    ("dpace", "dflash"),
    ("dcore", "dflash"),
    ("domino", "dcore"),
    ("dspark", "dcore"),
    ("eagle3", "dcore"),
    ("dflash:loss=kl", "dflash"),
    ("dpace:loss=kl", "dpace"),
)


class Findings:
    """One study's results, by contender rather than by the name of its weights."""

    def __init__(self, path: str) -> None:
        self.results = open_study(path)
        self.target = self.results.target.name.split("-")[-2]
        self.rows = {
            (self._entry(row.drafter), row.budget, row.temperatures, row.task): row
            for row in self.results.acceptance
        }
        self._planners = {
            pair: make_plan(study=self.results, temperatures=pair).planner for pair in PAIRS
        }

    def _entry(self, drafter: str) -> str:
        return self.results.drafters[drafter].entry

    def row(self, entry: str, budget: int, pair: str = GREEDY, task: str = ALL) -> AcceptanceRow:
        return self.rows[entry, budget, pair, task]

    def length(self, entry: str, budget: int, pair: str = GREEDY, task: str = ALL) -> float:
        return self.row(entry, budget, pair, task).acceptance_length

    def speedup(
        self, entry: str, budget: int, pair: str = GREEDY, task: str = ALL, load: int = 1
    ) -> float:
        planner, key = self._planners[pair], (self.row(entry, budget).drafter, budget)
        index = [(own.drafter, own.budget) for own in planner.candidates].index(key)
        return planner.choice(task, load, index).speedup

    def draft_ms(self, entry: str, budget: int) -> float:
        assert self.results.timings
        times = {
            (step.drafter, step.budget, step.concurrency): step.draft_ms or 0.0
            for step in self.results.timings.steps
        }
        return times[self.row(entry, budget).drafter, budget, 1]

    def gain(self, entry: str, other: str, budget: int, pair: str = GREEDY, task: str = ALL) -> str:
        """In acceptance, with its interval; bold unless it is a tie."""
        if (entry, budget, pair, task) not in self.rows:
            return ""
        against = self.row(entry, budget, pair, task).against[self.row(other, budget).drafter]
        gain, low, high = 100 * (np.array([against.ratio, *(against.interval or ())]) - 1)
        mark = "" if against.tie else "**"
        return f"{mark}{gain:+.1f}%{mark} ({low:+.1f} to {high:+.1f})"


def overview(studies: Sequence[Findings]) -> None:
    columns = list(itertools.product(studies, BUDGETS))
    print_header("Drafter", *(f"{study.target}, budget {budget}" for study, budget in columns))
    for entry in ("ngram", *RECIPES):
        cells = (f"{s.length(entry, b):.2f}, {s.speedup(entry, b):.2f}×" for s, b in columns)
        print_row(f"`{entry}`", *cells)
    print_header("Gain in acceptance", *(f"{s.target}, budget {b}" for s, b in columns))
    for entry, other in CONTRASTS:
        print_row(f"`{entry}` over `{other}`", *(s.gain(entry, other, b) for s, b in columns))


def larger_budget(studies: Sequence[Findings]) -> None:
    columns = list(itertools.product(studies, GROUPS))
    title = "From budget 8 to 16: acceptance, speed"
    print_header(title, *(f"{study.target}, {group}" for study, group in columns))
    kinds = {"The six blocks": BLOCKS, "`eagle3`": RECIPES[:1], "`eagle3+tree`": RECIPES[1:2]}
    for name, entries in kinds.items():
        gains = (
            [
                np.mean([of(e, 16, task=group) / of(e, 8, task=group) - 1 for e in entries])
                for of in (study.length, study.speedup)
            ]
            for study, group in columns
        )
        print_row(name, *(f"{accepted:+.1%}, {speed:+.0%}" for accepted, speed in gains))


def details(study: Findings) -> Iterator[tuple[str, str]]:
    def lengths(entries: Sequence[str], pair: str, task: str) -> str:
        found = sorted((study.length(e, 16, pair, task), e) for e in entries)
        return ", ".join(f"`{entry}` {length:.2f}" for length, entry in reversed(found))

    noise, tasks = study.row("dcore", 8).seed_noise, study.results.tasks
    yield "Deviation between seeds", f"{noise:.1%}" if noise else "unknown"
    for group, own in GROUPS.items():
        yield (
            f"Entropy of the {group} group",
            f"{np.mean([tasks[t].entropy or 0 for t in own]):.2f}",
        )
    chat = [study.speedup(entry, 16, "1|0", "mt-bench") for entry in RECIPES]
    yield "MT-Bench at 16 and 1/0, speed", f"{min(chat):.2f}× to {max(chat):.2f}×"
    yield (
        "The same, acceptance length",
        lengths(("eagle3+tree", "eagle3", "dflare"), "1|0", "mt-bench"),
    )
    yield "Low entropy at 16, acceptance length", lengths(BLOCKS, GREEDY, "low entropy")
    yield "Draft at 8, ms", ", ".join(f"`{e}` {study.draft_ms(e, 8):.1f}" for e in RECIPES)
    winners = collections.Counter(
        max(RECIPES, key=lambda entry: study.speedup(entry, *setting))
        for setting in itertools.product(BUDGETS, PAIRS, GROUPS)
    )
    yield "Fastest of the recipes", ", ".join(f"`{e}` {n}" for e, n in winners.most_common())
    for load in study.results.settings.concurrency:
        ratios = [study.speedup(e, 16, load=load) / study.speedup(e, 8, load=load) for e in RECIPES]
        yield f"Speed of 16 over 8, {load} at a time", f"{min(ratios):.2f} to {max(ratios):.2f}"
    for entry, pair in itertools.product(("domino", "dspark"), PAIRS[1:]):
        yield f"`{entry}` over `dcore` at 8, {pair}", study.gain(entry, "dcore", 8, pair)
    for pair in PAIRS:
        rows = (study.row(e, b, pair, t) for e in RECIPES for b in BUDGETS for t in tasks)
        accepted, ending = np.transpose(
            [(r.entropy_accepted or 0, r.entropy_ending or 0) for r in rows]
        )
        yield (
            f"Entropy where accepted and where a round ends, {pair}",
            f"{accepted.mean():.2f} and {ending.mean():.2f}; "
            f"lower in {(accepted < ending).sum()} of {len(ending)}",
        )


def main(paths: Sequence[str]) -> None:
    studies = [*map(Findings, paths)]
    overview(studies)
    larger_budget(studies)
    print_header("", *(study.target for study in studies))
    found = [dict(details(study)) for study in studies]
    for name in found[0]:
        print_row(name.replace("|", "/"), *(own.get(name, "") for own in found))


if __name__ == "__main__":
    main(sys.argv[1:])
