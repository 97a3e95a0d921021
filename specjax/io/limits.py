"""What a file may ask of us. Each limit is far above real files, and refuses before memory goes."""

import io
from collections.abc import Iterable, Iterator
from typing import IO, Any

from specjax.io.errors import UserError, require

TEXT_CHARACTERS = 2**29  # Of a line, or of JSON that is not JSON Lines: what is parsed at once.
PROMPT_CHARACTERS = 2**23  # Of a text that is tokenised.
LAYERS = 2**12  # Of a model.
REQUEST_IDS = 2**24  # Blocks of one request in a cache's log.
FREE_BYTES, RATIO = 2**26, 1000  # Past so many bytes, a file may unpack to so many times its size.


def line(name: str, text: IO[str]) -> str:
    """The rest of the line, or "" at the end."""
    read = text.readline(TEXT_CHARACTERS + 1)
    if len(read) > TEXT_CHARACTERS:
        raise UserError(
            f"{name} has a line of over {TEXT_CHARACTERS} characters. Save it as JSON Lines."
        )
    return read


def lines(name: str, text: IO[str]) -> Iterator[str]:
    return iter(lambda: line(name, text), "")


def joined(name: str, pieces: Iterable[str]) -> str:
    buffer = io.StringIO()
    for piece in pieces:
        buffer.write(piece)
        require(
            buffer.tell() <= TEXT_CHARACTERS,
            f"{name} has over {TEXT_CHARACTERS} characters. Save it as JSON Lines, or in shards.",
        )
    return buffer.getvalue()


class Unpacking(io.RawIOBase):
    """Passes on what a file of `packed` bytes unpacks to, within reason."""

    def __init__(self, name: str, source: Any, packed: int) -> None:
        self._name, self._source = name, source
        self._left = max(FREE_BYTES, RATIO * packed)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._source.readinto(buffer)
        self._left -= size
        require(
            self._left >= 0,
            f"{self._name} unpacks to over {RATIO} times its size, which no log does. If it is "
            "sound, unpack it first.",
        )
        return size
