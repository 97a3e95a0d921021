"""The prompts of the headline figures, and the kinds that are reported beside them.

    python benchmarks/headline.py [headline|short|long] > prompts.jsonl

GSM8K and MBPP lose their instruction wording, which a drafter could learn. No drafter of ours is
trained on any of these. The translations and short questions are model-written.
"""

import json
import random
import re
import sys

from specjax.data.prompts import read_prompts
from specjax.settings import DEFAULT_TARGET
from specjax.study.protocol import last_turn
from specjax.target.card import open_card

EACH, LONGEST = 80, 200
_MBPP = re.compile(r"^Write an? (python )?function (to|that|which) ", re.I)
_SENTENCES = (
    "The museum is closed on Mondays, but the garden stays open until sunset.",
    "My brother missed the last train and had to walk home in the rain.",
    "Please send me the signed contract before the end of next week.",
    "We grow tomatoes and beans behind the house, and sell them at the market.",
    "The doctor said that I should rest for three days and drink more water.",
    "Nobody knew who had left the window open during the night.",
)
_QUESTIONS = (
    "What is the capital of Portugal?",
    "How many legs does a spider have?",
    "Who painted the Mona Lisa?",
    "Is a tomato a fruit?",
    "Which planet is closest to the sun?",
    "At what temperature does water freeze?",
)


def texts(name: str) -> list[str]:
    found = [last_turn(prompt) for prompt in read_prompts(name)]
    return random.Random(0).sample(found, len(found))


def headline() -> dict[str, list[str]]:
    chat = open_card(DEFAULT_TARGET).chat
    return {
        "gsm8k": [text.rpartition("\n")[0] for text in texts("gsm8k")],
        "mbpp": [
            _MBPP.sub("I need Python code to ", own) for own in texts("mbpp") if _MBPP.match(own)
        ],
        **{name: texts(name) for name in ("humaneval", "mt-bench", "alpaca")},
        "arena-hard": [own for own in texts("arena-hard-v2") if len(chat.tokenize(own)) < LONGEST],
    }


def short() -> dict[str, list[str]]:
    pairs = zip(("French", "German", "Spanish") * 2, _SENTENCES, strict=True)
    return {
        "translation": [f"Put this into {language}: {sentence}" for language, sentence in pairs],
        "short questions": list(_QUESTIONS),
    }


def long() -> dict[str, list[str]]:
    chat, found = open_card(DEFAULT_TARGET).chat, {}
    reports = chat.tokenize("\n\n".join(texts("swe-bench")[:120]))
    for size in (4000, 7000):
        parts = (chat.decode(reports[n * size : (n + 1) * size]) for n in range(3))
        found[f"{size} tokens"] = [f"{part}\n\nSummarise these reports." for part in parts]
    return found


if __name__ == "__main__":
    (kind,) = sys.argv[1:] or ["headline"]
    for task, prompts in {"headline": headline, "short": short, "long": long}[kind]().items():
        for prompt in prompts[:EACH]:
            print(json.dumps({"task": task, "prompt": prompt}))
