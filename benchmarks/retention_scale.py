"""From JSON Lines to the result of `optimize` or `pool` on long logs, beside kvcache-simulator.

    python -m venv peer && peer/bin/pip install kvcache-simulator
    python benchmarks/retention_scale.py conversation_trace.jsonl --peer peer/bin/kvcache-simulator

A log is the conversation trace over and over, each copy with its own ids and starting 14 minutes
after the last, so that 200 million lookups fill a week. That one takes 2.7 GB of disk.
"""

import argparse
import heapq
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import orjson
from processes import BIN, measure

import retention
from specjax.io.documents import provenance
from specjax.io.files import replacing

STAGGER_MS = 835_001
PEER_FLAGS = ["--model=qwen3-32b", "--block-size=512", "--policies=lru", "--format=json"]
PAPERS = ["--grouping=group_depth", "--policy=unrestricted", "--timeouts=grid", "--price=0.001"]
# About four copies run at once, so the pool is four times the conversation trace's middle one.
VERBS = {"optimize": PAPERS, "pool": ["--capacity=45092"]}


def write_log(rows: list[dict], lookups: float, path: Path) -> None:
    copies = round(lookups / sum(row["input_length"] // 512 for row in rows))
    ids = np.concatenate([row["hash_ids"] for row in rows])
    ends = np.cumsum([len(row["hash_ids"]) for row in rows]).tolist()

    def copy(number: int) -> Iterator[tuple[int, bytes]]:
        yield number * STAGGER_MS, b""  # Waits here, holding nothing, until its time comes.
        own = ids + number * (ids.max() + 1)
        for row, start, end in zip(rows, [0, *ends], ends, strict=False):
            moved = {
                "timestamp": row["timestamp"] + number * STAGGER_MS,
                "hash_ids": own[start:end],
            }
            line = orjson.dumps(row | moved, option=orjson.OPT_SERIALIZE_NUMPY)
            yield moved["timestamp"], line + b"\n"

    with replacing(path) as scratch, scratch.open("wb") as file:
        merged = heapq.merge(*map(copy, range(copies)), key=lambda entry: entry[0])
        file.writelines(line for _, line in merged)


def compare_lru(rows: list[dict], peer: Path, path: Path) -> None:
    """The peer ignores time, counts partial blocks and scores the second half of the requests.

    So both get the trace with whole blocks only, and with no ties, and ours starts warm at half.
    """
    whole = [row["hash_ids"][: row["input_length"] // 512] for row in rows]
    lines = (
        orjson.dumps({"timestamp": number, "input_length": 512 * len(ids), "hash_ids": ids}) + b"\n"
        for number, ids in enumerate(whole)
    )
    path.write_bytes(b"".join(lines))
    found, *_ = measure(
        peer, "run", f"--trace={path}", "--budgets-gib=16,128,512,2048", *PEER_FLAGS
    )
    trace = retention.read_trace(path)
    half = trace.window(int(trace.times[len(whole) // 2]), trace.horizon, warm=True)
    print("\n| LRU capacity, blocks | our hits | the peer's hits |")
    for point in found["points"]:
        ours = retention.replay(half, capacity=point["cacheBlocks"]).hits
        theirs = point["results"]["lru"]["hitTokens"] // 512
        print(f"| {point['cacheBlocks']:,} | {ours:,} | {theirs:,} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--peer", type=Path, help="The peer's command. It runs at 20 million.")
    parser.add_argument("--verb", choices=VERBS, default="optimize")
    parser.add_argument("--millions", type=float, nargs="+", default=[2, 20, 200])
    parser.add_argument("--logs", type=Path, help="A folder that keeps the logs for the next run.")
    options = parser.parse_args()
    rows = [orjson.loads(line) for line in options.trace.read_bytes().splitlines()]
    ours = [str(BIN / "retention"), options.verb, *VERBS[options.verb], "--json"]
    print(provenance("numba", "ortools", "orjson"))
    with tempfile.TemporaryDirectory() as folder:
        logs = options.logs or Path(folder)
        measure(*ours, f"--trace={options.trace}")  # Both compile on their first run.
        if options.peer:
            compare_lru(rows, options.peer, Path(folder) / "whole.jsonl")
        print("\n| program | lookups | seconds | µs a lookup | peak GB |")
        for millions in options.millions:
            path = logs / f"{millions:g}_million.jsonl"
            if not path.exists():
                write_log(rows, millions * 1e6, path)
            result, *spent = measure(*ours, f"--trace={path}")
            runs, lookups = {f"retention {options.verb}": spent}, result["trace"]["lookups"]
            if options.peer and millions == 20:
                flags = [f"--trace={path}", "--budgets-gib=2048", *PEER_FLAGS]
                _, *runs["kvcache-simulator"] = measure(options.peer, "run", *flags)
            for name, (taken, peak, _) in runs.items():
                rate = 1e6 * taken / lookups
                print(
                    f"| {name} | {lookups:,} | {taken:.1f} | {rate:.2f} | {peak:.2f} |", flush=True
                )


if __name__ == "__main__":
    main()
