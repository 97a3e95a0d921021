"""Time and memory of specjax's commands on a usual log, and on one ten times as long.

    python benchmarks/scale.py --output=scale.json

A row has 30 words for a prompt and 90 for an answer, drawn from the built-in prompts.
"""

import dataclasses
import json
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from processes import BIN, measure
from reporting import Reported, report
from specjax_launch import cli

from specjax.chat.records import Dialogue
from specjax.data.prompts import EXAMPLES, read_prompts
from specjax.io.documents import Json, provenance
from specjax.io.options import option

TINY = Path(__file__).parents[1] / "tests" / "formats" / "version_1" / "target"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Reported):
    rows: tuple[int, ...] = option((2400, 24000), "The sizes of the logs.")


def write_logs(count: int, folder: Path) -> None:
    """As text for the default target, and as token ids for a tiny one."""
    texts = (cast(Dialogue, prompt.messages)[-1]["content"] for prompt in read_prompts(EXAMPLES))
    rng, words = random.Random(0), " ".join(texts).split()
    with (folder / "log.jsonl").open("w") as log, (folder / "ids.jsonl").open("w") as ids:
        for _ in range(count):
            prompt, response = (" ".join(rng.choices(words, k=size)) for size in (30, 90))
            print(json.dumps({"prompt": prompt, "response": response}), file=log)
            print(json.dumps({"input_ids": rng.choices(range(19), k=8)}), file=ids)


def jobs(folder: Path) -> dict[str, list[str]]:
    log, corpus = f"--prompts={folder}/log.jsonl", f"{folder}/corpus"
    tiny = [f"--target={TINY}", f"--prompts={folder}/ids.jsonl", "--max_new_tokens=16"]
    short = ["--flagfile=laptop", "--steps=2", "--held_out=2", "--features=online"]
    return {
        "keep logged answers": ["data", log, "--answers=logged", f"--output={corpus}"],
        "answer with a tiny target": ["data", *tiny, f"--output={folder}/answers"],
        "train two steps": ["train", *short, f"--data={corpus}", f"--output={folder}/run"],
        "find overlap": [
            "study", log, f"--train_prompts={folder}/log.jsonl", "--recipes=dflash", "--dry_run",
            f"--output={folder}/study",
        ],
    }  # fmt: skip


def costs(count: int) -> Iterator[Json]:
    with tempfile.TemporaryDirectory() as folder:
        write_logs(count, Path(folder))
        for job, arguments in jobs(Path(folder)).items():
            _, *spent = measure(BIN / "specjax", *arguments, "--json")
            names = ("seconds", "peak_memory_gb", "cpu_seconds")
            yield {"job": job, "rows": count, **dict(zip(names, spent, strict=True))}


def main(options: Options) -> None:
    result = {"results": [row for count in options.rows for row in costs(count)]}
    report(options, "scale", result | provenance("jax"))


if __name__ == "__main__":
    cli.script(Options, main)
