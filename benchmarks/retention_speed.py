"""Times each step of the optimiser on the Mooncake conversation trace, with `group_depth`.

python benchmarks/retention_speed.py FOLDER_WITH_THE_MOONCAKE_TRACES
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from retention import paper
from retention.assignment import learn
from retention.quantities import SECOND
from retention.settings import Policy
from retention.solve import grids
from retention.solve.ordered import best_ordered
from retention.solve.problem import Grid, Problem
from retention.traces.reading import read_trace
from retention.traces.trace import Trace, spans
from specjax.io.documents import provenance

POLICIES: tuple[Policy, ...] = ("unrestricted", "ordered")
GRIDS: dict[str, Grid] = {"grid": grids.PAPER, "exact": "exact"}


def seconds(call: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def median_ms(call: Callable[..., Any], *arguments: Any) -> float:
    """Of five runs, after one that compiles or loads."""
    return 1000 * statistics.median([seconds(call, *arguments) for _ in range(6)][1:])


def prepare(train: Trace, grid: Grid, policy: Policy) -> Problem:
    problem = Problem(train, learn("group_depth", train), grid)
    problem.closure(policy)
    return problem


def time_solvers(train: Trace) -> None:
    print("\n| timeouts | policy | nodes | preparation, ms | default solver, ms | HiGHS, ms |")
    for name, grid in GRIDS.items():
        for policy in POLICIES:
            problem, medians = prepare(train, grid, policy), []
            for solver in ("mincut", "highs"):  # The median over the paper's ten prices.
                times = [seconds(problem.solve, price, policy, solver) for price in paper.PRICES]
                medians.append(f"{1000 * statistics.median(times):.1f}")
            nodes, ready = len(problem.closure(policy)), median_ms(prepare, train, grid, policy)
            print(f"| {name} | {policy} | {nodes:,} | {ready:.1f} | {' | '.join(medians)} |")


def time_ordered(train: Trace) -> None:
    print("\n| timeouts in the grid | ordered programme, ms | ns for each group and timeout |")
    for size in (100, 1000, 10_000, 100_000):
        problem = prepare(train, np.arange(1, size + 1) * (900 * SECOND // size), "ordered")
        tables = problem.tables("ordered")
        weights = problem.closure("ordered").weights(tables.rate(paper.PRICES[3]))
        taken = median_ms(best_ordered, tables, weights, problem.grouping.parents)
        print(f"| {size:,} | {taken:.1f} | {1e6 * taken / len(weights):.0f} |")


def time_commands(folder: Path, trace: Path) -> None:
    def run(*arguments: str) -> None:
        command = Path(sys.executable).with_name("retention")
        subprocess.run([command, *arguments], check=True, capture_output=True)

    papers = ["--grouping=group_depth", "--policy=unrestricted", "--timeouts=grid"]
    print("\n| command | seconds, on a second run |")
    with tempfile.TemporaryDirectory() as output:
        for title, arguments in {
            "optimize, group_depth": ["optimize", f"--trace={trace}", *papers],
            "optimize, the default policy": ["optimize", f"--trace={trace}"],
            "benchmark": ["benchmark", f"--traces={folder}", f"--output={output}"],
        }.items():
            run(*arguments)
            print(f"| {title} | {seconds(run, *arguments):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path)
    folder = parser.parse_args().traces
    path = paper.locate("conversation", folder)
    trace = read_trace(path)
    train = trace.window(*spans(trace, "40,20,40")["train"])
    print(provenance("numba", "ortools", "cvxpy", "highspy"))
    time_solvers(train)
    time_ordered(train)
    time_commands(folder, path)


if __name__ == "__main__":
    main()
