"""llama-server's speed with and without our GGUF exports. The servers take turns on each prompt.

python benchmarks/llama_server.py --models=TARGET.gguf --drafters=DRAFTER.gguf --prompts=test.jsonl
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from peers import drafting_flags
from processes import serving
from specjax_launch import cli
from tables import print_header, print_row

from specjax.data.prompts import Prompt
from specjax.data.settings import PromptSource
from specjax.io.documents import Format, Json, provenance
from specjax.io.http import Server
from specjax.io.options import option, required
from specjax.perf.timing import Lap, interleave, speedup


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    source: PromptSource
    models: tuple[str, ...] = required("GGUF files of the target, each timed with every drafter.")
    drafters: tuple[str, ...] = required("GGUF files that `specjax export` wrote.")
    max_new_tokens: int = option(64, "The longest answer.")
    threads: int = option(len(os.sched_getaffinity(0)), "Of each server.")
    output: str | None = option(None, "Also write the result to this JSON file.")


def command(model: str, drafter: str | None, threads: int) -> list[str]:
    own = f"--offline --parallel 1 -c 1024 --threads {threads}"
    executable = os.environ.get("LLAMA_SERVER", "llama-server")
    return [
        executable,
        "--model",
        model,
        *(drafting_flags(drafter) if drafter else ()),
        *own.split(),
    ]


def answer(server: Server, limit: int, prompt: Prompt) -> Json:
    body = {"messages": prompt.messages, "max_tokens": limit, "temperature": 0}
    return server.document("/v1/chat/completions", body | {"cache_prompt": False})["timings"]


def summary(laps: list[Lap[Json]], plain: list[Lap[Json]]) -> Json:
    ours, base = (
        np.array([(lap.result["predicted_n"], lap.seconds) for lap in own]) for own in (laps, plain)
    )
    tokens, seconds = ours.sum(0)
    decoded = tokens - len(laps)
    accepted = sum(lap.result.get("draft_n_accepted", 0) for lap in laps)
    return {
        "acceptance_length": decoded / (decoded - accepted),
        "tokens_per_second": tokens / seconds,
        "over_plain": speedup(ours, base),
    }


def measure(model: str, prompts: list[Prompt], options: Options) -> Iterator[Json]:
    drafters = [None, *options.drafters]
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(serving(command(model, own, options.threads))) for own in drafters
        ]
        for server in servers:
            answer(server, 4, prompts[0])
        turns = [functools.partial(answer, server, options.max_new_tokens) for server in servers]
        timed: list[list[Lap[Json]]] = interleave(turns, prompts)
    for drafter, laps in zip(drafters, timed, strict=True):
        names = {"model": Path(model).stem, "drafter": Path(drafter or "none").stem}
        yield names | summary(laps, timed[0])


def main(options: Options) -> None:
    prompts, rows = options.source.read(), []
    print_header("Target", "Drafter", "Acceptance length", "Tokens/s", "Over plain")
    for model in options.models:
        for row in measure(model, prompts, options):
            ratio, interval = row["over_plain"]
            gain = f"{ratio:.2f}×" + (" ({:.2f}–{:.2f})".format(*interval) if interval else "")
            figures = (f"{row['acceptance_length']:.2f}", f"{row['tokens_per_second']:.0f}", gain)
            print_row(row["model"], row["drafter"], *figures)
            rows.append(row)
    if options.output:
        sizes = {name: getattr(options, name) for name in ("max_new_tokens", "threads")}
        result = {"results": rows, "prompts": len(prompts), **sizes, **provenance()}
        Format("specjax-llama-server", 1).write(options.output, result)


if __name__ == "__main__":
    cli.script(Options, main)
