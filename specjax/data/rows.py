"""The rows of a file of prompts or of timings, each with its place."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

from specjax.data.sources import select
from specjax.io import sources
from specjax.io.cells import unpacked
from specjax.io.ledger import RowLedger
from specjax.io.rows import nested_name
from specjax.io.tables import Reader, RowStream

# Under these keys, a list of texts is one conversation.
_TURNS = ("turns", "messages", "conversation", "conversations")


def _is_many(column: str, first: Any) -> bool:
    """A list of messages or of token ids is one row's."""
    if column.endswith("_ms"):
        return True
    return isinstance(first, list) or (isinstance(first, str) and column not in _TURNS)


def _report(ledger: RowLedger, name: str, line: int, problem: str, unfinished: bool) -> None:
    if unfinished:
        ledger.drop(f"{name}, line {line}", "the last line is unfinished, as in a live log")
    else:
        ledger.malformed(f"{name}, line {line}", problem)


def _nested(row: dict[str, Any]) -> dict[str, Any]:
    """With `request.model` as the `model` of its `request`."""
    whole = {column: cell for column, cell in row.items() if "." not in column}
    for column, cell in row.items():
        if "." in column and cell != "":
            *outer, key = column.split(".")
            home = whole
            for name in outer:
                if not isinstance(home.get(name), dict):
                    home[name] = {}
                home = home[name]
            if key in ("content", "text", "prompt", "input", "system", "instructions"):
                home[key] = cell
            elif isinstance(cell, str) and cell in ("True", "False"):
                home[key] = cell == "True"
            else:
                home[key] = unpacked(cell)
    return whole


def read_rows(name: str, columns: Collection[str], ledger: RowLedger) -> Iterator[tuple[str, Any]]:
    """Of a file, or of every file in an archive. A table has one of `columns`."""
    for file in sources.contents(name, select):
        reader = Reader(
            is_main=lambda column: column.partition(".")[0] in columns,
            is_many=_is_many,
            no_header=f"it has no column named {', '.join(columns)}. Add a header row.",
            on_bad=functools.partial(_report, ledger, file.name),
            bare=True,
            naming=nested_name,
        )
        table = RowStream(file, reader)
        for number, row in table:
            if table.has_columns:  # A table cannot leave a key out of one row.
                row = _nested({column: cell for column, cell in row.items() if cell is not None})
            yield f"{file.name}, {table.unit} {number}", row
