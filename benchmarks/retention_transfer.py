"""Does the default policy hold up on later traffic? Test utility per lookup, beside the paper's.

    python benchmarks/retention_transfer.py TRACES                  # the test windows
    python benchmarks/retention_transfer.py TRACES --development    # what the rule was chosen on

TRACES holds mooncake/conversation_trace.jsonl, mooncake/synthetic_trace.jsonl, weka/ and ragpulse/.
With --development, only generated traffic and the first 60% of each log are read.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from tables import print_header, print_row

import retention
from retention.traces.trace import Trace

LOGS = {
    "conversation": "mooncake/conversation_trace.jsonl",
    "synthetic": "mooncake/synthetic_trace.jsonl",
    "weka": "weka",
    "ragpulse": "ragpulse",
}
PRICES = ("0.0001", "0.0003", "0.001", "0.003", "0.01")
OTHER_SPLITS = ("30,20,50", "50,20,30", "60,20,20", "50,25,25")

PAPERS = {"policy": "unrestricted", "timeouts": "grid"}
BASELINES: dict[str, dict[str, Any]] = {
    "global": {"grouping": "global", **PAPERS},
    "group_depth": {"grouping": "group_depth", **PAPERS},
    # With the default's data and grid.
    "global, equal data": {"grouping": "global", "refit": True},
    "group_depth, equal data": {"grouping": "group_depth", "refit": True},
}
HISTORY = {"grouping": "history", "refit": True}
VARIANTS: dict[str, dict[str, Any]] = {
    "the default": {},
    "the default, fitted on training time only": {"refit": False},
    "the default, without shrinking": {"shrink": 0},
    "the default, with a margin of 10%": {"margin": 0.1},
    "history": HISTORY,
    "history, unrestricted": HISTORY | {"policy": "unrestricted"},
    "history, shrunk by 0.1": HISTORY | {"shrink": 0.1},
    "history, exact timeouts": HISTORY | {"timeouts": "exact"},
    "history, exact timeouts and a margin of 5%": HISTORY | {"timeouts": "exact", "margin": 0.05},
    "group_depth": BASELINES["group_depth, equal data"],
    "group_depth, shrunk by 0.01": BASELINES["group_depth, equal data"] | {"shrink": 0.01},
}


def held_out_utility(trace: Trace, price: str, split: str, settings: dict[str, Any]) -> float:
    result = retention.optimize(trace, price=price, split=split, **settings)
    return result.windows["test"].utility_per_lookup(result.price)


def case(name: str, trace: Trace, price: str, split: str, show: bool) -> np.ndarray:
    """The default's lead over each baseline."""
    result = retention.optimize(trace, price=price, split=split)
    ours = result.windows["test"].utility_per_lookup(result.price)
    theirs = np.array(
        [held_out_utility(trace, price, split, rival) for rival in BASELINES.values()]
    )
    if show:
        interval = f"{result.gain.low:+.4f} to {result.gain.high:+.4f}"
        figures = (f"{utility:.4f}" for utility in (ours, *theirs))
        print_row(name, price, result.recipe.title, *figures, interval)
    return ours - theirs


def on_test_windows(traces: dict[str, Trace]) -> None:
    print_header("trace", "λ", "chosen", "default", *BASELINES, "lead over one timeout, 95%")
    leads = {
        name: [case(name, trace, price, "40,20,40", show=True) for price in PRICES]
        for name, trace in traces.items()
    }
    pair = ("conversation", "synthetic")
    summary = {"Mooncake, 40,20,40": [lead for name in pair for lead in leads[name]]}
    for split in OTHER_SPLITS:
        summary[f"Mooncake, {split}"] = [
            case(name, traces[name], price, split, show=False) for name in pair for price in PRICES
        ]
    summary |= {f"{name}, 40,20,40": leads[name] for name in traces if name not in pair}
    print_header("the default's lead: mean (worst)", *BASELINES)
    for title, cases in summary.items():
        print_row(title, *(f"{c.mean():+.4f} ({c.min():+.4f})" for c in np.transpose(cases)))


def on_development_windows(traces: dict[str, Trace]) -> None:
    early = {name: trace.window(0, trace.horizon * 6 // 10) for name, trace in traces.items()}
    early["generated"] = retention.synthetic_trace(1, seconds=3600)
    early["generated, sparse"] = retention.synthetic_trace(2, seconds=1200, sessions_per_second=0.2)

    def utilities(settings: dict[str, Any]) -> np.ndarray:
        return np.array(
            [[held_out_utility(t, p, "40,20,40", settings) for p in PRICES] for t in early.values()]
        )

    alone = utilities(BASELINES["global, equal data"])
    print_header("lead over one timeout: mean (worst)", *early)
    for title, settings in VARIANTS.items():
        print_row(
            title, *(f"{c.mean():+.4f} ({c.min():+.4f})" for c in utilities(settings) - alone)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path)
    parser.add_argument("--development", action="store_true")
    options = parser.parse_args()
    names = [name for name in LOGS if not (options.development and name == "weka")]  # It is slow.
    traces = {name: retention.read_trace(options.traces / LOGS[name]) for name in names}
    (on_development_windows if options.development else on_test_windows)(traces)


if __name__ == "__main__":
    main()
