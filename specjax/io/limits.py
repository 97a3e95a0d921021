"""What a file may ask of us. Each limit is far above real files, and refuses before memory goes."""

import collections
import dataclasses
import io
from collections.abc import Iterable, Iterator
from typing import IO

from specjax.io.errors import UserError, require

TEXT_CHARACTERS = 2**29  # Of a line, or of JSON that is not JSON Lines: what is parsed at once.
PROMPT_CHARACTERS = 2**23  # Of a text that is tokenised.
LAYERS = 2**12  # Of a model.
REQUEST_IDS = 2**24  # Blocks of one request in a cache's log.
PACKINGS = 8  # Of archives and compressions within one another.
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


@dataclasses.dataclass
class Allowance:
    """What one stored file may unpack to. Each level of packing within it has as much again."""

    name: str
    packed: int = 0  # Bytes of the file; of a pipe, those read so far.
    unpacked: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)

    def check(self, size: int) -> None:
        if size > max(FREE_BYTES, RATIO * self.packed):
            raise UserError(
                f"{self.name} unpacks to over {RATIO} times its size, which no log does. If it is "
                "sound, unpack it first."
            )

    def spend(self, level: int, size: int) -> None:
        if level:
            self.unpacked[level] += size
            self.check(self.unpacked[level])
        else:
            self.packed += size
