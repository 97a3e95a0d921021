"""Our decoding beside transformers' `generate`, in one interleaved run. Needs `make oracle`.

    python benchmarks/speed.py --flagfile=benchmarks/protocol.flags --output=speed.json

Exits with an error if any greedy answer differs from that of transformers in float32.
"""

import dataclasses
import json
import resource
import subprocess
import sys
from collections.abc import Callable

import numpy as np
from specjax_launch import console, flags
from specjax_launch.specjax_verbs.common import Common, PromptFlags

import specjax
from specjax.decode.engine import Engine, Request
from specjax.decode.generation import acceptance_length, to_tokens
from specjax.io.documents import Format, provenance
from specjax.io.options import option
from specjax.settings import Decoding
from specjax.study.timing import Lap, interleave, speedup
from specjax.target.loading import Target

Answer = tuple[list[int], list[int]]  # The new tokens, and the length of each round.
Contender = Callable[[list[int]], Answer]


@dataclasses.dataclass(frozen=True)
class Options:
    common: Common
    source: PromptFlags
    max_new_tokens: int = option(160, "The longest answer.")
    drafters: tuple[str, ...] = option(("ngram", "bundled"), "Timed beside plain decoding.")
    output: str | None = option(None, "Also write the result to this JSON file.")


def transformers_generate(target: Target, max_new_tokens: int) -> Contender:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(target.folder, dtype=torch.float32)

    def answer(prompt: list[int], limit: int = max_new_tokens) -> Answer:
        ids = torch.tensor([prompt])
        with torch.inference_mode():
            text = model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit, do_sample=False
            )
        return text[0, len(prompt) :].tolist(), []

    answer([1, 2, 3], limit=4)
    return answer


def ours(target: Target, name: str, max_new_tokens: int, longest: int) -> Contender:
    drafter = specjax.load_drafter(name, target)
    engine = Engine(target, drafter, Decoding(max_new_tokens), longest_prompt=longest)
    engine.warm_up()

    def answer(prompt: list[int]) -> Answer:
        (result,) = engine.answer([Request(0, prompt)])
        return result.token_ids, result.round_lengths

    return answer


def peak_memory(options: Options, prompt: str) -> float:
    """GB at the peak of a whole `specjax generate`. Call it first: a child inherits our peak."""
    arguments = [
        "generate",
        f"--target={options.common.target}",
        f"--drafter={options.drafters[-1]}",
        f"--max_new_tokens={options.max_new_tokens}",
        f"--prompt={prompt}",
    ]
    script = "import sys, specjax_launch.specjax_verbs as s; sys.exit(s.main())"
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, capture_output=True)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit / 1e9


def summary(laps: list[Lap[Answer]], plain: list[Lap[Answer]], peer: list[Lap[Answer]]) -> dict:
    def costs(some: list[Lap[Answer]]) -> np.ndarray:
        return np.array([(len(lap.result[0]), lap.seconds) for lap in some])

    tokens, seconds = costs(laps).sum(0)
    return {
        "acceptance_length": acceptance_length([n for lap in laps for n in lap.result[1]]),
        "tokens_per_second": tokens / seconds,
        "over_plain": speedup(costs(laps), costs(plain)),
        "over_transformers": speedup(costs(laps), costs(peer)),
        "prompts": len(laps),
        "same_as_transformers": sum(
            a.result[0] == b.result[0] for a, b in zip(laps, peer, strict=True)
        ),
    }


def main(options: Options) -> None:
    prompts = options.source.read()
    memory = peak_memory(options, max((p.messages[-1]["content"] for p in prompts), key=len))
    target = options.common.load_target()
    tokens = [to_tokens(prompt.messages, target, thinking=False) for prompt in prompts]
    contenders = {"transformers": transformers_generate(target, options.max_new_tokens)}
    for name in ("none", *options.drafters):
        contenders[name] = ours(target, name, options.max_new_tokens, max(map(len, tokens)))
    timed = interleave(list(contenders.values()), tokens, lambda _: console.note("Timed a prompt."))

    rows = []
    for task in [*dict.fromkeys(prompt.task for prompt in prompts), "all"]:
        chosen = [i for i, prompt in enumerate(prompts) if task in (prompt.task, "all")]
        laps = [[own[i] for i in chosen] for own in timed]
        for name, own in zip(contenders, laps, strict=True):
            rows.append({"prompt_set": task, "decoder": name, **summary(own, laps[1], laps[0])})
    result = {"results": rows, "peak_memory_gb": memory, "max_new_tokens": options.max_new_tokens}
    result |= target.provenance()
    result["versions"] |= provenance("torch")["versions"]
    print(json.dumps(result, indent=1))
    if options.output:
        Format("specjax-speed", 1).write(options.output, result)
    if any(row["same_as_transformers"] < row["prompts"] for row in rows):
        sys.exit("Some answers differ from those of transformers.")


if __name__ == "__main__":
    main(flags.parse(Options, sys.argv[1:]))
