"""Users' logs and prompt files, as conversations to train on or as prompts to measure on."""

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import NamedTuple, TypeVar

from specjax.chat.shapes import OPEN, SHAPES, Conversation, Tokens, read_conversation
from specjax.chat.template import Dialogue
from specjax.data import benchmarks
from specjax.data.rows import read_rows
from specjax.data.sources import find_files
from specjax.io.errors import UserError
from specjax.io.ledger import RowLedger, Unusable

EXAMPLES = "examples"  # The name of the model-written prompts that ship with the package.


class Prompt(NamedTuple):
    messages: Dialogue | list[int]  # Up to where the assistant speaks; token ids if logged so.
    task: str  # Its label, or the file's name if it has none.
    where: str  # The file and line, for messages.


Labelled = TypeVar("Labelled", Prompt, Conversation)


def _files(source: str, benchmark_folder: str | None) -> list[str]:
    if not Path(source).is_file():
        if source == EXAMPLES:
            return [str(Path(__file__).with_name("examples.jsonl"))]
        if source in benchmarks.BENCHMARKS:
            return [str(benchmarks.fetch(source, benchmark_folder))]
    return find_files(source)


def read_log(
    source: str, ledger: RowLedger, benchmark_folder: str | None = None
) -> Iterator[Conversation]:
    """Reads a file, a folder, a hub data set, a benchmark by its name, or the embedded examples."""
    task = PurePath(source).name.partition(".")[0].strip("*") or "prompts"
    before = ledger.shapes.total()
    for file in _files(source, benchmark_folder):
        for where, row in read_rows(file, SHAPES, ledger):
            try:
                conversation = read_conversation(row, where, task)
            except Unusable as reason:
                ledger.drop(where, reason)
            except (ValueError, RecursionError) as problem:
                ledger.malformed(where, problem)
            else:
                ledger.shapes[conversation.shape] += 1
                yield conversation
    if ledger.shapes.total() == before:
        advice = ledger.lines() or ['Write one a line, as {"prompt": "..."}.']
        raise UserError(" ".join([f"{source} has no prompts.", *advice]))


def last_request(conversation: Conversation) -> Prompt:
    """All before the last answer, or before the first that the log lacks."""
    content = conversation.content
    if isinstance(content, Tokens):
        return Prompt(
            content.ids[: content.answers[-1].start], conversation.task, conversation.where
        )
    spoken = [index for index, message in enumerate(content) if message["role"] == "assistant"]
    end = content.index(OPEN) if OPEN in content else spoken[-1]
    return Prompt(content.before(end), conversation.task, conversation.where)


def read_prompts(source: str, benchmark_folder: str | None = None) -> list[Prompt]:
    """One request of each conversation in `read_log`."""
    ledger = RowLedger()
    prompts = list(map(last_request, read_log(source, ledger, benchmark_folder)))
    ledger.warn()
    return prompts


def first_of_each_task(prompts: Iterable[Labelled], limit: int) -> list[Labelled]:
    seen: collections.Counter[str] = collections.Counter()
    kept = []
    for prompt in prompts:
        seen[prompt.task] += 1
        if seen[prompt.task] <= limit:
            kept.append(prompt)
    return kept
