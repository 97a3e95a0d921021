"""Runs the whole evaluation of arXiv 2610.02766, and writes its tables and curves.

It fetches the three Mooncake traces (8.6 MB, checked by digest), unless --traces holds them.
"""

import dataclasses
from typing import TYPE_CHECKING

import retention
from retention.settings import Reproducing
from specjax.io.options import option

from .. import console
from . import _views

if TYPE_CHECKING:
    from retention.reproduction import Tables


@dataclasses.dataclass(frozen=True)
class Options:
    reproducing: Reproducing
    json: bool = option(False, "Prints the summary as JSON.")


def run(options: Options) -> None:
    with console.progress() as progress:
        found = retention.reproduce_paper(options=options.reproducing, progress=progress)
    if options.json:
        console.print_json(found.to_json())
        return
    for name in found.traces:
        _show_test_utility(found.series(name), name)
    summary = found.summary
    absent = f" Missing: {', '.join(found.missing)}." if found.missing else ""
    _views.say(
        [
            f"Ran {summary.cases} of the paper's {summary.cases_in_paper} cases.{absent} The "
            f"ordered optimum equals the unrestricted one in {summary.ordered_equal_cases} of "
            "them.",
            f"Wrote the tables and curves to {options.reproducing.output}.",
        ]
    )


def _show_test_utility(series: "Tables", trace: str) -> None:
    priced = {name: rows for name, rows in series.items() if "price" in rows[0]}
    console.print_table(
        ["λ", *priced],
        [
            [f"{rows[0]['price']:g}", *(f"{row['test_utility_per_block']:.5f}" for row in rows)]
            for rows in zip(*priced.values(), strict=True)
        ],
        title=f"{trace}: utility per lookup on the test window",
    )
