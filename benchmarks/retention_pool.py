"""How much of the gap from LRU to Belady does `retention pool` close, on later traffic?

    python benchmarks/retention_pool.py TRACES                  # the test windows
    python benchmarks/retention_pool.py TRACES --development    # what the method was chosen on

TRACES is as for retention_transfer.py. Each policy is fitted on the first 60% of time and scored
warm on the rest. With --development, that first 60% stands for the whole log.

Weka's sessions share no clock. Here its blocks are joined into 512 tokens, each session starts at
a random time within three hours, and the log is cut there.
"""

import argparse
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from retention_transfer import LOGS
from tables import print_header, print_row

import retention
from retention.quantities import DAY, HOUR, SECOND
from retention.traces.build import assemble
from retention.traces.trace import Label, Trace

POOLS = {
    "conversation": (5062, 11273, 26932),
    "synthetic": (2184, 6621, 14854),
    "weka": (1157, 2187, 3649),
    "ragpulse": (30,),
}
SEEDS = range(5)
APART = 30 * DAY  # Longer than any session, so a request's time tells its session.
JOINED = 8  # Weka's blocks hold 64 tokens.


def overlapped(weka: Trace, seed: int) -> Trace:
    sessions, times = np.divmod(weka.times, APART)
    times += np.random.default_rng(seed).integers(0, 3 * HOUR, sessions.max() + 1)[sessions]
    kept = np.flatnonzero(times <= 3 * HOUR)
    prompts = [
        weka.blocks[weka.offsets[r] + JOINED - 1 : weka.offsets[r + 1] : JOINED] for r in kept
    ]
    columns = {**weka.labels, **weka.endings}
    trace = assemble(
        times[kept],
        np.cumsum([0, *map(len, prompts)]),
        np.concatenate(prompts).astype(np.uint64),
        salts=np.zeros(len(kept), np.uint64),
        content=False,
        labels={name: Label(codes[kept], values) for name, (codes, values) in columns.items()},
        place=str,
        source=dataclasses.replace(weka.source, block_size=512),
    )
    return dataclasses.replace(
        trace,
        horizon=3 * HOUR,
        labels={name: trace.labels[name] for name in weka.labels},
        endings={name: trace.labels[name] for name in weka.endings},
    )


def cases(folder: Path) -> Iterator[tuple[str, str, Trace]]:
    for name, path in LOGS.items():
        if name == "weka":
            weka = retention.read_trace(folder / path, session_gap=APART / SECOND)
            yield from ((name, f"weka, seed {seed}", overlapped(weka, seed)) for seed in SEEDS)
        else:
            yield name, name, retention.read_trace(folder / path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path)
    parser.add_argument("--development", action="store_true")
    options = parser.parse_args()
    print_header("trace", "blocks", "chosen", "LRU", "policy", "Belady", "gap closed", "on LRU")
    scores: dict[str, list[tuple[float, float]]] = {name: [] for name in POOLS}
    for name, title, whole in cases(options.traces):
        trace = whole.window(0, whole.horizon * 6 // 10) if options.development else whole
        for capacity in POOLS[name]:
            found = retention.optimize_pool(
                trace, capacity=capacity, split="60,0,40", truncate=True
            )
            rates = (found.lru.hit_rate, found.outcome.hit_rate, found.belady.hit_rate)
            shares = (f"{found.gap_closed:.0%}", f"{found.fallen_back:.0%}")
            print_row(title, f"{capacity:,}", found.policy, *(f"{r:.1%}" for r in rates), *shares)
            scores[name].append((found.gap_closed, 100 * found.gain.mean))
    print_header("trace", "mean gap closed", "worst lead over LRU, points")
    for name, own in scores.items():
        closed, leads = np.transpose(own)
        print_row(name, f"{closed.mean():.1%}", f"{leads.min():+.2f}")


if __name__ == "__main__":
    main()
