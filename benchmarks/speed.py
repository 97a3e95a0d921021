"""Our decoding beside the peers', in one interleaved run. headline.py writes the prompts.

    python benchmarks/speed.py --prompts=headline.jsonl --limit=4 --output=speed.json

Exits with an error if any greedy answer of ours differs from that of transformers in float32 or,
without that peer, from plain decoding's.
"""

import contextlib
import dataclasses
import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Literal

import jax
import numpy as np
import peers
from peers import Contender, Reply
from reporting import Reported, report
from specjax_launch import cli, console
from specjax_launch.specjax_verbs.common import Common

import specjax
from specjax.data.settings import PromptSource
from specjax.decode.requests import Request, to_tokens
from specjax.decode.scheduler import Scheduler
from specjax.io.documents import Json, provenance
from specjax.io.options import option
from specjax.perf.timing import Lap, interleave, speedup
from specjax.settings import Decoding
from specjax.target.loading import Target

Laps = dict[int, Lap[Reply]]  # By the prompt's number.
ORACLE = "transformers"
SLOW = ("transformers lookup", "vLLM")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Reported):
    common: Common
    source: PromptSource
    max_new_tokens: int = option(160, "The longest answer.")
    drafters: tuple[str, ...] = option(("ngram", "bundled"), "Timed beside plain decoding.")
    budget: int | None = option(None, "For all drafters, as far as each can fill it.")
    peers: tuple[Literal["transformers"], ...] = option(("transformers",), "If it takes part.")
    llama_server: str | None = option(None, "Its executable, if llama.cpp is to take part.")
    llama_drafters: tuple[str, ...] = option((), "GGUF exports or smaller models, for llama.cpp.")
    assistant: str | None = option(None, "A smaller model for transformers' assisted generation.")
    vllm: str | None = option(None, "The URL of a vLLM that serves the target on this machine.")
    slow_every: int = option(1, f"{' and '.join(SLOW)} answer only one prompt in so many.")


def ours(target: Target, name: str, options: Options, longest: int) -> Contender:
    drafter, decoding = specjax.load_drafter(name, target), Decoding(options.max_new_tokens)
    scheduler = Scheduler(target, drafter, decoding, longest_prompt=longest, budget=options.budget)
    scheduler.warm_up()

    def answer(prompt: list[int], _: int) -> Reply:
        began = time.perf_counter()
        steps = [(u, time.perf_counter() - began) for (u,) in scheduler.steps([Request(0, prompt)])]
        first_token_seconds, result = steps[0][1], steps[-1][0].answer
        assert result
        return Reply(result.token_ids, first_token_seconds, len(result.round_lengths))

    return answer


def read_bandwidth() -> float:
    with tempfile.TemporaryDirectory() as scratch:
        source, program = Path(__file__).with_name("bandwidth.cc"), f"{scratch}/bandwidth"
        build = ["c++", "-std=c++17", "-O2", "-march=native", "-pthread", str(source)]
        subprocess.run([*build, "-o", program], check=True)
        return float(subprocess.check_output([program, str(peers.THREADS)]))


def summary(laps: Laps, bases: dict[str, Laps], prompts: list[list[int]]) -> Json:
    def costs(some: Laps) -> np.ndarray:
        return np.array([(len(some[i].result.tokens), some[i].seconds) for i in laps])

    oracle = bases.get(ORACLE, bases["none"])
    replies = [lap.result for lap in laps.values()]
    (tokens, seconds), prefill = costs(laps).sum(0), sum(r.prefill_seconds for r in replies)
    rounds = sum(reply.rounds or 0 for reply in replies)
    return {
        "prompts": len(laps),
        "acceptance_length": (tokens - len(laps)) / rounds if rounds else None,
        "tokens_per_second": tokens / seconds,
        "prefill_tokens_per_second": sum(len(prompts[i]) for i in laps) / prefill,
        "decoding_tokens_per_second": (tokens - len(laps)) / (seconds - prefill),
        "over": {name: speedup(costs(laps), costs(base)) for name, base in bases.items()},
        "same_text": sum(lap.result.tokens == oracle[i].result.tokens for i, lap in laps.items()),
    }


def gather(
    options: Options, target: Target, longest: int, stack: contextlib.ExitStack
) -> dict[str, Contender]:
    contenders: dict[str, Contender] = {}
    if ORACLE in options.peers:
        contenders |= peers.transformers_modes(target, options.assistant)
    if options.llama_server:
        context = longest + options.max_new_tokens + 64
        contenders |= peers.llama_cpp_modes(
            options.llama_server, target, context, options.llama_drafters, stack
        )
    if options.vllm:
        contenders["vLLM"] = peers.vllm_server(target, options.vllm)
    for contender in contenders.values():
        contender([1, 2, 3], 4)
    names = ("none", *options.drafters)
    return {name: ours(target, name, options, longest) for name in names} | contenders


def main(options: Options, stack: contextlib.ExitStack) -> None:
    prompts, target = options.source.read(), options.common.load()
    tokens = [to_tokens(prompt.messages, target, thinking=False) for prompt in prompts]
    contenders, limit = gather(options, target, max(map(len, tokens)), stack), read_bandwidth()

    def turn(name: str, number: int) -> Reply | None:
        sits_out = name in SLOW and number % options.slow_every
        return None if sits_out else contenders[name](tokens[number], options.max_new_tokens)

    turns = [functools.partial(turn, name) for name in contenders]
    with console.progress() as progress:
        timed = interleave(turns, range(len(tokens)), lambda n: progress("Timing", n, len(tokens)))
    laps = {
        name: {i: Lap(lap.result, lap.seconds) for i, lap in enumerate(own) if lap.result}
        for name, own in zip(contenders, timed, strict=True)
    }
    bases = {name: own for name, own in laps.items() if name not in SLOW}
    rows = [
        {"prompt_set": task, "decoder": name, **summary(some, bases, tokens)}
        for task in [*dict.fromkeys(prompt.task for prompt in prompts), "all"]
        for name, own in laps.items()
        if (some := {i: lap for i, lap in own.items() if task in (prompts[i].task, "all")})
    ]
    for row in rows:
        row["over"] = row["over"] if row["prompt_set"] == "all" else {"none": row["over"]["none"]}
    plain = next(row for row in rows if (row["prompt_set"], row["decoder"]) == ("all", "none"))
    weights = sum(x.nbytes for x in jax.tree.leaves((target.decoder.layers, target.decoder.head)))
    result = {
        "results": rows,
        "weights_gb_per_second": plain["decoding_tokens_per_second"] * weights / 1e9,
        "weights_gb": sum(x.nbytes for x in jax.tree.leaves(target.decoder)) / 1e9,
        "limit_gb_per_second": limit,
        "max_new_tokens": options.max_new_tokens,
        **target.provenance(),
    }
    result["versions"] |= provenance("torch")["versions"]
    report(options, "speed", result)
    own = (row for row in rows if row["decoder"] in ("none", *options.drafters))
    if any(row["same_text"] < row["prompts"] for row in own):
        sys.exit("Some answers differ from the oracle's.")


if __name__ == "__main__":
    with contextlib.ExitStack() as servers:
        cli.script(Options, lambda options: main(options, servers))
