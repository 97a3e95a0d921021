"""Mixes the prompts that the bundled drafter is trained on.

    python benchmarks/bundled_prompts.py FOLDER [COUNT] > prompts.jsonl

FOLDER holds math.jsonl, code.jsonl and chat.jsonl, with one {"prompt", "source"} a line.
"""

import json
import random
import sys
from pathlib import Path

# (file, source): how many prompts to take. Short prompts only: they cost as much as answers do.
SHARES = {
    ("math", "gsm8k_train"): 1000,
    ("math", "svamp"): 150,
    ("code", "mbpp_train"): 446,
    ("code", "gpteacher"): 700,
    ("chat", "oasst"): 330,
    ("chat", "self_instruct"): 130,
    ("chat", "gpteacher"): 700,
}
MAX_CHARACTERS = 360
COUNT = 2400  # How many of the shuffled mixture the shipped drafter saw.
# Mathematics is commonly asked with this instruction, which changes the style of the answer.
STEP_BY_STEP = "\nPlease reason step by step, and put your final answer within \\boxed{}."


def main(folder: Path, first: int = COUNT) -> None:
    rng = random.Random(0)
    mixture = []
    for (task, source), count in SHARES.items():
        with (folder / f"{task}.jsonl").open(encoding="utf-8") as lines:
            rows = [json.loads(line) for line in lines]
        rows = [r for r in rows if r["source"] == source and len(r["prompt"]) <= MAX_CHARACTERS]
        for row in rng.sample(rows, min(count, len(rows))):
            suffix = STEP_BY_STEP if task == "math" and rng.random() < 0.7 else ""
            mixture.append({"prompt": row["prompt"] + suffix, "task": task, "source": source})
    rng.shuffle(mixture)
    for row in mixture[:first]:
        print(json.dumps(row))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
