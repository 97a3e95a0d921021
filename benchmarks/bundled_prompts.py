"""Mixes the prompts that the bundled drafter and the study of recipes are trained on.

    python benchmarks/bundled_prompts.py FOLDER COUNT [WRITTEN.jsonl] > prompts.jsonl

FOLDER holds math.jsonl, code.jsonl and chat.jsonl, with one {"prompt", "source"} a line. With
WRITTEN.jsonl the target writes some prompts itself, and that file keeps them. Writing one costs as
much as answering it, so the rest are composed from the model-written phrases in
bundled_phrases*.json. A larger COUNT only adds prompts. Any that overlaps a benchmark's is left
out.
"""

import itertools
import json
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import specjax
from specjax.data.benchmarks import BENCHMARKS
from specjax.data.inventing import built_in_openings, write_prompts
from specjax.data.prompts import read_prompts
from specjax.settings import DEFAULT_TARGET
from specjax.study.protocol import Overlap

SHARES = {"math": 2, "code": 4, "chat": 2, "written": 4, "composed": 10}  # While each lasts.
MOST_WRITTEN = 1656
# Each file replaces the lists that it names, for so many prompts: by then its subjects repeat.
PHRASES = {"bundled_phrases.json": 4600, "bundled_phrases_wider.json": None}
MAX_CHARACTERS = 400  # A prompt's tokens cost as much as an answer's.


def public(path: Path) -> Iterator[str]:
    rows = map(json.loads, path.read_bytes().splitlines())
    prompts = [row["prompt"] for row in rows if len(row["prompt"]) <= MAX_CHARACTERS]
    return iter(random.Random(0).sample(prompts, len(prompts)))


def written(count: int, kept: Path) -> Iterator[str]:
    rows = write_prompts(specjax.load_target(DEFAULT_TARGET), built_in_openings(), count, kept)
    return (row["messages"][-1]["content"] for row in rows)


def composed() -> Iterator[str]:
    """Each {name} is replaced by a random phrase of that name."""
    phrases: dict[str, list[str]] = {}
    rng, seen = random.Random(0), set()

    def filled(text: str) -> str:
        return re.sub(r"\{(\w+)\}", lambda slot: filled(rng.choice(phrases[slot[1]])), text)

    def distinct() -> Iterator[str]:
        while True:
            if (prompt := filled("{prompt}")) not in seen:
                seen.add(prompt)
                yield prompt

    for name, count in PHRASES.items():
        phrases |= json.loads(Path(__file__).with_name(name).read_bytes())
        yield from itertools.islice(distinct(), count)


def main(folder: Path, count: int, kept: Path | None = None) -> None:
    pools = {task: public(folder / f"{task}.jsonl") for task in ("math", "code", "chat")}
    pools["written"] = written(min(MOST_WRITTEN, count // 4), kept) if kept else iter(())
    pools["composed"] = composed()
    overlaps = Overlap([prompt for name in BENCHMARKS for prompt in read_prompts(name)])
    rows = (
        {"prompt": prompt, "task": task}
        for task, share in itertools.cycle(SHARES.items())
        for prompt in itertools.islice(pools[task], share)
        if not overlaps(prompt)
    )
    for row in itertools.islice(rows, count):
        print(json.dumps(row))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), *map(Path, sys.argv[3:]))
