"""Writing CSV in which users' text stays text."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from specjax.io.files import PathLike, write_text


def _cell(value: Any) -> Any:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe comes first."""
    formula = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r"))
    return f"'{value}" if formula else value


def write_csv(path: PathLike, rows: Sequence[Mapping[str, Any]]) -> None:
    """Writes `rows` under a header of their keys. A missing value, or `None`, is an empty cell."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    write_text(path, text.getvalue())
