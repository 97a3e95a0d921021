"""The rows of a JSON Lines, JSON, CSV or plain-text file, each with the place where it stands."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import PurePath
from typing import Any

from specjax.io.errors import UserError, require
from specjax.io.files import open_text

Rows = Iterator[tuple[str, Any]]
_SPACE = re.compile(r"\s*")
_PACKED = (".gz", ".bz2", ".xz", ".zst", ".zip")


def _json_rows(name: str, text: str) -> Rows:
    """Values one after another, on however many lines each; or one array of them."""
    decoder, place, line = json.JSONDecoder(), 0, 1
    while (start := _SPACE.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", place, start)
        is_first = place == 0
        try:
            value, place = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # An unclosed row is noticed on the line after it, so name where the value begins.
            at = error.lineno if is_first and text[start] == "[" else line
            raise UserError(f"{name}, line {at}: not valid JSON ({error.msg}).") from None
        except RecursionError:
            raise UserError(f"{name}, line {line}: the JSON is nested too deeply.") from None
        if isinstance(value, list) and is_first and not text[place:].strip():
            yield from ((f"{name}, item {index}", row) for index, row in enumerate(value, 1))
        else:
            yield f"{name}, line {line}", value
        line += text.count("\n", start, place)


def _csv_rows(name: str, text: str, columns: Collection[str]) -> Rows:
    """The header is the first line that, under some delimiter, names one of `columns`."""
    lines = io.StringIO(text).readlines()
    headers = (
        (skipped, delimiter)
        for skipped, line in enumerate(lines[:20])
        for delimiter in ",;\t|"
        if any(cell.strip().strip('"').strip().lower() in columns for cell in line.split(delimiter))
    )
    skipped, delimiter = next(headers, (-1, ""))
    require(skipped >= 0, f"{name} has no column named {', '.join(columns)}. Add a header row.")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(lines[skipped:], delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        header = next(reader)
        for cells in reader:
            where = f"{name}, line {skipped + reader.line_num}"
            require(
                not any(cell.strip() for cell in cells[len(header) :]),
                f"{where} has more cells than the header. Quote text that holds {delimiter!r}.",
            )
            if any(cell.strip() for cell in cells):
                yield where, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise UserError(
            f"{name}, line {skipped + reader.line_num}: not valid CSV ({error})."
        ) from None


def read_rows(name: str, columns: Collection[str]) -> Rows:
    """Goes by the file's suffix, or else by its first character. A CSV has one of `columns`."""
    with open_text(name) as stream:
        text = stream.read().replace("\n\ufeff", "\n")  # Files that were joined keep their marks.
    require("\0" not in text, f"{name} is not text. Save it as JSON Lines or CSV, in UTF-8.")
    path = PurePath(name.lower())
    suffix = (path.with_suffix("") if path.suffix in _PACKED else path).suffix
    if suffix in (".csv", ".tsv") and text.strip():
        return _csv_rows(name, text, columns)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _json_rows(name, text)
    lines = enumerate(text.split("\n"), 1)
    return ((f"{name}, line {number}", line.strip()) for number, line in lines if line.strip())
