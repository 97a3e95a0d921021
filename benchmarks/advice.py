"""Holds `advise`'s speed-ups for the free options against those that `eval` measures.

    python benchmarks/advice.py FOLDER [TARGET [PROMPTS [NEW_TOKENS [SECONDS]]]]

FOLDER is as for traffic.py. `advise` samples a log of 1,000, and `eval` takes its first PROMPTS.
"""

import sys
from pathlib import Path

from tables import print_header, print_row
from traffic import WORKLOADS, conversations

import specjax
from specjax.perf.results import LocalEvaluation
from specjax.settings import DEFAULT_TARGET


def shown(speedup: float, interval: list[float] | None) -> str:
    return f"{speedup:.2f}×" + (" ({:.2f} to {:.2f})".format(*interval) if interval else "")


def main(
    folder: Path, name: str, prompts: int = 48, new_tokens: int = 128, seconds: int = 120
) -> None:
    target = specjax.load_target(name)
    print_header("Workload", "Drafter", "Predicted (95%)", "Measured (95%)", "Error")
    for workload in WORKLOADS:
        log, shared = conversations(folder, workload, 1000), {"max_new_tokens": new_tokens}
        advice = specjax.advise(target=target, prompts=log, seconds=seconds, **shared)
        names = [option.drafter for option in advice.options]
        measured = specjax.evaluate(target=target, prompts=log[:prompts], drafters=names, **shared)
        assert isinstance(measured, LocalEvaluation)
        for option, row in zip(advice.options, measured.pooled, strict=True):
            print_row(
                workload,
                option.drafter,
                shown(option.predicted_speedup, option.speedup_interval),
                shown(row.speedup, row.speedup_interval),
                f"{option.predicted_speedup / row.speedup - 1:+.0%}",
            )
        print(advice, file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]), (sys.argv[2:] or [DEFAULT_TARGET])[0], *map(int, sys.argv[3:]))
