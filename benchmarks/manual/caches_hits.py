"""The blocks that say what retention's policies hit. Replays give the same on any machine."""

import collections
import statistics
from collections.abc import Iterator

from manual.blocks import caption, stored, table
from specjax.io.documents import Json

TRACES = {
    "conversation": "Mooncake conversation",
    "synthetic": "Mooncake synthetic",
    "weka": "Weka",
    "ragpulse": "RAGPulse",
}
ENGINES = {"tensorrt_llm": "TensorRT-LLM", "mooncake": "Mooncake"}


def lead_over_lru(case: Json) -> float:
    return case["gain_over_lru"]["mean"]


def usual_cases() -> dict[str, Json]:
    """Each trace's timeouts at the default price and split."""
    cases = stored("retention_timeouts")["cases"]
    return {c["trace"]: c for c in cases if (c["price"], c["split"]) == ("0.001", "40,20,40")}


def _grouped(cases: list[Json], *keys: str) -> dict[tuple, list[Json]]:
    groups = collections.defaultdict(list)
    for case in cases:
        groups[tuple(case[key] for key in keys)].append(case)
    return groups


def _shares(case: Json, *keys: str) -> list[str]:
    return [f"{case[key]:.1%}" for key in keys]


def _lead(gain: Json, scale: int, digits: int) -> str:
    mean, low, high = (f"{scale * gain[key]:+.{digits}f}" for key in ("mean", "low", "high"))
    return f"{mean} ({low} to {high})"


def retention_pools() -> Iterator[str]:
    draws = _grouped(stored("retention_pool")["cases"], "trace", "capacity").values()
    rows = (
        [
            TRACES[case["trace"]],
            case["policy"],
            f"{case['capacity']:,}",
            *_shares(case, "lru_hit_rate", "hit_rate", "belady_hit_rate"),
            _lead(case["gain_over_lru"], 100, 1),
            f"{case['fallen_back']:.0%}",
        ]
        for case in (min(own, key=lead_over_lru) for own in draws)
    )
    header = ["Trace", "Chosen", "Blocks", "LRU", "`pool`", "Belady"]
    yield table([*header, "Lead over LRU in points (95%)", "Fell back"], rows, labels=2)
    yield caption("retention_pool")


def retention_routings() -> Iterator[str]:
    fleet = stored("retention_pool")["fleet"]
    rows = (
        [f"`{routing}`", *_shares(own, "lru_hit_rate", "hit_rate"), f"{own['busiest']:.2f}"]
        for routing, own in fleet["routings"].items()
    )
    title = f"Routing over {fleet['replicas']} pools of {fleet['capacity']:,} blocks"
    yield table([title, "LRU", "`pool`", "Busiest replica's load, over the mean"], rows)
    yield f"Under `round_robin`, Belady's ceiling is {fleet['belady_hit_rate']:.1%}."
    yield caption("retention_pool")


def retention_timeouts() -> Iterator[str]:
    rows = (
        [
            TRACES[trace],
            case["chosen"],
            *_shares(case, "hit_rate"),
            *_shares(case["lru"], "equal_mean", "equal_peak"),
        ]
        for trace, case in usual_cases().items()
    )
    header = ["Trace", "Chosen grouping", "Timeouts", "LRU, same mean memory", "LRU, same peak"]
    yield table(header, rows, labels=2)
    yield caption("retention_timeouts")


def retention_groupings() -> Iterator[str]:
    def spread(leads: list[float]) -> str:
        return f"{statistics.mean(leads):+.3f} ({min(leads):+.3f} to {max(leads):+.3f})"

    groups = _grouped(stored("retention_timeouts")["cases"], "trace", "split")
    rows = (
        [
            TRACES[trace],
            split,
            spread([case["over_one_timeout"]["mean"] for case in cases]),
            spread([case["over_group_depth"] for case in cases]),
            f"{sum(case['over_one_timeout']['low'] > 0 for case in cases)} of {len(cases)}",
        ]
        for (trace, split), cases in groups.items()
    )
    header = ["Trace", "Split", "Lead over one timeout", "Lead over `group_depth`"]
    yield table([*header, "Prices with a clear lead over one timeout"], rows, labels=2)
    yield caption("retention_timeouts")


def retention_exports() -> Iterator[str]:
    exports = stored("retention_timeouts")["exports"]
    expiring = {"The optimiser's model": "modelled", "LMCache": "lmcache"}
    rows = [
        [name, f"{exports[key]['peak_blocks']:,}", *_shares(exports[key], "hit_rate"), ""]
        for name, key in expiring.items()
    ]
    rows += [
        [
            f"{ENGINES[own['engine']]}'s hints{', withheld' if own['withheld'] else ''}",
            f"{own['peak_blocks']:,}",
            *_shares(own, "hit_rate", "lru"),
        ]
        for own in exports["hints"]
    ]
    yield table(["Rules", "Peak blocks", "Hit rate", "LRU in the same pool"], rows)
    yield caption("retention_timeouts")


def retention_paper() -> Iterator[str]:
    paper = stored("retention_paper")
    yield (
        f"{paper['cases']} of the paper's {paper['cases_in_paper']} cases ran, and the ordered "
        f"optimum equals the unrestricted one in {paper['ordered_equal_cases']} of them."
    )
    yield caption("retention_paper")


BLOCKS = (
    retention_pools,
    retention_routings,
    retention_timeouts,
    retention_groupings,
    retention_exports,
    retention_paper,
)
