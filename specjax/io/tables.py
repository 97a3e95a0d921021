"""Tells whether a file is JSON Lines, JSON, CSV, Parquet, Arrow or text, and streams its rows.

Prompts, cache logs and timings all come this way. A `Reader` says where they differ.
"""

import dataclasses
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from specjax.io import limits, rows
from specjax.io.errors import UserError, require
from specjax.io.files import decoded
from specjax.io.packing import Packed
from specjax.io.sources import suffix_of

_HEAD_LINES = 30  # How far down a header may stand, under a title.
_STRETCH_CHARACTERS, _STRETCH_ROWS = 2**22, 2**13
_OPENS_OBJECTS = re.compile(r'(\[\s*)?\{\s*"')
_OPENS_DOCUMENT = re.compile(r"\[|\{(.*[,\[{])?$")  # What may go on in the next line.
_CLOSERS = {"{": "}", "[": "]", '"': '"'}


@dataclasses.dataclass(frozen=True)
class Reader:
    """What one kind of file holds, and what to do about its faults."""

    # Whether a column of this name is a main one, which makes a line of names a header.
    is_main: Callable[[str], bool]
    # Whether a main column with this first item holds many rows, rather than one row's list.
    is_many: Callable[[str, Any], bool]
    no_header: str  # Follows the file's name in the error.
    on_bad: rows.OnBadLine
    # Whether a row may be text or a list, and not only an object. Its text must then be sound.
    bare: bool = False
    # Is offered a stretch of JSON lines or of Arrow, with its first line's number. Returns whether
    # it took all of it, in which case its rows are not yielded.
    take_all: Callable[[Any, int], bool] | None = None
    naming: Callable[[str], str] = rows.column_name  # Of a table's columns.


