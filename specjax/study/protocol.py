"""The study's prompts: its test sets, SpecMix, and training prompts that are clear of both."""

import collections
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from specjax.data.prompts import Prompt
from specjax.plan.settings import ALL

Item = TypeVar("Item")
Words = tuple[str, ...]

GROUPS = {  # The paper's, by Qwen3's entropy.
    "low entropy": ("gsm8k", "math500", "humaneval", "mbpp", "livecodebench"),
    "high entropy": ("aime25", "swe-bench", "mt-bench", "alpaca", "arena-hard-v2"),
}
# The paper takes the first so many rows of the two sets that are longer here.
_FIRST_ROWS = {"livecodebench": 700, "arena-hard-v2": 500}
_SPECMIX_ROWS, _SPECMIX_SEED = 500, 42
_RUN, _HEAD = 13, 5  # Words that make an overlap, and the first of them by which it is looked up.
_MATHEMATICS = "Please reason step by step, and put your final answer within \\boxed{}."


def by_task(prompts: Sequence[Prompt], limit: int | None) -> dict[str, list[Prompt]]:
    tasks = collections.defaultdict(list)
    for prompt in prompts:
        is_taken = prompt.task in (ALL, *GROUPS)
        tasks[f"{prompt.task} (task)" if is_taken else prompt.task].append(prompt)
    return {task: own[: limit or _FIRST_ROWS.get(task)] for task, own in tasks.items()}


def pools(tasks: Sequence[str]) -> dict[str, list[str]]:
    """The tasks that each result is over: all, the paper's two groups, and each alone."""
    groups = {name: [task for task in tasks if task in own] for name, own in GROUPS.items()}
    both = groups if all(groups.values()) else {}
    return {ALL: [*tasks], **both, **{task: [task] for task in tasks}}


def specmix(tasks: Mapping[str, Sequence[Item]]) -> list[Item]:
    mixed = [item for own in tasks.values() for item in own[:_SPECMIX_ROWS]]
    random.Random(_SPECMIX_SEED).shuffle(mixed)
    return mixed


def last_turn(prompt: Prompt) -> str:
    last: Any = prompt.messages[-1]
    return str(last.get("content") or "" if isinstance(last, Mapping) else prompt.messages)


def _words(text: str) -> Words:
    return tuple(re.findall(r"\w+", text.replace(_MATHEMATICS, "").lower()))


class Overlap:
    """Tells whether a text repeats a test prompt, or 13 words in a row of one.

    Words that several test prompts have in common are their template, and do not count.
    """

    def __init__(self, tests: Sequence[Prompt]) -> None:
        self._whole = {_words(last_turn(prompt)) for prompt in tests} - {()}
        owners = collections.Counter(
            run
            for words in self._whole
            for run in {words[i : i + _RUN] for i in range(max(1, len(words) - _RUN + 1))}
        )
        self._runs: dict[Words, list[Words]] = {}
        for run, count in owners.items():
            if count == 1 and len(run) >= _HEAD:
                self._runs.setdefault(run[:_HEAD], []).append(run)

    def __call__(self, text: str) -> bool:
        words = _words(text)
        return words in self._whole or any(
            words[i : i + len(run)] == run
            for i in range(len(words))
            for run in self._runs.get(words[i : i + _HEAD], ())
        )
