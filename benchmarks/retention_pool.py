"""How much more than LRU does `retention pool` hit on later traffic, and how much could it?

    python benchmarks/retention_pool.py --traces=$REFERENCE_DATA/traces

Each policy is fitted on the first 60% of a log's time and scored warm on the rest.

Weka's sessions share no clock. Here its blocks are joined into 512 tokens, each session starts at
a random time within three hours, and the log is cut there.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from reporting import report
from retention_timeouts import LOGS, Options
from specjax_launch import cli

import retention
from retention.quantities import DAY, HOUR, SECOND
from retention.traces.build import assemble
from retention.traces.trace import Label, Trace
from specjax.io.documents import Json

POOLS = {
    "conversation": (1250, 2500, 5062, 11273, 26932, 50000),
    "synthetic": (2184, 6621, 14854),
    "weka": (1157, 2187, 3649),
    "ragpulse": (30,),
}
FLEET = {"replicas": 8, "capacity": 1409}  # On the conversation trace: 11,272 blocks in all.
KEPT = ("capacity", "policy", "hit_rate", "lru_hit_rate", "belady_hit_rate", "gain_over_lru",
        "fallen_back", "routings")  # fmt: skip
SEEDS = range(3)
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


def traces(folder: Path) -> Iterator[tuple[str, Trace]]:
    for name, path in LOGS.items():
        if name == "weka":
            weka = retention.read_trace(folder / path, session_gap=APART / SECOND)
            yield from ((name, overlapped(weka, seed)) for seed in SEEDS)
        else:
            yield name, retention.read_trace(folder / path)


def figures(trace: Trace, **settings: int) -> Json:
    found = retention.optimize_pool(trace, split="60,0,40", truncate=True, **settings).figures()
    return {key: found[key] for key in KEPT}


def main(options: Options) -> None:
    logs = [(name, options.visible(trace)) for name, trace in traces(Path(options.traces))]
    cases = [
        {"trace": name} | figures(trace, capacity=capacity)
        for name, trace in logs
        for capacity in POOLS[name]
    ]
    fleet = FLEET | figures(dict(logs)["conversation"], **FLEET)
    report(options, "retention-pool", {"cases": cases, "fleet": fleet})


if __name__ == "__main__":
    cli.script(Options, main)
