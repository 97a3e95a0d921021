"""The rows of a cache log, and what becomes of those that cannot be read."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

from specjax.io.errors import UserError, UserNotice
from specjax.io.packing import Packed
from specjax.io.tables import Reader, RowStream

Row = dict[str, Any]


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


def open_table(
    file: Packed,
    bad: BadLines,
    is_time: Callable[[str], bool],
    take_all: Callable[[Any, int], bool] | None = None,
) -> RowStream:
    reader = Reader(
        is_main=is_time,
        is_many=lambda *_: True,  # A request has one time.
        no_header="this is not JSON, and no header names a column of arrival times. Give JSON "
        "Lines, CSV or Parquet, and name the column with --time_column.",
        on_bad=functools.partial(bad.report, file.name),
        take_all=take_all,
    )
    return RowStream(file, reader)
