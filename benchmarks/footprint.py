"""What a whole process costs: the wait for its first token, its memory, and a shared core.

python benchmarks/footprint.py --output=footprint.json
"""

import dataclasses
import statistics
import subprocess
import sys
import time

from processes import BIN, finish
from reporting import Reported, report
from specjax_launch import cli

import specjax
from specjax.data.prompts import EXAMPLES, read_prompts
from specjax.io.documents import Json
from specjax.io.options import option
from specjax.settings import DEFAULT_TARGET
from specjax.study.protocol import last_turn
from specjax.target.loading import Target

PROMPTS = list(map(last_turn, read_prompts(EXAMPLES)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Reported):
    long_prompt: int = option(8000, "The fewest tokens of the long prompt.")


def command(prompt: str, tokens: int) -> tuple[float, float]:
    """Seconds until `specjax generate` prints, and GB at its peak."""
    arguments = [f"{BIN}/specjax", "generate", f"--prompt={prompt}", f"--max_new_tokens={tokens}"]
    began = time.perf_counter()
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        assert child.stdout and child.stdout.read(1), "specjax generate failed"
        waited = time.perf_counter() - began
        child.stdout.read()
        return waited, finish(child)[0]


def long_text(tokens: int) -> tuple[str, int]:
    from tokenizers import Tokenizer

    from specjax.target.card import open_card

    tokenizer = Tokenizer.from_file(str(open_card(DEFAULT_TARGET).folder / "tokenizer.json"))
    ids = tokenizer.encode("\n".join(PROMPTS * 20)).ids[:tokens]
    return tokenizer.decode(ids), len(ids)


def slowdown(target: Target, name: str) -> float:
    """With one core kept busy, in turns with an idle machine."""
    drafter = specjax.load_drafter(name, target)

    def seconds(prompt: str) -> float:
        began = time.perf_counter()
        specjax.generate(target, drafter, prompt, max_new_tokens=96)
        return time.perf_counter() - began

    seconds(PROMPTS[0])
    idle = busy = 0.0
    for prompt in PROMPTS[::9]:
        idle += seconds(prompt)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
            busy += seconds(prompt)
            rival.kill()
    return busy / idle


def main(options: Options) -> None:
    # The commands go first, since a child inherits its parent's peak.
    _, *later = (command(PROMPTS[0], 160) for _ in range(4))
    text, tokens = long_text(options.long_prompt)
    waited, memory = command(text, 64)
    target = specjax.load_target(DEFAULT_TARGET)
    result: Json = {
        "first_token_seconds": statistics.median(wait for wait, _ in later),
        "peak_memory_gb": max(peak for _, peak in later),
        "long_prompt": {"tokens": tokens, "first_token_seconds": waited, "peak_memory_gb": memory},
        "slowdown_with_a_busy_core": {name: slowdown(target, name) for name in ("none", "bundled")},
    }
    report(options, "footprint", result | target.provenance())


if __name__ == "__main__":
    cli.script(Options, main)
