"""Traffic so narrow that a drafter for SmolLM2-135M learns it in a minute, for real engines."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

from specjax.data.corpus import load_corpus

NEW_TOKENS = 64
_COUNTS = {"train": 96, "test": 32}
# A small drafter of any recipe, and its training.
_QUICK = (
    *("--layers=1", "--vocabulary=512", "--mlp_width=576", "--anchors=48", "--held_out=4"),
    *("--optimizer=muon", "--learning_rate=0.005", "--steps=60", "--evaluate_every=60"),
)
_FORMS = (
    "{who} has {a} {things} and buys {b} more. How many {things} does {who} have now?",
    "A box holds {a} {things}. How many {things} are in {b} boxes?",
    "{who} had {a}0 {things} and gave away {b}. How many {things} are left?",
    "{who} buys {a} {things} for ${b} each. How much does {who} pay?",
)


def _problems(count):
    """No question comes twice."""
    rng, problems = random.Random(0), {}
    while len(problems) < count:
        problem = rng.choice(_FORMS).format(
            who=rng.choice(("a farmer", "a teacher", "a baker", "a student")),
            things=rng.choice(("apples", "pens", "books", "eggs", "stamps", "cups")),
            a=rng.randrange(2, 20),
            b=rng.randrange(2, 20),
        )
        problems[f"{problem[0].upper()}{problem[1:]} Explain step by step."] = None
    return iter(problems)


def _specjax(*arguments):
    """In a process of its own, which XLA optimises for as it does a user's."""
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    program = Path(sys.executable).with_name("specjax")
    subprocess.run([program, *arguments], env=environment, check=True)


class WordProblems:
    """The corpora `train` and `test`, and drafters. What is in `home` already is not made again."""

    def __init__(self, home):
        self.home, self.train, self.test = home, home / "train", home / "test"
        home.mkdir(parents=True, exist_ok=True)
        problems = _problems(sum(_COUNTS.values()))
        for name, count in _COUNTS.items():
            rows = (json.dumps({"prompt": next(problems)}) + "\n" for _ in range(count))
            prompts = home / f"{name}.jsonl"
            prompts.write_text("".join(rows))
            flags = (f"--prompts={prompts}", f"--max_new_tokens={NEW_TOKENS}")
            _specjax("data", *flags, f"--output={home / name}")
        self.prompts = [tokens[:start].tolist() for tokens, start in load_corpus(self.test).samples]

    def drafter(self, name, *flags):
        _specjax("train", *_QUICK, *flags, f"--data={self.train}", f"--output={self.home / name}")
        return str(self.home / name)
