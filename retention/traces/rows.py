"""Tells whether a log is JSON Lines, JSON, CSV or Parquet, and streams its rows."""

import dataclasses
import functools
import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import orjson

from specjax.io import limits, rows
from specjax.io.errors import UserError, UserNotice
from specjax.io.files import text_encoding

Row = dict[str, Any]
Rows = Iterator[tuple[int, Row]]  # Each with the number of its line.
# Is offered a stretch of JSON lines or of Parquet, with its first line's number. Returns whether it
# took all of it, in which case its rows are not yielded.
Taker = Callable[[Any, int], bool]

_STRETCH_CHARACTERS, _STRETCH_ROWS = 2**22, 2**13
_BETWEEN_OBJECTS = re.compile(r"[\s\x1a\ufeff,\[\]]*")  # One after another, or in an array.
_OPENS_DOCUMENT = re.compile(r"\[\s*(\{|\]?$)|\{(.*[,\[{])?$")  # JSON that is not JSON Lines.


@dataclasses.dataclass
class BadLines:
    """What to do about a line that cannot be read: stop, or count it and go on."""

    skip: bool
    count: int = 0
    first: str = ""

    def report(self, name: str, line: int, problem: str, unfinished: bool = False) -> None:
        message = f"{name}, line {line}: {problem.rstrip('.')}."
        if unfinished:
            notice = f"{message} Skipped: it is the last line and unfinished, as in a live log."
            warnings.warn(notice, UserNotice, stacklevel=2)
        elif self.skip:
            self.count, self.first = self.count + 1, self.first or message
        else:
            raise UserError(f"{message} Mend the line, or give --skip_bad_lines.") from None


def read_rows(
    name: str,
    stream: io.BufferedReader,
    bad: BadLines,
    is_header: Callable[[Sequence[str]], bool],
    take_all: Taker,
) -> tuple[Rows, bool]:
    """The rows, and whether they come from a table rather than from JSON."""
    if rows.is_arrow(stream):
        return _arrow(name, stream, take_all), True
    on_bad = functools.partial(bad.report, name)
    # Bytes that are not text spoil only their own line.
    encoding = text_encoding(stream)
    text = io.TextIOWrapper(stream, encoding, "surrogateescape" if "8" in encoding else "replace")
    head = list(itertools.islice(limits.lines(name, text), rows.HEAD_LINES))
    lines = itertools.chain(head, limits.lines(name, text))
    filled = [line.strip() for line in head if line.strip()]
    if (
        filled
        and _OPENS_DOCUMENT.match(filled[0])
        and not all(map(_is_object, filled[1:3] or [""]))
    ):
        return _objects(rows.json_document(name, lines, _BETWEEN_OBJECTS), on_bad), False
    if not filled or any(line.startswith("{") for line in filled):
        values = rows.json_lines(_untaken(name, head, text, take_all), on_bad)
        return _objects(values, on_bad), False
    if header := rows.find_header(head, lambda columns: len(columns) > 1 and is_header(columns)):
        return rows.csv_rows(name, lines, header, on_bad), True
    raise UserError(
        f"{name}, line 1: this is not JSON, and no header names a column of arrival times. "
        "Give JSON Lines, CSV or Parquet, and name the column with --time_column."
    )


def _is_object(line: str) -> bool:
    try:
        return isinstance(orjson.loads(line), dict)
    except orjson.JSONDecodeError:
        return False


def _untaken(
    name: str, head: list[str], text: IO[str], take_all: Taker
) -> Iterator[tuple[int, str]]:
    yield from enumerate(head, 1)
    number = len(head) + 1
    while stretch := text.read(_STRETCH_CHARACTERS) + limits.line(name, text):
        if not take_all(stretch, number):
            yield from enumerate(io.StringIO(stretch), number)
        number += stretch.count("\n")


def _objects(values: rows.Rows, on_bad: rows.OnBadLine) -> Rows:
    for line, value in values:
        if type(value) is dict:
            yield line, value
        else:
            on_bad(line, "expected a JSON object", False)


def _arrow(name: str, stream: io.BufferedReader, take_all: Taker) -> Rows:
    for first, stretch in rows.arrow_batches(name, stream, _STRETCH_ROWS):
        if not take_all(stretch, first):
            yield from enumerate(stretch.to_pylist(), first)