class RowStream:
    """The numbered rows of one file. `unit` and `has_columns` are known after the first."""

    def __init__(self, file: Packed, reader: Reader) -> None:
        self._file, self._name, self._reader = file, file.name, reader
        self.unit = "line"  # What the numbers count.
        self.has_columns = False  # Whether it is CSV or Arrow.

    def __iter__(self) -> rows.Rows:
        if rows.is_arrow(self._file.stream):
            self.unit, self.has_columns = "row", True
            yield from self._arrow()
        else:
            with decoded(self._name, self._file.stream, strict=self._reader.bare) as text:
                yield from self._text(text)

    def _arrow(self) -> rows.Rows:
        take_all = self._reader.take_all
        size = _STRETCH_ROWS if take_all else 256
        for first, batch in rows.arrow_batches(self._file, size, self._reader.naming):
            if not (take_all and take_all(batch, first)):
                yield from enumerate(map(_without_padding, batch.to_pylist()), first)

    def _text(self, text: IO[str]) -> rows.Rows:
        name, reader = self._name, self._reader
        rest = self._lines(text)
        head: list[str] = []
        for line in rest:
            head.append(line)
            if line.strip():
                break
        head += itertools.islice(rest, _HEAD_LINES)
        filled = [rows.without_stamp(line.strip()) for line in head if line.strip()]
        lines, suffix = itertools.chain(head, rest), suffix_of(name)
        if not filled:
            return iter(())

        named_csv, named_json = suffix in (".csv", ".tsv"), suffix in (".json", ".jsonl", ".ndjson")
        is_json = _OPENS_OBJECTS.match("".join(line[:100] for line in filled))
        if not is_json and (header := self._header(head, named_csv)):
            self.has_columns = True
            return rows.csv_rows(name, lines, header, reader.on_bad, ragged=reader.bare)
        # A log whose first lines are damaged, or cut off by `tail`, is still one of objects.
        has_objects = not reader.bare and any(line.startswith(("{", "[")) for line in filled)
        if is_json or has_objects or (named_json and reader.bare):
            if self._is_document(filled):
                return self._by_rows(self._document(lines))
            take_all = reader.take_all
            numbered = self._untaken(head, text, take_all) if take_all else enumerate(lines, 1)
            return self._by_rows(rows.json_lines(numbered, reader.on_bad))
        if named_csv or not reader.bare:
            raise UserError(f"{name}, line 1: {reader.no_header}")
        return ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())

    def _lines(self, text: IO[str]) -> Iterator[str]:
        for line in limits.lines(self._name, text):
            if self._reader.bare and "\0" in line:
                raise UserError(
                    f"{self._name} is not text. Save it as JSON Lines or CSV, in UTF-8."
                )
            yield line.lstrip("\ufeff")  # Files that were joined keep their marks.

    def _header(self, head: list[str], named_csv: bool) -> rows.Header | None:
        reader = self._reader
        least = 1 if named_csv and reader.bare else 2
        header = rows.find_header(
            head,
            lambda columns: len(columns) >= least and any(map(reader.is_main, columns)),
            reader.naming,
        )
        # Any text may be a prompt, so a header must leave no doubt unless the file's name agrees.
        doubtful = reader.bare and not named_csv
        return None if header and doubtful and not rows.is_regular(head, header) else header

    def _is_document(self, filled: Sequence[str]) -> bool:
        """Whether JSON values run over several lines, or the rows are the items of an array."""

        def is_whole(line: str) -> bool:
            return _CLOSERS.get(line[0]) == line[-1] and len(line) > 1

        first, *others = filled
        if first.startswith("[") and is_whole(first):  # On several lines, each list is a row.
            return not others or (not self._reader.bare and bool(_OPENS_OBJECTS.match(first)))
        if is_whole(first):
            return False
        if first in ("[", "{") or not any(map(is_whole, others)):
            return bool(_OPENS_DOCUMENT.match(first[0]))
        return bool(_OPENS_DOCUMENT.match(first)) and not all(map(is_whole, others[:2]))

    def _document(self, lines: Iterator[str]) -> rows.Rows:
        if not self._reader.bare:
            return rows.json_document(self._name, lines, rows.BETWEEN_OBJECTS)
        values = list(rows.json_document(self._name, lines))
        if len(values) == 1 and isinstance(items := values[0][1], list):
            first = items[0] if items else None
            # An array of messages or of token ids is one row.
            if not (isinstance(first, int) or (isinstance(first, dict) and "role" in first)):
                self.unit = "item"
                return enumerate(items, 1)
        return iter(values)

    def _untaken(
        self, head: list[str], text: IO[str], take_all: Callable[[Any, int], bool]
    ) -> Iterator[tuple[int, str]]:
        yield from enumerate(head, 1)
        number = len(head) + 1
        while stretch := text.read(_STRETCH_CHARACTERS) + limits.line(self._name, text):
            if not take_all(stretch, number):
                yield from enumerate(io.StringIO(stretch), number)
            number += stretch.count("\n")

    def _by_rows(self, values: rows.Rows) -> rows.Rows:
        """JSON values as rows. A file's only object may be a whole table."""
        head = list(itertools.islice(values, 1))
        if head and (table := self._unfolded(head[0][1])) is not None:
            head += itertools.islice(values, 1)
            if len(head) == 1:
                self.unit, head = "row", list(enumerate(table, 1))
        for number, value in itertools.chain(head, values):
            if self._reader.bare or type(value) is dict:
                yield number, value
            else:
                self._reader.on_bad(number, "expected a JSON object", False)

    def _unfolded(self, value: Any) -> list[Any] | None:
        """The rows of a table as pandas and `datasets` write one: by columns, or under "data"."""
        if not isinstance(value, dict):
            return None
        reader, data = self._reader, value.get("data")
        main = [key for key in value if reader.is_main(rows.column_name(key))]
        if not main and isinstance(data, list):
            if isinstance(names := value.get("columns"), list):
                is_sound = all(isinstance(row, list) and len(row) == len(names) for row in data)
                require(is_sound, f"{self._name}: each row of data needs a cell for each column.")
                return [dict(zip(map(str, names), row, strict=True)) for row in data]
            return data
        columns = list(value.values())
        if main and all(isinstance(cells, dict) for cells in columns):
            index = list(value[main[0]])
            if index and all(label.isdecimal() for label in index):
                return [{key: cells.get(row) for key, cells in value.items()} for row in index]
        if main and all(isinstance(cells, list) and cells for cells in columns):
            is_many = reader.is_many(rows.column_name(main[0]), value[main[0]][0])
            if is_many and len(set(map(len, columns))) == 1:
                return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
        return None


def _without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow pads each inner object with the keys of all others, which a template would print."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(item) for key, item in value.items() if item is not None}
        nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
        return list(map(cleaned, value)) if nested else value

    return {column: cleaned(value) for column, value in row.items()}
