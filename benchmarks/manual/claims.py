"""Each finding of arXiv 2610.24993, as a ratio that our study measures and the side it is on."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from manual.studies import BLOCKS, GREEDY, LARGE, MIDDLE, SMALL, Drafter, Ratio, run
from specjax.study.protocol import GROUPS

# The authors' recording in ernie-research/DCore, demo/spec_race: Qwen3-8B at budget 8 in SGLang.
PLAIN_MS = 6.71
ROUND_MS = {
    "eagle3+tree": 10.90,
    "dflash": 9.22,
    "dflare": 9.26,
    "dpace": 9.24,
    "domino": 9.64,
    "dspark": 9.56,
    "dcore": 9.26,
}
CHAINS = ("dflash", "dcore", "dspark", "eagle3")  # The paper's, that we trained on every amount.
_LOW, _HIGH = GROUPS
_TASKS = [task for own in GROUPS.values() for task in own]
_SMALL_GAIN = 1.028  # The most that budget 16 brings the paper's blocks on high-entropy tasks.


class Claim(NamedTuple):
    finding: str
    measure: str
    answers: int
    ratio: Ratio
    bound: float = 1
    is_above: bool = True  # Whether the finding puts the ratio above the bound.

    @property
    def verdict(self) -> str:
        if self.ratio.low <= self.bound <= self.ratio.high:
            return "Unresolved"
        return "Holds" if (self.ratio.value > self.bound) == self.is_above else "Fails"


def projected(recipe: str, drafter: Drafter) -> Ratio:
    """Its speed-up at budget 8, if its rounds took as long as the authors'."""
    return Ratio(*(own * PLAIN_MS / ROUND_MS[recipe] for own in drafter.length(8)))


def extremes(answers: int) -> tuple[str, str]:
    """The chains that accept most and least at budget 8."""
    ranked = sorted(CHAINS, key=lambda own: run("scaling")(own, answers).length(8))
    return ranked[-1], ranked[0]


def gap(answers: int) -> Ratio:
    best, worst = (run("scaling")(own, answers) for own in extremes(answers))
    return best.over(worst, 8)


def _rankings() -> Iterator[Claim]:
    scaling, sampled = run("scaling"), run("sampled")
    yield Claim(
        "Gaps between recipes shrink under shared conditions",
        f"Only a proxy: the best chain over the worst, against that ratio on {SMALL} answers",
        LARGE,
        gap(LARGE).over(gap(SMALL)),
        is_above=False,
    )
    tree, dflare = (sampled(own).length(16, "1|0", "mt-bench") for own in ("eagle3+tree", "dflare"))
    yield Claim(
        "Retrained alike, EAGLE-3 overtakes DFlare on MT-Bench",
        "Its trees over DFlare there, at budget 16 and temperatures 1/0",
        MIDDLE,
        tree.over(dflare),
    )
    yield Claim(
        "DCore is faster than DFlash, at the same cost of drafting",
        "DCore over DFlash in acceptance length, at budget 16",
        LARGE,
        scaling("dcore", LARGE).over(scaling("dflash", LARGE), 16),
    )
    rivals = {own: scaling(own, LARGE) for own in ("dflash", "dspark", "eagle3+tree")}
    fastest = max(rivals, key=lambda own: projected(own, rivals[own]))
    accepted = scaling("dcore", LARGE).over(rivals[fastest], 8)
    yield Claim(
        "DCore is the fastest in 18 of 24 settings",
        f"One setting, [projected](#on-the-papers-gpu): over its fastest rival, `{fastest}`",
        LARGE,
        Ratio(*(own * ROUND_MS[fastest] / ROUND_MS["dcore"] for own in accepted)),
    )
    order = ("dflash", "dflare", "dpace", "dcore", "dspark", "domino")
    for worse, better in itertools.pairwise(order):
        answers = min(map(scaling.most, (worse, better)))
        yield Claim(
            f"On low-entropy tasks `{better}` accepts more than `{worse}` †",
            "That ratio, at budget 16",
            answers,
            scaling(better, answers).over(scaling(worse, answers), 16, _LOW),
        )


def _with_16(recipe: str, tasks: Sequence[str]) -> Ratio:
    drafter = run("scaling")(recipe, LARGE)
    return Ratio.across(
        drafter.length(16, task=own).value / drafter.length(8, task=own).value for own in tasks
    )


def _budgets() -> Iterator[Claim]:
    measure = "DCore's acceptance at 16 over that at 8, which bounds its gain in speed"
    yield Claim(
        "Budget 16 speeds block drafters up by as much as 20% on low-entropy tasks",
        f"{measure}. We ask for {_SMALL_GAIN - 1:.1%}",
        LARGE,
        _with_16("dcore", GROUPS[_LOW]),
        _SMALL_GAIN,
    )
    yield Claim(
        "It speeds them up by at most 2.8% on high-entropy tasks",
        measure,
        LARGE,
        _with_16("dcore", GROUPS[_HIGH]),
        _SMALL_GAIN,
        is_above=False,
    )
    trees = run("scaling")("eagle3+tree", LARGE)
    yield Claim(
        "It speeds EAGLE-3's trees up, by about 12% on both",
        "Their speed on two cores at 16 over that at 8",
        LARGE,
        trees.speedup(16).over(trees.speedup(8)),
    )
    yield Claim(
        "Those trees accept more at 16, as that gain implies",
        "That ratio",
        LARGE,
        _with_16("eagle3+tree", _TASKS),
    )
    chain, dcore = run("scaling")("eagle3", LARGE), run("loads")("dcore", LARGE)
    yield Claim(
        "It slows EAGLE-3's chain down",
        "Its speed on two cores at 16 over that at 8",
        LARGE,
        chain.speedup(16).over(chain.speedup(8)),
        is_above=False,
    )
    alone, crowded = (dcore.speedup(8, load=n).over(dcore.speedup(16, load=n)) for n in (1, 16))
    yield Claim(
        "Budget 8 gains on 16 as the load rises, and can overtake it",
        "DCore's speed at 8 over that at 16, with 16 requests against one. Each is timed once",
        LARGE,
        crowded.over(alone),
    )


def _sampling() -> Iterator[Claim]:
    sampled = run("sampled")

    def gain(recipe: str, task: str) -> float:
        drafter = sampled(recipe)
        return drafter.length(8, "1|1", task).value / drafter.length(8, "1|0", task).value

    for recipe in ("domino", "dspark"):
        yield Claim(
            f"Sampled drafts improve the standing of `{recipe}`",
            "What it gains from 1/0 to 1/1 at budget 8, over what DCore gains",
            MIDDLE,
            Ratio.across(gain(recipe, task) / gain("dcore", task) for task in _TASKS),
        )
    for pair in (GREEDY, "1|1"):
        rows = [[sampled(own).row(8, pair, task) for own in BLOCKS] for task in _TASKS]
        yield Claim(
            "Accepted positions have lower entropy than those that end a round",
            f"Their ratio of entropies, for the six block drafters at {pair.replace('|', '/')}",
            MIDDLE,
            Ratio.across(
                sum(r.entropy_accepted or 0 for r in own) / sum(r.entropy_ending or 0 for r in own)
                for own in rows
            ),
            is_above=False,
        )


def claims() -> list[Claim]:
    return [*_rankings(), *_budgets(), *_sampling()]
