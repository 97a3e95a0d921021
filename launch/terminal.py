"""Keeps control characters in users' text from the terminal, where they would be commands."""

import contextlib
import io
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

# All but tabs and the ends of lines, and the two marks that reverse what follows them.
_CONTROL = re.compile(r"(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]")


def _escape(found: re.Match[str]) -> str:
    # JSON never holds the first 32 raw, and may hold the others, so theirs is JSON's own escape.
    code = ord(found[0])
    return f"\\x{code:02x}" if code < 32 else f"\\u{code:04x}"


def printable(text: object) -> str:
    return _CONTROL.sub(_escape, str(text))


class _Printable:
    """A stream that writes only `printable` text."""

    def __init__(self, stream: TextIO) -> None:
        self.unfiltered = stream

    def write(self, text: str) -> int:
        self.unfiltered.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


def unfiltered_stdout() -> TextIO:
    """For our own styles, around text that is `printable` already."""
    return getattr(sys.stdout, "unfiltered", sys.stdout)


def note(message: object) -> None:
    """The one way to stderr. The stream itself is left alone, for other libraries' bars."""
    print(printable(message), file=sys.stderr, flush=True)


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Inside, whatever is printed is `printable`, and a stream that was closed takes any text."""
    with contextlib.ExitStack() as stack:
        if sys.stdout is None or sys.stderr is None:
            nowhere = stack.enter_context(open(os.devnull, "w", errors="replace"))  # noqa: PTH123
            stack.enter_context(contextlib.redirect_stdout(sys.stdout or nowhere))
            stack.enter_context(contextlib.redirect_stderr(sys.stderr or nowhere))
        if isinstance(sys.stdout, io.TextIOWrapper):  # A legacy code page has no λ, and no emoji.
            sys.stdout.reconfigure(errors="backslashreplace")
        filtered: Any = _Printable(sys.stdout)
        stack.enter_context(contextlib.redirect_stdout(filtered))
        yield
