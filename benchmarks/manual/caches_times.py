"""Retention's blocks that depend on the machine: real servers, the solvers and long logs."""

from collections.abc import Iterator

from manual.blocks import caption, stored, table
from specjax.io.documents import Json

PEER_VERSION = "0.1.3"


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.1f} ms"


def _runs(runs: list[Json]) -> str:
    rows = (
        [
            f"`{run['program']}`",
            f"{run['lookups'] / 1e6:.1f} million",
            f"{run['seconds']:.1f}",
            f"{run['gigabytes']:.2f} GB",
        ]
        for run in runs
    )
    return table(["Command", "Lookups", "Seconds", "Peak memory"], rows)


def retention_in_engines() -> Iterator[str]:
    vllm, ours = stored("retention_vllm"), stored("retention_serve")
    servers = {
        "vLLM, stock": vllm["stock"],
        "vLLM with the plug-in": vllm["evicting"],
        "`specjax serve`, LRU": ours["stock"],
        "`specjax serve --retention_profile`": ours["evicting"],
    }
    rows = (
        [name, f"{own['predicted']:.1%}", f"{own['counted']:.1%}", _milliseconds(own["ttft"])]
        for name, own in servers.items()
    )
    yield table(["Server", "Predicted hits", "Counted hits", "Mean TTFT"], rows)
    yield (
        f"With the profile, {vllm['equal_answers']:,} of vLLM's {vllm['answers']:,} answers are "
        f"unchanged, and {ours['equal_answers']:,} of `specjax serve`'s. The plug-in takes "
        f"{1e6 * vllm['plugin_seconds']:.0f} µs for each request, which is "
        f"{vllm['plugin_seconds'] / vllm['request_seconds']:.1%} of the request's time."
    )
    yield caption("retention_vllm", "retention_serve")


def retention_solvers() -> Iterator[str]:
    paper = stored("retention_paper")
    rows = (
        [
            f"`{own['timeouts']}`",
            f"`{own['policy']}`",
            f"{own['nodes']:,}",
            *(_milliseconds(own[step]) for step in ("preparation", "mincut", "highs")),
        ]
        for own in paper["solvers"]
    )
    header = ["Timeouts", "Policy", "Nodes", f"Preparing {paper['lookups']:,} lookups"]
    yield table([*header, "`--solver=mincut`", "`--solver=highs`"], rows, labels=2)
    yield caption("retention_paper")


def retention_long_logs() -> Iterator[str]:
    yield _runs(sorted(stored("retention_scale")["runs"], key=lambda run: run["program"]))
    yield caption("retention_scale")


def retention_beside_peer() -> Iterator[str]:
    found = stored("retention_peer")
    yield _runs(found["runs"])
    rows = ([f"{own[key]:,}" for key in ("capacity", "ours", "peer")] for own in found["lru"])
    header = ["Blocks in the pool", "Our LRU's hits", f"`kvcache-simulator` {PEER_VERSION}'s"]
    yield table(header, rows, labels=0)
    yield caption("retention_peer")


BLOCKS = (retention_in_engines, retention_solvers, retention_long_logs, retention_beside_peer)
