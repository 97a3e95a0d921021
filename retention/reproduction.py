"""Runs the paper's evaluation on its published traces, and writes the tables and curves."""

import dataclasses
import time
import warnings
from pathlib import Path
from typing import Any

from retention import paper, plots
from retention.settings import Reproducing
from retention.traces.reading import read_trace
from specjax.io import figures
from specjax.io.documents import Format, provenance
from specjax.io.errors import UserError, UserNotice, require
from specjax.io.files import cache_folder, exclusive, local_path, spare_others
from specjax.io.keywords import as_keywords
from specjax.io.progress import Progress, silent
from specjax.io.spreadsheets import write_csv

_FORMAT = Format("retention benchmark", 1)
_SUMMARY, _PLOT = "summary.json", "hits_against_memory.png"

Tables = dict[str, list[paper.Row]]


@dataclasses.dataclass(frozen=True)
class Reproduction:
    traces: list[str]
    missing: list[str]
    tables: Tables  # The rows of each CSV file.
    summary: paper.Summary
    seconds: float

    def series(self, trace: str) -> Tables:
        """One trace's rows for each policy that the paper compares."""

        def rows(table: str, **wanted: str) -> list[paper.Row]:
            wanted["trace"] = trace
            return [row for row in self.tables[table] if wanted.items() <= row.items()]

        return {
            "One timeout": rows("grid", grouping="global", policy="ordered"),
            "Group": rows("grid", grouping="group", policy="ordered"),
            "Selected": rows("selected"),
            "PCR grid": rows("grid", grouping="group_depth", policy="unrestricted"),
            "PCR ages": rows("event_age"),
            "LRU": rows("capacity", policy="LRU"),
            "FIFO": rows("capacity", policy="FIFO"),
        }

    def curves(self) -> dict[str, dict[str, plots.Curve]]:
        """Hit rate against mean memory on the test window, by trace and policy."""
        return {
            trace: {
                name: [
                    (row["mean_blocks"], row["hit_fraction"]) for row in self.series(trace)[name]
                ]
                for name in ("One timeout", "Selected", "Group", "LRU", "FIFO")
            }
            for trace in self.traces
        }

    def to_json(self) -> dict[str, Any]:
        return _FORMAT.stamp(
            {"traces": self.traces, "missing": self.missing, **vars(self.summary)}
            | {"seconds": self.seconds, **provenance("numba", "ortools")}
        )


@as_keywords("options")
def reproduce_paper(options: Reproducing, *, progress: Progress = silent) -> Reproduction:
    """The whole evaluation of arXiv 2610.02766. A trace that is not available is left out."""
    started, output = time.perf_counter(), local_path(options.output)
    written = [_SUMMARY, _PLOT, *(f"{table}.csv" for table in paper.TABLES)]
    spare_others(output, *written, ours=_FORMAT.wrote(output / _SUMMARY))
    paths = _available(options.traces)
    tables: Tables = {table: [] for table in paper.TABLES}
    with exclusive(output):
        for done, (name, path) in enumerate(paths.items()):
            progress("Evaluating traces", done, len(paths))
            for table, rows in paper.evaluate(name, read_trace(path)).items():
                tables[table] += rows
        missing = [name for name in paper.DIGESTS if name not in paths]
        seconds = time.perf_counter() - started
        found = Reproduction(list(paths), missing, tables, paper.summarise(tables), seconds)
        _FORMAT.write(output / _SUMMARY, found.to_json())  # First: it marks the folder as ours.
        for table, rows in tables.items():
            write_csv(output / f"{table}.csv", rows)
        figures.save(plots.hits_against_memory(found.curves()), output / _PLOT)
    return found


def _available(traces: str | None) -> dict[str, Path]:
    folder = local_path(traces) if traces else cache_folder("traces")
    paths = {}
    for name in paper.DIGESTS:
        try:
            paths[name] = paper.locate(name, folder, None if traces else paper.ORIGIN)
        except UserError as error:
            warnings.warn(f"The {name} trace is left out. {error}", UserNotice, stacklevel=1)
    require(
        bool(paths), "None of the traces is available. Put them in a folder, and give --traces."
    )
    return paths
