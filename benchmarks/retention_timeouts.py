"""Does the default policy of `retention optimize` hold up on later traffic, and in an engine?

    python benchmarks/retention_timeouts.py --traces=$REFERENCE_DATA/traces

Its rivals get the same data and grid: the best one timeout, and the paper's `group_depth`.
"""

import dataclasses
from pathlib import Path

from reporting import Reported, report
from specjax_launch import cli

import retention
from retention.settings import EngineName
from retention.simulate.outcome import Outcome
from retention.traces.trace import Trace
from specjax.io.documents import Json
from specjax.io.options import option, required

LOGS = {
    "conversation": "mooncake/conversation_trace.jsonl",
    "synthetic": "mooncake/synthetic_trace.jsonl",
    "weka": "weka",
    "ragpulse": "ragpulse",
}
PRICES = ("0.0001", "0.0003", "0.001", "0.003", "0.01")
HINTED_ENGINES: tuple[EngineName, ...] = ("tensorrt_llm", "mooncake")
SPLIT = "40,20,40"
OTHER_SPLITS = dict.fromkeys(("conversation", "synthetic"), ("30,20,50", "60,20,20"))


@dataclasses.dataclass(frozen=True)
class Options(Reported):
    traces: str = required(f"The folder that holds {', '.join(LOGS.values())}.")
    development: bool = option(
        False, "Reads only the first 60% of each log. Give it whenever you tune the method."
    )

    def visible(self, trace: Trace) -> Trace:
        return trace.window(0, trace.horizon * 6 // 10) if self.development else trace


def case(trace: Trace, price: str, split: str) -> Json:
    ours = retention.optimize(trace, price=price, split=split)
    papers = retention.optimize(trace, price=price, split=split, grouping="group_depth", refit=True)
    test = ours.windows["test"]
    utility = test.utility_per_lookup(ours.price)
    return {
        "price": price,
        "split": split,
        "chosen": ours.recipe.title,
        "hit_rate": test.hit_rate,
        "lru": {name: lru.outcome.hit_rate for name, lru in ours.lru.items()},
        "utility": utility,
        "over_one_timeout": ours.gain._asdict(),
        "over_group_depth": utility - papers.windows["test"].utility_per_lookup(ours.price),
    }


def exports(trace: Trace) -> Json:
    """The default profile under each engine's rules, in a pool of its own peak and a larger one."""
    profile = retention.optimize(trace).profile

    def figures(outcome: Outcome) -> Json:
        return {"hit_rate": outcome.hit_rate, "peak_blocks": int(outcome.peak_blocks)}

    def hints(engine: EngineName, capacity: int) -> Json:
        found = retention.export(profile, engine, trace, capacity=capacity)
        return figures(found.withheld or found.promised) | {
            "engine": engine,
            "lru": found.lru.outcome.hit_rate,
            "withheld": found.withheld is not None,
        }

    expiring = retention.export(profile, "lmcache", trace)
    modelled = figures(expiring.modelled)
    peak = modelled["peak_blocks"]
    return {
        "modelled": modelled,
        "lmcache": figures(expiring.promised),
        "hints": [
            hints(engine, size) | {"capacity": size}
            for size in (peak, 4 * peak)
            for engine in HINTED_ENGINES
        ],
    }


def main(options: Options) -> None:
    traces = {
        name: options.visible(retention.read_trace(Path(options.traces) / path))
        for name, path in LOGS.items()
    }
    cases = [
        {"trace": name} | case(trace, price, split)
        for name, trace in traces.items()
        for split in (SPLIT, *OTHER_SPLITS.get(name, ()))
        for price in PRICES
    ]
    found = {"cases": cases, "exports": exports(traces["conversation"])}
    report(options, "retention-timeouts", found)


if __name__ == "__main__":
    cli.script(Options, main)
