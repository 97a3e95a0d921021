"""Runs the paper's evaluation, as `retention benchmark` does, and times the solvers on its problem.

    python benchmarks/retention_paper.py --traces=FOLDER

The solvers get the conversation trace's training window, grouped by `group_depth`.
"""

import dataclasses
import statistics
import tempfile
import timeit
from functools import partial
from pathlib import Path

from reporting import Reported, report
from specjax_launch import cli

import retention
from retention import paper
from retention.assignment import learn
from retention.settings import Policy, Solver
from retention.solve import grids
from retention.solve.problem import Grid, Problem
from retention.traces.trace import Trace, spans
from specjax.io.documents import Json
from specjax.io.options import required

POLICIES: tuple[Policy, ...] = ("unrestricted", "ordered")
GRIDS: dict[str, Grid] = {"grid": grids.PAPER, "exact": "exact"}


@dataclasses.dataclass(frozen=True)
class Options(Reported):
    traces: str = required("The folder that holds the Mooncake traces.")


def time_solvers(train: Trace, grid: Grid, policy: Policy) -> Json:
    """Medians in seconds, which leave out a first run that compiles or imports."""

    def prepare() -> Problem:
        problem = Problem(train, learn("group_depth", train), grid)
        problem.closure(policy)
        return problem

    def solving(solver: Solver) -> float:
        solves = (partial(problem.solve, price, policy, solver) for price in paper.PRICES)
        return statistics.median(timeit.timeit(solve, number=1) for solve in solves)

    problem = prepare()
    return {
        "nodes": len(problem.closure(policy)),
        "preparation": statistics.median(timeit.repeat(prepare, number=1, repeat=5)),
        "mincut": solving("mincut"),
        "highs": solving("highs"),
    }


def main(options: Options) -> None:
    with tempfile.TemporaryDirectory() as folder:
        evaluation = retention.reproduce_paper(traces=options.traces, output=folder)
    trace = retention.read_trace(paper.locate("conversation", Path(options.traces)))
    train = trace.window(*spans(trace, "40,20,40")["train"])
    found = vars(evaluation.summary) | {
        "curves": evaluation.curves(),
        "lookups": train.lookups,
        "solvers": [
            {"timeouts": name, "policy": policy} | time_solvers(train, grid, policy)
            for name, grid in GRIDS.items()
            for policy in POLICIES
        ],
    }
    report(options, "retention-paper", found)


if __name__ == "__main__":
    cli.script(Options, main)
