"""Users' prompts, in the shapes that prompt files commonly have."""

import collections
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from specjax.data import benchmarks
from specjax.data.rows import read_rows
from specjax.io.errors import UserError, require

EXAMPLES = "examples"  # The name of the model-written prompts that ship with the package.
_TEXT_KEYS = (
    "prompt",
    "turns",
    "messages",
    "conversations",
    "question",
    "problem",
    "instruction",
    "text",
)
_TASK_KEYS = ("task", "category")
_ROLES = {"human": "user", "gpt": "assistant"}


class Prompt(NamedTuple):
    messages: list[dict[str, str]]  # The last is the user's.
    task: str  # Its label, or the file's name if it has none.
    where: str  # The file and line, for messages.


def _message(turn: Any, where: str) -> dict[str, str]:
    require(isinstance(turn, dict), f"{where}: a message must be an object with role and content.")
    role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        content = "".join(str(part["text"]) for part in content)
    if not (isinstance(role, str) and isinstance(content, str)):
        raise UserError(f"{where}: a message needs a role, and content that is text.")
    return {"role": _ROLES.get(role.lower(), role.lower()), "content": content}


def _messages(value: Any, where: str) -> list[dict[str, str]]:
    if isinstance(value, list) and value and isinstance(value[0], str):
        value = value[0]  # User turns. Later ones would need the target's own earlier answers.
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    require(
        isinstance(value, list), f"{where}: the prompt must be text or messages, not {value!r:.40}."
    )
    messages = [_message(turn, where) for turn in value]
    while messages and messages[-1]["role"] != "user":  # The target writes the last answer anew.
        messages.pop()
    require(bool(messages and messages[-1]["content"].strip()), f"{where}: the prompt is empty.")
    return messages


def _prompt(row: Any, where: str, default_task: str) -> Prompt:
    given = row if isinstance(row, dict) else {"prompt": row}
    fields = {key.strip().lower(): value for key, value in given.items() if value is not None}
    key = next((key for key in _TEXT_KEYS if key in fields), None)
    if key is None:
        raise UserError(f"{where} has no prompt. Put it under one of: {', '.join(_TEXT_KEYS)}.")
    messages = _messages(fields[key], where)
    if key == "instruction" and (extra := fields.get("input") or fields.get("context")):
        messages[-1]["content"] += f"\n\nInput:\n{extra}"
    if (
        isinstance(system := fields.get("system"), str)
        and system
        and messages[0]["role"] != "system"
    ):
        messages.insert(0, {"role": "system", "content": system})
    labels = (str(fields.get(key, "")).strip() for key in _TASK_KEYS)
    return Prompt(messages, next(filter(None, labels), default_task), where)


def read_prompts(source: str, benchmark_folder: str | None = None) -> list[Prompt]:
    """Reads a file, a benchmark by its name, or the embedded examples."""
    path = source
    if not Path(source).is_file():
        if source == EXAMPLES:
            path = str(Path(__file__).with_name("examples.jsonl"))
        elif source in benchmarks.BENCHMARKS:
            path = str(benchmarks.fetch(source, benchmark_folder))
    task = PurePath(source).name.partition(".")[0] or "prompts"
    prompts = [_prompt(row, where, task) for where, row in read_rows(path, _TEXT_KEYS)]
    require(bool(prompts), f'{source} has no prompts. Write one a line, as {{"prompt": "..."}}.')
    return prompts


def first_of_each_task(prompts: list[Prompt], limit: int) -> list[Prompt]:
    seen: collections.Counter[str] = collections.Counter()
    kept = []
    for prompt in prompts:
        seen[prompt.task] += 1
        if seen[prompt.task] <= limit:
            kept.append(prompt)
    return kept
