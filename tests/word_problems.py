"""Traffic so narrow that a drafter for SmolLM2-135M learns it in a minute, for real engines."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import specjax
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


def _make(output, *arguments):
    """In a process of its own, which XLA optimises for as it does a user's."""
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    program = Path(sys.executable).with_name("specjax")
    if not (mark := output.with_suffix(".done")).exists():
        subprocess.run([program, *arguments, f"--output={output}"], env=environment, check=True)
        mark.touch()
    return str(output)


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
            _make(home / name, "data", *flags)
        self.prompts = [tokens[:start].tolist() for tokens, start in load_corpus(self.test).samples]

    def drafter(self, name, *flags):
        return _make(self.home / name, "train", *_QUICK, *flags, f"--data={self.train}")

    def of_recipe(self, recipe):
        """At a budget of 4, from our decoder's hidden states."""
        return self.drafter(recipe, "--flagfile=llama_cpp", f"--recipe={recipe}")

    def replay(self, drafter, **source):
        """Our acceptance length on the test's answers."""
        (row,) = specjax.evaluate(data=self.test, drafters=drafter, **source).pooled
        return row.acceptance_length
