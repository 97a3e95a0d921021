"""Holds a conversation in the terminal.

Each line is a turn. /new starts again, and Ctrl-D ends. Ctrl-C cuts an answer short.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator

from specjax.decode.settings import Model, Speculation
from specjax.io.errors import UserError
from specjax.io.options import option
from specjax.settings import Decoding

from .. import console


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    model: Model
    speculation: Speculation
    system: str | None = option(None, "The system prompt. Default: the chat template's own.")
    decoding: Decoding


def _turns() -> Iterator[str]:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it lets `input` edit lines.
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line


def run(options: Options) -> None:
    from specjax.formats.drafter import default_drafter, load_drafter
    from specjax.generation import Conversation

    target = options.model.load()
    drafter = load_drafter(options.speculation.drafter or default_drafter(target), target)
    conversation = Conversation(
        target, drafter, options.decoding, options.system, options.speculation.budget
    )
    for turn in _turns():
        if turn == "/new":
            conversation.forget()
            continue
        try:
            answer = conversation.say(turn, lambda text: print(text, end="", flush=True))
        except (KeyboardInterrupt, UserError) as problem:
            if not sys.stdin.isatty():
                raise
            console.note(f"\n[{str(problem) or 'Interrupted.'} That turn is forgotten.]")
        else:
            print(flush=True)
            console.note(f"[{answer.summary}]")
