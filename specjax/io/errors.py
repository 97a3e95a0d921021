"""The error and the warning that are addressed to the user rather than to a maintainer."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in the user's input. The message names the file or flag, and the remedy."""


class UserNotice(UserWarning):
    """Something that the user should know, although the work goes on."""


class Terminated(KeyboardInterrupt):
    """A signal came, and the work so far is saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.status = 128 + signal


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UserError(message)


def first_line(error: Exception) -> str:
    """Of a library's error, to quote in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error about `word`, or nothing if no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
