"""Suffix lookup beside prompt lookup, on an agent's steps: a few kinds of task, with new details.

    python benchmarks/agent.py --output=agent.json

The patterns are model-written. No request repeats, and one whose answer has come before is left
out, so that the table holds no copy of it. Every drafter starts with no earlier answer.
"""

import dataclasses
import random
from typing import Any

from reporting import Reported, report
from specjax_launch import cli
from specjax_launch.specjax_verbs.common import Common

import specjax
from specjax.data.settings import PromptSource
from specjax.decode.requests import acceptance_length
from specjax.io.options import option

STEPS = (
    "Write a Python function that fetches the {thing}s from a REST API with requests, and returns "
    "the {field} of each.",
    "Write a unit test for the function get_{thing}_{field}(id), which should return {number}.",
    "Write an SQL query for the {thing}s whose {field} is above {number}, and explain it.",
    "Write a Python function that reads {thing}s.csv and logs each row that has no {field}.",
    "Write a short email to the team: the nightly {thing} import failed on {number} rows with a "
    "bad {field}.",
    "Write a Flask route that updates the {field} of a {thing}, and returns JSON.",
)
THINGS = [
    "customer",
    "order",
    "product",
    "ticket",
    "payment",
    "shipment",
    "vendor",
    "device",
    "booking",
    "course",
]
FIELDS = ["price", "rating", "weight", "priority", "balance", "quantity", "score", "discount"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Reported):
    common: Common
    requests: int = option(60, "How many steps.")
    prompts: str | None = option(None, "Other prompts, in place of the agent's.")
    drafters: tuple[str, ...] = option(
        ("ngram", "suffix", "bundled", "bundled+suffix"), "Each at its own budget."
    )
    max_new_tokens: int = option(96, "The longest answer.")
    concurrency: int = option(4, "Requests at a time.")
    seed: int = option(0, "Of the steps' details and order.")


def steps(count: int, seed: int) -> list[str]:
    rng = random.Random(seed)
    every = [(step, thing, field) for step in STEPS for thing in THINGS for field in FIELDS]
    return [
        step.format(thing=thing, field=field, number=rng.randrange(10, 999))
        for step, thing, field in rng.sample(every, count)
    ]


def main(options: Options) -> None:
    target, rows = options.common.load(), []
    prompts: list[Any] = steps(options.requests, options.seed)
    if options.prompts:
        prompts = [own.messages for own in PromptSource(options.prompts, options.requests).read()]
    settings: dict[str, Any] = {
        "max_new_tokens": options.max_new_tokens,
        "concurrency": options.concurrency,
    }
    settings["min_confidence"] = target.min_confidence  # That of one request.
    for name in options.drafters:
        answers = specjax.generate_many(target, name, prompts, **settings)
        texts = [answer.text for answer in answers]
        new = [n for n, text in enumerate(texts) if text not in texts[:n]]
        if len(new) < len(prompts) and specjax.load_drafter(name, target).remembers:
            raise SystemExit("An answer repeats. Put a drafter without suffix first, to find it.")
        prompts, answers = [prompts[n] for n in new], [answers[n] for n in new]
        whole, late = (
            acceptance_length([n for answer in some for n in answer.round_lengths])
            for some in (answers, answers[len(answers) // 2 :])
        )
        rows.append({"drafter": name, "acceptance_length": whole, "second_half": late})
    result = {"results": rows, "requests": len(prompts), **settings}
    report(options, "agent-benchmark", result | target.provenance())


if __name__ == "__main__":
    cli.script(Options, main)
