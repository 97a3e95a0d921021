"""Mixes the prompts that the bundled drafter is trained on.

    python benchmarks/bundled_prompts.py FOLDER COUNT WRITTEN.jsonl > prompts.jsonl

FOLDER holds math.jsonl, code.jsonl and chat.jsonl, with one {"prompt", "source"} a line. The target
writes the other prompts itself, and WRITTEN.jsonl keeps those. A larger COUNT only adds prompts.
"""

import json
import random
import sys
from pathlib import Path

import specjax
from specjax.data.benchmarks import BENCHMARKS
from specjax.data.inventing import built_in_openings, write_prompts
from specjax.data.prompts import read_prompts
from specjax.settings import DEFAULT_TARGET
from specjax.study.protocol import Overlap

# Of every 20 prompts. Short prompts only: they cost as much as answers do.
SHARES = {"math": 3, "code": 4, "chat": 2, "written": 11}
MAX_CHARACTERS = 400


def public(path: Path) -> list[str]:
    rows = map(json.loads, path.read_bytes().splitlines())
    prompts = [row["prompt"] for row in rows if len(row["prompt"]) <= MAX_CHARACTERS]
    return random.Random(0).sample(prompts, len(prompts))


def main(folder: Path, count: int, kept: Path) -> None:
    turns, target = count // sum(SHARES.values()), specjax.load_target(DEFAULT_TARGET)
    written = write_prompts(target, built_in_openings(), turns * SHARES["written"], kept)
    pools = {task: public(folder / f"{task}.jsonl") for task in SHARES if task != "written"}
    pools["written"] = [row["messages"][-1]["content"] for row in written]
    overlaps = Overlap([prompt for name in BENCHMARKS for prompt in read_prompts(name)])
    for turn in range(turns):
        for task, share in SHARES.items():
            for prompt in pools[task][turn * share : (turn + 1) * share]:
                if not overlaps(prompt):
                    print(json.dumps({"prompt": prompt, "task": task}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
