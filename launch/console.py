"""What both commands show in a terminal: results on stdout, everything else on stderr."""

import contextlib
import json
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TextIO

import rich.box
import rich.console
import rich.progress
import rich.table

from specjax.io.progress import Progress

from .terminal import note, printable, unfiltered_stdout

_LOG_SECONDS = 30  # How often progress is written where stderr is a file.


def _console(stream: TextIO) -> rich.console.Console:
    # Without markup and emoji codes, users' text stays text. Tables in files are never squeezed.
    width = None if stream.isatty() else 200
    return rich.console.Console(
        file=stream, width=width, markup=False, emoji=False, highlight=False
    )


def print_json(document: Mapping[str, Any]) -> None:
    print(json.dumps(document, indent=1, allow_nan=False))


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[str]], *, title: str = "", labels: int = 1
) -> None:
    """Prints a table whose first `labels` columns are text and whose others are figures."""
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD)
    for index, column in enumerate(columns):
        side: Any = "left" if index < labels else "right"
        table.add_column(printable(column), justify=side, overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    if title:
        print(title)
    console = _console(unfiltered_stdout())
    with console.capture() as drawn:  # Rich's own writing would hide a broken pipe.
        console.print(table)
    console.file.write(drawn.get())


@contextlib.contextmanager
def progress() -> Iterator[Progress]:
    """A bar with the time left for each task; in a log file, a line now and then."""
    console = _console(sys.stderr)
    bars = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=600,
        disable=not console.is_terminal,
    )
    tasks: dict[str, rich.progress.TaskID] = {}
    logged = time.monotonic()

    def report(task: str, done: float, total: float) -> None:
        nonlocal logged
        if task not in tasks:
            tasks[task] = bars.add_task(printable(task), total=total, completed=int(done))
        bars.update(tasks[task], completed=done, total=total)
        if bars.disable and time.monotonic() - logged > _LOG_SECONDS:
            logged = time.monotonic()
            left = bars.tasks[tasks[task]].time_remaining
            note(
                f"{task}: {done:.0f}/{total:.0f}" + (f", {left / 60:.1f} min left" if left else "")
            )

    with bars:
        yield report


class Table(NamedTuple):
    """Text that the terminal and a page show alike."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    labels: int = 1  # The first so many columns are text.

    def show(self) -> None:
        print_table(self.columns, self.rows, title=self.title, labels=self.labels)
