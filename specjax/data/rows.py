"""Streams the rows of JSON Lines, JSON, CSV, Parquet, Arrow or text, each with its place."""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import PurePath
from typing import IO, Any

from specjax.data.tally import Tally
from specjax.io import limits
from specjax.io.errors import UserError, require
from specjax.io.files import open_bytes, text_encoding

Rows = Iterator[tuple[str, Any]]
_HEAD_LINES = 20  # How far down a header may stand, under a title.
_SPACE = re.compile(r"[\s\x1a]*")
_PACKED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_ARROW = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")


def column_name(header: str) -> str:
    """`Input IDs` and `input_ids` are one column."""
    return re.sub(r"\W+", "_", header.lower()).strip("_")


def _lines(name: str, text: IO[str]) -> Iterator[str]:
    for line in limits.lines(name, text):
        require("\0" not in line, f"{name} is not text. Save it as JSON Lines or CSV, in UTF-8.")
        yield line.lstrip("\ufeff")  # Files that were joined keep their marks.


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """JSON values one after another, each with its offset."""
    decoder, place = json.JSONDecoder(), 0
    while (start := _SPACE.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, place = decoder.raw_decode(text, start)
        except RecursionError:
            raise json.JSONDecodeError("nested too deeply", text, start) from None
        except json.JSONDecodeError:
            raise
        except ValueError:
            raise json.JSONDecodeError("a number is too long", text, start) from None
        yield start, value


def _is_json_lines(head: list[str]) -> bool:
    """Whether an unindented object or string fills a line, or there are lists on several."""

    def is_whole(line: str) -> bool:
        try:
            return line[0] in '{"[' and bool(list(_values(line)))
        except json.JSONDecodeError:
            return False

    filled = [line for line in head if line.strip()]
    if filled[0].lstrip().startswith("["):
        return len(filled) > 1 and is_whole(filled[0])
    return is_whole(filled[0].lstrip()) or (filled[0].strip() != "{" and any(map(is_whole, filled)))


def _json_lines(name: str, lines: Iterable[str], tally: Tally) -> Rows:
    for number, line in enumerate(lines, 1):
        where = f"{name}, line {number}"
        try:
            yield from [(where, row) for _, row in _values(line)]
        except json.JSONDecodeError as error:
            if number > 1 and not line.endswith("\n") and line.count("{") > line.count("}"):
                tally.drop(where, "the last line is unfinished, as in a live log")
            else:
                tally.malformed(where, f"not valid JSON ({error.msg})")


def _json_document(name: str, lines: Iterable[str]) -> Rows:
    """Values on however many lines each, or one array of them."""
    text = limits.joined(name, lines)
    try:
        values = list(_values(text))
    except json.JSONDecodeError as error:
        raise UserError(f"{name}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    if len(values) == 1 and isinstance(items := values[0][1], list):
        first = items[0] if items else None
        # An array of messages or of token ids is one row.
        if not (isinstance(first, int) or (isinstance(first, dict) and "role" in first)):
            yield from ((f"{name}, item {index}", row) for index, row in enumerate(items, 1))
            return
    line, counted = 1, 0
    for start, row in values:
        line, counted = line + text.count("\n", counted, start), start
        yield f"{name}, line {line}", row


def _csv_rows(
    name: str, head: list[str], rest: Iterable[str], columns: Collection[str], tally: Tally
) -> Rows:
    """The header is the first line that, under some delimiter, names one of `columns`."""
    headers = [
        (skipped, -len(cells), delimiter)
        for skipped, line in enumerate(head)
        for delimiter in ",;\t|"
        if set(cells := [*map(column_name, line[:10_000].split(delimiter))]) & set(columns)
    ]
    require(bool(headers), f"{name} has no column named {', '.join(columns)}. Add a header row.")
    skipped, _, delimiter = min(headers, key=lambda found: found[:2])
    csv.field_size_limit(limits.TEXT_CHARACTERS)
    lines = itertools.chain(head[skipped:], rest)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        header = next(reader)
        for cells in reader:
            where = f"{name}, line {skipped + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                problem = f"more cells than the header; quote text that holds {delimiter!r}"
                tally.malformed(where, problem)
            elif any(cell.strip() for cell in cells) and cells != header:  # Joined files repeat it.
                yield where, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        line = skipped + reader.line_num
        raise UserError(f"{name}, line {line}: not valid CSV ({error}).") from None


def _without_nulls(value: Any) -> Any:
    """Arrow pads each object with the keys of all others, which a template would then print."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return list(map(_without_nulls, value)) if nested else value


def _arrow_rows(name: str, stream: io.BufferedReader) -> Rows:
    import pyarrow.parquet

    mark = stream.peek(8)
    file = stream if stream.seekable() else io.BytesIO(stream.read())
    try:
        if mark.startswith(b"PAR1"):
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(256)
        elif mark.startswith(b"ARROW1"):
            batches = pyarrow.ipc.open_file(file).read_all().to_batches(256)
        else:
            batches = pyarrow.ipc.open_stream(file)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"{name}, row {n}", _without_nulls(row)) for n, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise UserError(f"{name} is damaged or cut short ({error}). Copy it again.") from None


def _text_rows(name: str, lines: Iterator[str], columns: Collection[str], tally: Tally) -> Rows:
    head: list[str] = []
    for line in lines:
        head.append(line)
        if line.strip():
            head += itertools.islice(lines, _HEAD_LINES)
            break
    else:
        return iter(())
    path, every = PurePath(name.lower()), itertools.chain(head, lines)
    suffix = (path.with_suffix("") if path.suffix in _PACKED else path).suffix
    if suffix in (".csv", ".tsv"):
        return _csv_rows(name, head, lines, columns, tally)
    opening = "".join(line.strip()[:100] for line in head)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'(\[\s*)?\{\s*"', opening):
        if _is_json_lines(head):
            return _json_lines(name, every, tally)
        return _json_document(name, every)
    return ((f"{name}, line {n}", line.strip()) for n, line in enumerate(every, 1) if line.strip())


def read_rows(name: str, columns: Collection[str], tally: Tally) -> Rows:
    """Goes by the file's first bytes and its suffix. A CSV has one of `columns`."""
    with open_bytes(name) as stream:
        if stream.peek(8).startswith(_ARROW):
            yield from _arrow_rows(name, stream)
            return
        try:
            text = io.TextIOWrapper(stream, text_encoding(stream))
            yield from _text_rows(name, _lines(name, text), columns, tally)
        except UnicodeError as error:
            raise UserError(f"{name} is not UTF-8 text ({error}). Save it as UTF-8.") from None
