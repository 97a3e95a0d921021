"""Start-up, memory, long logs, what two kinds of drafting add, and the programs for an H100."""

from collections.abc import Iterator

from hlo import COLLECTIVES

from manual.bench import ROOT, Bench, Measurement
from manual.blocks import caption, stored, table, times
from manual.inputs import prompts
from specjax.io.documents import Json, read_json

_JOBS = {
    "keep logged answers": "`data`, keeping logged answers",
    "answer with a tiny target": "`data`, answering with a tiny target",
    "train two steps": "`train`, two steps on that log",
    "find overlap": "`study --dry_run`, finding the overlap of as many test and training prompts",
}
_PROGRAMS = {
    "decode": "A round of 16 requests, with 4,096 positions each",
    "decode_paged": "The same with up to 32,768 each, in a pool of 131,072",
    "decode_32768": "The same with no pool. It does not fit the card",
    "decode_tree": "As `decode`, with EAGLE-3's trees, whose growth is a loop",
    "decode_experts": "Qwen3-30B-A3B, with 2,560 positions each",
    "decode_8": "64 requests on `--mesh=2,4`",
    "prefill": "256 tokens of each of four prompts, into the pool",
    "train": "An update of eight rows of 4,096 tokens, with 2,048 anchors in each",
    "train_8": "The same on eight cards, fully sharded",
    "train_8_32768": "There, 32 rows of 32,768 tokens and 512 anchors, with a window of 2,048",
}


def _h100(bench: Bench) -> Json:
    output = bench.work / "h100.json"
    bench.run("make", f"--directory={ROOT}", "h100", f"FLAGS=--output={output}")
    return read_json(output)


MEASUREMENTS = {
    "footprint": Measurement(2, lambda bench: bench.result("footprint")),
    "scale": Measurement(6, lambda bench: bench.result("scale")),
    "agent": Measurement(3, lambda bench: bench.result("agent")),
    "block_verification": Measurement(
        2, lambda bench: bench.result("block_verification", prompts(bench), "--limit=3")
    ),
    "h100": Measurement(6, _h100),
}


def footprint() -> Iterator[str]:
    result = stored("footprint")
    long, busy = result["long_prompt"], result["slowdown_with_a_busy_core"]
    yield table(
        (
            "`specjax generate`, with its compilations cached",
            "Until the first token",
            "Peak memory",
        ),
        (
            (name, f"{own['first_token_seconds']:.1f} s", f"{own['peak_memory_gb']:.2f} GB")
            for name, own in (("A short prompt", result), (f"{long['tokens']:,} tokens", long))
        ),
    )
    yield (
        f"While another process keeps one core busy, plain decoding takes {busy['none']:.1f} times "
        f"as long, and `bundled` {busy['bundled']:.1f} times."
    )
    yield caption("footprint")


def long_logs() -> Iterator[str]:
    rows = stored("scale")["results"]
    sizes = dict.fromkeys(row["rows"] for row in rows)

    def costs(job: str) -> Iterator[str]:
        own = (row for row in rows if row["job"] == job)
        return (f"{row['seconds']:.0f} s, {row['peak_memory_gb']:.2f} GB" for row in own)

    header = ("Job", *(f"{size:,} rows" for size in sizes))
    yield table(header, ((name, *costs(job)) for job, name in _JOBS.items()))
    yield caption("scale")


def suffix_lookup() -> Iterator[str]:
    result = stored("agent")
    rows = {row["drafter"]: row for row in result["results"]}

    def cells(name: str, without: str, suffix: str) -> tuple[str, ...]:
        lengths = (f"{rows[own]['acceptance_length']:.2f}" for own in (without, suffix))
        late = rows[suffix]["second_half"] / rows[without]["second_half"] - 1
        return name, *lengths, f"{late:+.0%}"

    columns = ("With prompt lookup", "With suffix lookup", "Gain in the second half")
    yield table(
        (f"Acceptance length over {result['requests']} steps", *columns),
        [cells("Lookup alone", "ngram", "suffix"), cells("`bundled`", "bundled", "bundled+suffix")],
    )
    yield caption("agent")


def block_verification() -> Iterator[str]:
    result = stored("block_verification")
    lengths = result["acceptance_length"]
    yield table(
        ("A chain at temperature 1", *(name.capitalize() for name in lengths)),
        [("Acceptance length", *(f"{length:.2f}" for length, _ in lengths.values()))],
    )
    gain = times(*result["block_over"]["sampled drafts"])
    yield f"Block verification accepts {gain} as much as judging sampled drafts one by one."
    yield caption("block_verification")


def h100() -> Iterator[str]:
    counts = ("kernels", "inner_loops", "large_copies")
    names = (name.replace("_", " ").capitalize() for name in counts)
    rows = {row["case"]: row for row in stored("h100")["results"]}
    yield table(
        ("Case", "Program", "Weights and state", "Temporaries", *names, "Collectives"),
        (
            (
                f"`{case}`",
                program,
                f"{rows[case]['arguments_gb']:.1f}",
                f"{rows[case]['temporaries_gb']:.2f}",
                *(f"{rows[case][name]:,}" for name in counts),
                f"{sum(rows[case].get(name.replace('-', '_'), 0) for name in COLLECTIVES):,}",
            )
            for case, program in _PROGRAMS.items()
        ),
        labels=2,
    )
    largest = rows["decode_32768"]["largest_over_capacity"] / 1e6
    yield (
        "No round has an array of attention scores over the cache's capacity. At 32,768 positions, "
        f"the largest array with such an axis, the cache aside, has {largest:.0f} million values. "
        "One layer's scores would have 268 million."
    )
    yield caption("h100")


BLOCKS = (footprint, long_logs, suffix_lookup, block_verification, h100)
PICTURES = ()
