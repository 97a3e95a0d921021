"""Streams the rows of JSON Lines, JSON, CSV or Parquet, whichever a file turns out to hold."""

import csv
import dataclasses
import io
import itertools
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import orjson

from specjax.io import limits
from specjax.io.errors import UserError, UserNotice
from specjax.io.files import text_encoding

Row = dict[str, Any]
Rows = Iterator[tuple[int, Row]]  # Each with the number of its line.
# Is offered a stretch of JSON lines or of Parquet, with its first line's number. Returns whether it
# took all of it, in which case its rows are not yielded.
Taker = Callable[[Any, int], bool]

_STRETCH_CHARACTERS, _STRETCH_ROWS = 2**22, 2**13
_HEAD_LINES = 30  # How far down a header may stand, under a title.
_OPENS_DOCUMENT = re.compile(r"\[\s*(\{|\]?$)|\{(.*[,\[{])?$")  # JSON that is not JSON Lines.


@dataclasses.dataclass
class BadLines:
    """What to do about a line that cannot be read: stop, or count it and go on."""

    skip: bool
    count: int = 0
    first: str = ""

    def report(self, name: str, line: int, problem: str, *, unfinished: bool = False) -> None:
        message = f"{name}, line {line}: {problem.rstrip('.')}."
        if unfinished:
            notice = f"{message} Skipped: it is the last line and unfinished, as in a live log."
            warnings.warn(notice, UserNotice, stacklevel=2)
        elif self.skip:
            self.count, self.first = self.count + 1, self.first or message
        else:
            raise UserError(f"{message} Mend the line, or give --skip_bad_lines.") from None


def column_name(header: str) -> str:
    """`Time (ms)` and `time_ms` are one column."""
    return re.sub(r"\W+", "_", header.lower()).strip("_")


def read_rows(
    name: str,
    stream: io.BufferedReader,
    bad: BadLines,
    is_header: Callable[[Sequence[str]], bool],
    take_all: Taker,
) -> tuple[Rows, bool]:
    """The rows, and whether they come from a table rather than from JSON."""
    if stream.peek(4).startswith(b"PAR1"):
        return _parquet(name, stream, take_all), True
    # Bytes that are not text spoil only their own line.
    text = io.TextIOWrapper(stream, text_encoding(stream), errors="surrogateescape")
    head = list(itertools.islice(limits.lines(name, text), _HEAD_LINES))
    lines = itertools.chain(head, limits.lines(name, text))
    filled = [line.strip() for line in head if line.strip()]
    if (
        filled
        and _OPENS_DOCUMENT.match(filled[0])
        and not all(map(_is_object, filled[1:3] or [""]))
    ):
        return _documents(name, limits.joined(name, lines)), False
    if not filled or any(line.startswith("{") for line in filled):
        return _json_lines(name, _untaken(name, head, text, take_all), bad), False
    for number, line in enumerate(head):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000].replace("\0", "")], delimiter=delimiter), [])
            if len(cells) > 1 and is_header(header := [column_name(cell) for cell in cells]):
                body = itertools.islice(lines, number + 1, None)
                return _table(name, body, number + 1, header, delimiter, bad), True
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


def _json_lines(name: str, lines: Iterable[tuple[int, str]], bad: BadLines) -> Rows:
    for number, line in lines:
        try:
            row = orjson.loads(line)
        except orjson.JSONDecodeError as error:
            if not line.strip(" \t\n\x1a\ufeff"):
                continue
            try:  # Slower, but reads NaN and a stray byte-order mark, and lets us name the field.
                row = json.loads(line.lstrip("\ufeff"))
            except (ValueError, RecursionError):
                unfinished = not line.endswith("\n") and line.count("{") > line.count("}")
                bad.report(name, number, f"not valid JSON ({error.msg})", unfinished=unfinished)
                continue
        if type(row) is dict:
            yield number, row
        else:
            bad.report(name, number, "expected a JSON object")


def _documents(name: str, text: str) -> Rows:
    """Objects that span lines, one after another or in an array."""
    decoder, between = json.JSONDecoder(), re.compile(r"[\s,\[\]]*")
    counted, end, line = 0, 0, 1
    while (gap := between.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            row, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(f"{name}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        except (RecursionError, ValueError):
            raise UserError(
                f"{name}, line {line}: nested too deeply, or too long a number."
            ) from None
        if not isinstance(row, dict):
            raise UserError(f"{name}, line {line}: expected a JSON object.")
        yield line, row


def _table(
    name: str, lines: Iterable[str], above: int, header: list[str], delimiter: str, bad: BadLines
) -> Rows:
    named = [column for column in header if column]
    if twice := [column for column in named if named.count(column) > 1]:
        raise UserError(f"{name}, line {above}: two columns are called {twice[0]}. Rename one.")
    needed = header.index(named[-1]) + 1
    last = "\n"

    def watched() -> Iterator[str]:
        nonlocal last
        for line in lines:
            yield (last := line)

    csv.field_size_limit(2**31 - 1)  # One cell holds a whole prompt.
    reader = csv.reader(watched(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = above + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            unfinished = not last.endswith("\n") and line == above + reader.line_num
            bad.report(name, line, f"not valid CSV ({error})", unfinished=unfinished)
            continue
        if cells is None:
            return
        if not "".join(cells).strip(" \t\x1a") or _is_header(cells, header):
            continue
        if len(cells) < needed or "".join(cells[len(header) :]).strip():
            problem = f"{len(cells)} cells under a header of {len(header)}"
            unfinished = len(cells) < needed and not last.endswith("\n")
            bad.report(name, line, problem, unfinished=unfinished)
        else:
            yield line, dict(zip(header, cells, strict=False))


def _is_header(cells: Sequence[str], header: Sequence[str]) -> bool:
    """Files that were joined repeat their header."""
    return all(column_name(cell[:200]) == name for cell, name in zip(cells, header, strict=False))


def _parquet(name: str, stream: io.BufferedReader, take_all: Taker) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(
            stream if stream.seekable() else io.BytesIO(stream.read())
        )
        header = [column_name(column) for column in file.schema_arrow.names]
        number = 1
        for batch in file.iter_batches(_STRETCH_ROWS):
            stretch = batch.rename_columns(header)
            if not take_all(stretch, number):
                yield from enumerate(stretch.to_pylist(), number)
            number += len(stretch)
    except pyarrow.ArrowException as error:
        raise UserError(f"{name} is not a whole Parquet file ({error}). Copy it again.") from None
