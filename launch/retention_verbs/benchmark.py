"""Runs the whole evaluation of arXiv 2610.02766, and writes its tables and curves.

It fetches the three Mooncake traces (8.6 MB, checked by digest), unless --traces holds them.
"""

import dataclasses
import time
import warnings
from pathlib import Path
from typing import Any

from specjax.io.documents import Format, provenance
from specjax.io.errors import UserError, UserNotice, require
from specjax.io.files import cache_folder, exclusive
from specjax.io.options import option
from specjax.io.spreadsheets import write_csv

from .. import console
from . import _views

_FORMAT = Format("retention benchmark", 1)

Tables = dict[str, list[dict[str, Any]]]


@dataclasses.dataclass(frozen=True)
class Options:
    traces: str | None = option(None, "A folder with NAME_trace.jsonl files. Nothing is fetched.")
    output: str = option("runs/retention_benchmark", "The folder for the CSV files and the plot.")
    json: bool = option(False, "Prints the summary as JSON.")


def run(options: Options) -> None:
    from retention import paper, plots
    from retention.traces.reading import read_trace

    started, output = time.perf_counter(), Path(options.output)
    folder = Path(options.traces).expanduser() if options.traces else cache_folder("traces")
    paths, missing = {}, []
    for name in paper.DIGESTS:
        try:
            paths[name] = paper.locate(name, folder, None if options.traces else paper.ORIGIN)
        except UserError as error:
            missing.append(name)
            warnings.warn(f"The {name} trace is left out. {error}", UserNotice, stacklevel=1)
    require(
        bool(paths), "None of the traces is available. Put them in a folder, and give --traces."
    )

    tables: Tables = {table: [] for table in paper.TABLES}
    with exclusive(output), console.progress() as progress:
        for done, (name, path) in enumerate(paths.items()):
            progress("Evaluating traces", done, len(paths))
            for table, rows in paper.evaluate(name, read_trace(path)).items():
                tables[table] += rows
        for table, rows in tables.items():
            write_csv(output / f"{table}.csv", rows)
        figure = plots.hits_against_memory({name: _curves(tables, name) for name in paths})
        plots.save(figure, output / "hits_against_memory.png")
        summary = {"traces": list(paths), "missing": missing} | paper.summarise(tables)
        summary |= {"seconds": time.perf_counter() - started} | provenance("numba", "ortools")
        _FORMAT.write(output / "summary.json", summary)

    if options.json:
        console.print_json(_FORMAT.stamp(summary))
        return
    for name in paths:
        _show_test_utility(tables, name)
    absent = f" Missing: {', '.join(missing)}." if missing else ""
    _views.say(
        [
            f"Ran {summary['cases']} of the paper's {paper.CASES} cases.{absent} The ordered "
            f"optimum equals the unrestricted one in {summary['ordered_equal_cases']} of them.",
            f"Wrote the tables and curves to {output}.",
        ]
    )


def _series(tables: Tables, trace: str) -> Tables:
    def rows(table: str, **wanted: str) -> list[dict[str, Any]]:
        return [row for row in tables[table] if (wanted | {"trace": trace}).items() <= row.items()]

    return {
        "One timeout": rows("grid", grouping="global", policy="ordered"),
        "Group": rows("grid", grouping="group", policy="ordered"),
        "Selected": rows("selected"),
        "PCR grid": rows("grid", grouping="group_depth", policy="unrestricted"),
        "PCR ages": rows("event_age"),
        "LRU": rows("capacity", policy="LRU"),
        "FIFO": rows("capacity", policy="FIFO"),
    }


def _curves(tables: Tables, trace: str) -> dict[str, list[tuple[float, float]]]:
    series = _series(tables, trace)
    return {
        name: [(row["mean_blocks"], row["hit_fraction"]) for row in series[name]]
        for name in ("One timeout", "Selected", "Group", "LRU", "FIFO")
    }


def _show_test_utility(tables: Tables, trace: str) -> None:
    priced = {name: rows for name, rows in _series(tables, trace).items() if "price" in rows[0]}
    console.print_table(
        ["λ", *priced],
        [
            [f"{rows[0]['price']:g}", *(f"{row['test_utility_per_block']:.5f}" for row in rows)]
            for rows in zip(*priced.values(), strict=True)
        ],
        title=f"{trace}: utility per lookup on the test window",
    )
