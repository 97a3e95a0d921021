"""Times whole commands on long logs, from JSON Lines to the result, and kvcache-simulator too.

    python benchmarks/retention_scale.py --trace=conversation_trace.jsonl

A log is the conversation trace over and over, each copy with its own ids and starting 14 minutes
after the last. With --millions=200 it fills a week, and 2.7 GB of disk.
"""

import dataclasses
import heapq
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import orjson
from processes import BIN, Cost, measure
from reporting import Reported, report
from specjax_launch import cli

import retention
from specjax.io.documents import Json
from specjax.io.files import replacing
from specjax.io.options import option, required

STAGGER_MS = 835_001
PEER_FLAGS = ["--model=qwen3-32b", "--block-size=512", "--policies=lru", "--format=json"]
PAPERS = ["--grouping=group_depth", "--policy=unrestricted", "--timeouts=grid", "--price=0.001"]
# About four copies run at once, so the pool is four times the conversation trace's middle one.
VERBS = {"optimize": PAPERS, "pool": ["--capacity=45092"]}


@dataclasses.dataclass(frozen=True)
class Options(Reported):
    trace: str = required("The Mooncake conversation trace.")
    millions: tuple[float, ...] = option((2, 20), "The lookups in each log.")
    verbs: tuple[str, ...] = option(tuple(VERBS), "Which of our verbs to time.")
    peer: str | None = option(None, "The command of kvcache-simulator.")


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


def compare_lru(rows: list[dict], peer: str, path: Path) -> list[Json]:
    """The peer ignores time, counts partial blocks and scores the second half of the requests.

    So both get the trace with whole blocks only, and with no ties, and ours starts warm at half.
    """
    whole = [row["hash_ids"][: row["input_length"] // 512] for row in rows]
    lines = (
        orjson.dumps({"timestamp": number, "input_length": 512 * len(ids), "hash_ids": ids}) + b"\n"
        for number, ids in enumerate(whole)
    )
    path.write_bytes(b"".join(lines))
    budgets = "--budgets-gib=16,128,512,2048"
    points = measure(peer, "run", f"--trace={path}", budgets, *PEER_FLAGS).result["points"]
    trace = retention.read_trace(path)
    half = trace.window(int(trace.times[len(whole) // 2]), trace.horizon, warm=True)
    return [
        {
            "capacity": point["cacheBlocks"],
            "ours": retention.replay(half, capacity=point["cacheBlocks"]).hits,
            "peer": point["results"]["lru"]["hitTokens"] // 512,
        }
        for point in points
    ]


def ours(verb: str, log: Path) -> Cost:
    return measure(BIN / "retention", verb, *VERBS[verb], f"--trace={log}", "--json")


def time_all(log: Path, options: Options) -> list[Json]:
    costs = {f"retention {verb}": ours(verb, log) for verb in options.verbs}
    lookups = next(iter(costs.values())).result["trace"]["lookups"]
    if options.peer:
        flags = f"--trace={log}", "--budgets-gib=2048", *PEER_FLAGS
        costs["kvcache-simulator"] = measure(options.peer, "run", *flags)
    return [
        {"program": name, "lookups": lookups, "seconds": cost.seconds, "gigabytes": cost.gigabytes}
        for name, cost in costs.items()
    ]


def main(options: Options) -> None:
    trace = Path(options.trace)
    runs: list[Json] = []
    rows = [orjson.loads(line) for line in trace.read_bytes().splitlines()]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log.jsonl"
        # Every program compiles on its first run, which is not timed.
        for verb in options.verbs:
            ours(verb, trace)
        lru = compare_lru(rows, options.peer, log) if options.peer else []
        for millions in options.millions:
            write_log(rows, millions * 1e6, log)
            runs += time_all(log, options)
    report(options, "retention-scale", {"runs": runs, "lru": lru})


if __name__ == "__main__":
    cli.script(Options, main)
