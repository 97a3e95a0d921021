"""Tells whether a file is JSON Lines, JSON, CSV, Parquet, Arrow or text, and streams its rows."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import PurePath
from typing import IO, Any

from specjax.io import limits, rows
from specjax.io.errors import UserError, require
from specjax.io.files import decoded, open_bytes
from specjax.io.ledger import RowLedger

Placed = Iterator[tuple[str, Any]]  # Each row with its file and line, for messages.
_PACKED = (".gz", ".bz2", ".xz", ".zst", ".zip")


def _lines(name: str, text: IO[str]) -> Iterator[str]:
    for line in limits.lines(name, text):
        require("\0" not in line, f"{name} is not text. Save it as JSON Lines or CSV, in UTF-8.")
        yield line.lstrip("\ufeff")  # Files that were joined keep their marks.


def _placed(name: str, numbered: Iterable[tuple[int, Any]], unit: str = "line") -> Placed:
    return ((f"{name}, {unit} {number}", row) for number, row in numbered)


def _is_json_lines(head: list[str]) -> bool:
    """Whether an unindented object or string fills a line, or there are lists on several."""

    def is_whole(line: str) -> bool:
        try:
            return line[0] in '{"[' and bool(list(rows.json_values(line)))
        except json.JSONDecodeError:
            return False

    filled = [line for line in head if line.strip()]
    if filled[0].lstrip().startswith("["):
        return len(filled) > 1 and is_whole(filled[0])
    return is_whole(filled[0].lstrip()) or (filled[0].strip() != "{" and any(map(is_whole, filled)))


def _json_document(name: str, lines: Iterable[str]) -> Placed:
    """Values on however many lines each, or one array of them."""
    values = list(rows.json_document(name, lines))
    if len(values) == 1 and isinstance(items := values[0][1], list):
        first = items[0] if items else None
        # An array of messages or of token ids is one row.
        if not (isinstance(first, int) or (isinstance(first, dict) and "role" in first)):
            return _placed(name, enumerate(items, 1), "item")
    return _placed(name, values)


def _without_nulls(value: Any) -> Any:
    """Arrow pads each object with the keys of all others, which a template would then print."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return list(map(_without_nulls, value)) if nested else value


def _text_rows(
    name: str, lines: Iterator[str], columns: Collection[str], ledger: RowLedger
) -> Placed:
    def on_bad(line: int, problem: str, unfinished: bool) -> None:
        if unfinished:
            ledger.drop(f"{name}, line {line}", "the last line is unfinished, as in a live log")
        else:
            ledger.malformed(f"{name}, line {line}", problem)

    head: list[str] = []
    for line in lines:
        head.append(line)
        if line.strip():
            head += itertools.islice(lines, rows.HEAD_LINES)
            break
    else:
        return iter(())
    path, every = PurePath(name.lower()), itertools.chain(head, lines)
    suffix = (path.with_suffix("") if path.suffix in _PACKED else path).suffix
    if suffix in (".csv", ".tsv"):
        header = rows.find_header(head, lambda found: any(name in columns for name in found))
        if header is None:
            raise UserError(f"{name} has no column named {', '.join(columns)}. Add a header row.")
        return _placed(name, rows.csv_rows(name, every, header, on_bad, ragged=True))
    opening = "".join(line.strip()[:100] for line in head)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'(\[\s*)?\{\s*"', opening):
        if _is_json_lines(head):
            return _placed(name, rows.json_lines(enumerate(every, 1), on_bad))
        return _json_document(name, every)
    return _placed(name, ((n, line.strip()) for n, line in enumerate(every, 1) if line.strip()))


def read_rows(name: str, columns: Collection[str], ledger: RowLedger) -> Placed:
    """Goes by the file's first bytes and its suffix. A CSV has one of `columns`."""
    with open_bytes(name) as stream:
        if rows.is_arrow(stream):
            for first, batch in rows.arrow_batches(name, stream, 256):
                yield from _placed(name, enumerate(_without_nulls(batch.to_pylist()), first), "row")
        else:
            with decoded(name, stream) as text:
                yield from _text_rows(name, _lines(name, text), columns, ledger)
