"""Rows of JSON, CSV and Arrow files, each with the number of its line."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import orjson

from specjax.io import limits
from specjax.io.errors import UserError, require
from specjax.io.packing import Packed, refusing_damage

Rows = Iterator[tuple[int, Any]]
# Is told a bad line's number, its problem, and whether it is the last and only cut short.
OnBadLine = Callable[[int, str, bool], None]

BETWEEN_OBJECTS = re.compile(r"[\s\x1a\ufeff,\[\]]*")  # One after another, or in an array.
_SPACE = re.compile(r"[\s\x1a\ufeff]*")  # Files that were joined keep their marks.
_DECIMAL_COMMA = re.compile(r"0,\d+|\d+,(\d{1,2}|\d{4,})")  # 1,500 could be either.
_STAMP = re.compile(r"\[\d{4}-\d\d-\d\d[ T][^\]]*\] (?=\{)")
_NESTED = re.compile(r"(request|response|body|params|proxy_server_request|obj|out)(\.\w+)+")
_ARROW = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")


def column_name(header: str) -> str:
    """`Time (ms)` and `time_ms` are one column."""
    return re.sub(r"\W+", "_", header.lower()).strip("_")


def nested_name(header: str) -> str:
    """As `column_name`, but a path into a call, as `pandas.json_normalize` writes it, stays one."""
    return header if _NESTED.fullmatch(header) else column_name(header)


def to_float(value: Any) -> float:
    """Like `float`, but it also reads a comma that can only be a decimal one."""
    is_decimal = isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value.strip())
    return float(value.replace(",", ".") if is_decimal else value)


def without_stamp(line: str) -> str:
    """A logger, such as SGLang's, writes the time in brackets before each object."""
    stamp = _STAMP.match(line)
    return line[stamp.end() :] if stamp else line


def json_values(text: str, between: re.Pattern[str] = _SPACE) -> Rows:
    """Values one after another, on however many lines each."""
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while (gap := between.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise json.JSONDecodeError("nested too deeply", text, start) from None
        except json.JSONDecodeError:
            raise
        except ValueError:
            raise json.JSONDecodeError("a number is too long", text, start) from None
        yield line, value


def json_document(name: str, lines: Iterable[str], between: re.Pattern[str] = _SPACE) -> Rows:
    """`json_values` of a whole file."""
    try:
        yield from json_values(limits.joined(name, lines), between)
    except json.JSONDecodeError as error:
        raise UserError(f"{name}, line {error.lineno}: not valid JSON ({error.msg}).") from None


def json_lines(lines: Iterable[tuple[int, str]], on_bad: OnBadLine) -> Rows:
    for number, line in lines:
        try:
            values = [orjson.loads(line)]
        except orjson.JSONDecodeError:
            try:  # Slower, but it reads NaN, blank lines and two values on one.
                values = [value for _, value in json_values(without_stamp(line))]
            except json.JSONDecodeError as error:
                unfinished = not line.endswith("\n") and line.count("{") > line.count("}")
                on_bad(number, f"not valid JSON ({error.msg})", unfinished and number > 1)
                continue
        for value in values:
            yield number, value


class Header(NamedTuple):
    line: int
    columns: list[str]
    delimiter: str


def find_header(
    head: Sequence[str], fits: Callable[[list[str]], bool], naming: Callable[[str], str]
) -> Header | None:
    """The first line whose cells fit, under the delimiter that gives the most of them."""
    for number, line in enumerate(head, 1):
        start = line[:10_000].replace("\0", "")
        found = [
            Header(number, columns, delimiter)
            for delimiter in ",;\t|"
            for cells in csv.reader([start], delimiter=delimiter, skipinitialspace=True)
            if fits(columns := [*map(naming, cells)])
        ]
        if found:
            return max(found, key=lambda header: len(header.columns))
    return None


def is_regular(head: Sequence[str], header: Header) -> bool:
    """Whether the header stands first, and the row under it has as many cells."""
    below = csv.reader(head[header.line :], delimiter=header.delimiter, skipinitialspace=True)
    try:
        cells = next(filter(None, below), [])
    except csv.Error:
        return False
    return len(cells) == len(header.columns) and not "".join(head[: header.line - 1]).strip()


def csv_rows(
    name: str, lines: Iterable[str], header: Header, on_bad: OnBadLine, *, ragged: bool = False
) -> Rows:
    """Of the file's `lines`, those below the header. `ragged` rows may lack their last cells."""
    above, columns, delimiter = header
    named = [column for column in columns if column]
    twice = next((column for column in named if named.count(column) > 1), None)
    require(not twice, f"{name}, line {above}: two columns are called {twice}. Rename one.")
    needed = 0 if ragged else columns.index(named[-1]) + 1
    last = "\n"  # The line that was read last.

    def body() -> Iterator[str]:
        nonlocal last
        for line in itertools.islice(lines, above, None):
            last = line
            yield line

    def repeats_header(cells: list[str]) -> bool:  # As files that were joined do.
        return all(n in (c, column_name(c[:200])) for c, n in zip(cells, columns, strict=False))

    csv.field_size_limit(limits.TEXT_CHARACTERS)  # One cell holds a whole prompt.
    reader = csv.reader(body(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = above + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            unfinished = not last.endswith("\n") and line == above + reader.line_num
            on_bad(line, f"not valid CSV ({error})", unfinished)
            continue
        if cells is None:
            return
        if _SPACE.fullmatch("".join(cells)) or repeats_header(cells):
            continue
        count = f"{len(cells)} cells under a header of {len(columns)}"
        if "".join(cells[len(columns) :]).strip():
            on_bad(line, f"{count}; quote text that holds {delimiter!r}", False)
        elif len(cells) < needed:
            on_bad(line, count, not last.endswith("\n"))
        else:
            yield line, dict(zip(columns, cells, strict=False))


def is_arrow(stream: io.BufferedReader) -> bool:
    """Parquet, or either of Arrow's own layouts."""
    return stream.peek(8).startswith(_ARROW)


def arrow_batches(
    file: Packed, size: int, naming: Callable[[str], str]
) -> Iterator[tuple[int, Any]]:
    """Batches of about `size` rows, each with the number of its first."""
    import pyarrow.parquet

    mark, number = file.stream.peek(8), 1
    source = file.seekable()
    with refusing_damage(file.name, pyarrow.ArrowException, UnicodeError):
        if mark.startswith(b"PAR1"):
            parquet = pyarrow.parquet.ParquetFile(source)
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            file.allowance.check(sum(group.total_byte_size for group in groups))
            batches = parquet.iter_batches(size)
        elif mark.startswith(b"ARROW1"):
            arrow = pyarrow.ipc.open_file(source)
            batches = map(arrow.get_batch, range(arrow.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(source)
        for whole in batches:
            file.allowance.spend(file.level + 1, whole.nbytes)  # They compress within.
            named = whole.rename_columns([*map(naming, whole.schema.names)])
            for start in range(0, len(named), size):
                yield number + start, named.slice(start, size)
            number += len(named)
