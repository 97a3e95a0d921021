"""Three unlike logs: short chat, code, and support behind a system prompt of 1,000 tokens.

    python benchmarks/traffic.py FOLDER support 1000 > support.jsonl

FOLDER holds chat.jsonl and code.jsonl, as for bundled_prompts.py. The support conversations are
filled in from model-written patterns, and no question comes twice.
"""

import json
import random
import sys
from pathlib import Path

Messages = list[dict[str, str]]
WORKLOADS = ("chat", "code", "support")
_MAX_CHARACTERS = 200
_GOODS = ("kettle", "lamp", "raincoat", "backpack", "toaster", "tent", "rug", "blender", "helmet")
_TOWNS = ("Leeds", "Porto", "Graz", "Turku", "Ghent", "Cork", "Lyon", "Brno")
_RULE = (
    "Rules for the {good}. It ships from {town} within {days} working days, and delivery costs "
    "{fee} euros unless the order is over {free} euros. It can be returned within {weeks} weeks if "
    "it is unused and in its box. The warranty lasts {years} years, and covers faults but not "
    "wear. For a damaged {good}, ask for a photo and the order number, then offer a new one or a "
    "refund. Refunds reach the original card in {refund} days."
)
_OPENINGS = ("", "Hello. ", "Good morning! ", "Sorry to bother you. ", "I need help. ")
_QUESTIONS = (
    "My {good} from order {order} arrived damaged. What should I do?",
    "How long will a {good} take to reach {town}?",
    "Can I still return the {good} that I bought {n} weeks ago?",
    "Is my {good} still under warranty after {n} years? It stopped working.",
    "What does delivery cost if I order {n} of the {good}?",
    "I sent back order {order} {n} days ago. Where is my refund?",
    "Can I change the address of order {order} to {town}?",
    "You sent a {other} instead of a {good}. How do I swap it?",
    "Which is the better gift, the {good} or the {other}, and why?",
    "I was charged twice for order {order}. Please explain what happens next.",
)


def _support() -> list[Messages]:
    rng = random.Random(0)
    numbers = ("days", "fee", "weeks", "years", "refund")
    rules = (
        _RULE.format(
            good=good,
            town=rng.choice(_TOWNS),
            free=10 * rng.randrange(3, 9),
            **{name: rng.randrange(2, 9) for name in numbers},
        )
        for good in _GOODS
    )
    role = "You answer customers of an online shop. Be polite and brief, and follow these rules."
    system = {"role": "system", "content": "\n\n".join([role, *rules])}
    questions: dict[str, None] = {}
    for _ in range(10_000):
        good, other = rng.sample(_GOODS, 2)
        facts = {
            "town": rng.choice(_TOWNS),
            "order": rng.randrange(10**4),
            "n": rng.randrange(2, 9),
        }
        question = rng.choice(_QUESTIONS).format(good=good, other=other, **facts)
        questions[rng.choice(_OPENINGS) + question] = None
    return [[system, {"role": "user", "content": question}] for question in questions]


def conversations(folder: Path, workload: str, count: int) -> list[Messages]:
    """A longer log begins with a shorter one."""
    if workload == "support":
        return _support()[:count]
    with (folder / f"{workload}.jsonl").open(encoding="utf-8") as lines:
        prompts = dict.fromkeys(json.loads(line)["prompt"] for line in lines)
    short = [prompt for prompt in prompts if len(prompt) <= _MAX_CHARACTERS]
    random.Random(0).shuffle(short)
    return [[{"role": "user", "content": prompt}] for prompt in short[:count]]


if __name__ == "__main__":
    for messages in conversations(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])):
        print(json.dumps({"messages": messages}))
