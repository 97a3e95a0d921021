"""Retention's figures: what is measured, and the README's share of them."""

import sys
from collections.abc import Iterator

from manual import caches_hits, caches_times
from manual.bench import Bench, Measurement
from manual.blocks import stored
from manual.caches_hits import TRACES, lead_over_lru, usual_cases
from manual.caches_pictures import HEADLINE_POOL, retention_against_lru, retention_curves
from specjax.io.documents import Json

CONVERSATION = "traces/mooncake/conversation_trace.jsonl"


def _on(script: str, flag: str, data: str, minutes: int) -> Measurement:
    return Measurement(minutes, lambda bench: bench.result(script, f"{flag}={bench.data(data)}"))


def _beside_peer(bench: Bench) -> Json:
    trace, peer = bench.data(CONVERSATION), bench.work / "kvcache_simulator"
    bench.run(sys.executable, "-m", "venv", peer)
    bench.run(peer / "bin/pip", "install", f"kvcache-simulator=={caches_times.PEER_VERSION}")
    flags = "--millions=2,20", "--verbs=optimize", f"--peer={peer / 'bin/kvcache-simulator'}"
    return bench.result("retention_scale", f"--trace={trace}", *flags)


def _in_vllm(bench: Bench) -> Json:
    flags = f"--trace={bench.data(CONVERSATION)}", f"--vllm={bench.vllm()}"
    return bench.result("retention_engine", *flags)


def retention_headline() -> Iterator[str]:
    pools, paper = stored("retention_pool")["cases"], stored("retention_paper")
    pool = next(c for c in pools if (c["trace"], c["capacity"]) == ("conversation", HEADLINE_POOL))
    weakest = min(pools, key=lead_over_lru)
    timeouts = usual_cases()
    chat = timeouts["conversation"]
    worst = min(timeouts.values(), key=lambda own: own["hit_rate"] - own["lru"]["equal_peak"])
    runs = sorted(stored("retention_scale")["runs"], key=lambda run: run["lookups"])
    longest = {run["program"].removeprefix("retention "): run for run in runs}
    bullets = [
        f"In a fixed pool of {pool['capacity']:,} blocks, `pool`'s policy hits "
        f"{pool['hit_rate']:.1%} of the Mooncake conversation trace's held-out block lookups, "
        f"and LRU {pool['lru_hit_rate']:.1%}. In its weakest case ({TRACES[weakest['trace']]}, "
        f"{weakest['capacity']:,} blocks) it hits {weakest['hit_rate']:.1%}, and LRU "
        f"{weakest['lru_hit_rate']:.1%}.",
        f"`optimize`'s timeouts hit {chat['hit_rate']:.1%} of the conversation trace, and LRU "
        f"with the same mean memory {chat['lru']['equal_mean']:.1%}. With the same peak memory "
        f"LRU hits {chat['lru']['equal_peak']:.1%}, and in the timeouts' weakest case "
        f"({TRACES[worst['trace']]}) {worst['lru']['equal_peak']:.1%} against their "
        f"{worst['hit_rate']:.1%}.",
        "It reproduces every published row of [arXiv 2610.02766](https://arxiv.org/abs/2610.02766) "
        f"for the traces that it has run: {paper['cases']} of the paper's "
        f"{paper['cases_in_paper']} cases. The tool-agent trace has not been run.",
        f"A log of {longest['optimize']['lookups'] / 1e6:.0f} million lookups goes from JSON Lines "
        f"to the optimal timeouts in {longest['optimize']['seconds']:.0f} s and "
        f"{longest['optimize']['gigabytes']:.1f} GB. `pool` takes "
        f"{longest['pool']['seconds']:.0f} s.",
    ]
    yield "\n".join(f"- {bullet}" for bullet in bullets)


MEASUREMENTS = {
    "retention_pool": _on("retention_pool", "--traces", "traces", minutes=2),
    "retention_timeouts": _on("retention_timeouts", "--traces", "traces", minutes=2),
    "retention_paper": _on("retention_paper", "--traces", "traces/mooncake", minutes=1),
    "retention_scale": _on("retention_scale", "--trace", CONVERSATION, minutes=2),
    "retention_peer": Measurement(4, _beside_peer),
    "retention_vllm": Measurement(8, _in_vllm),
    "retention_serve": _on("retention_engine", "--trace", CONVERSATION, minutes=5),
}
BLOCKS = (retention_headline, *caches_hits.BLOCKS, *caches_times.BLOCKS)
PICTURES = (retention_against_lru, retention_curves)
