"""Frontiers as tables: every point, a sample of them replayed, and the best profile for a goal."""

import dataclasses
import typing
from fractions import Fraction
from typing import Any

from retention.groupings import Grouping
from retention.profile import Profile
from retention.quantities import GIB, SECOND
from retention.settings import FrontierSettings, Policy, as_flags
from retention.simulate.evaluation import score
from retention.simulate.outcome import Outcome, all_rewards
from retention.solve import goals
from retention.solve.envelope import trace_out
from retention.solve.problem import Point, Problem
from retention.solve.recipes import Recipe
from retention.traces.trace import Trace, spans
from specjax.io.documents import Format, provenance
from specjax.io.files import PathLike
from specjax.io.keywords import as_keywords, checked
from specjax.io.spreadsheets import write_csv

_FORMAT = Format("retention frontier", 1)
_REPLAYED = 16


@dataclasses.dataclass(frozen=True)
class FrontierRow:
    """An optimum on training time, from its price up to the price of the row before."""

    point: Point
    price: Fraction
    hit_rate: float
    mean_blocks: float
    mean_gib: float | None
    replayed: bool = False  # Audited on training time.
    test: Outcome | None = None

    @property
    def timeouts(self) -> list[float]:
        return [time / SECOND for time in self.point.timeouts]

    def figures(self) -> dict[str, Any]:
        found = {
            "price": float(self.price),
            "hits": float(self.point.reward),
            "hit_rate": self.hit_rate,
            "block_seconds": float(self.point.block_seconds),
            "mean_blocks": self.mean_blocks,
            "mean_gib": self.mean_gib,
            "replayed": self.replayed or None,
            "test_hit_rate": self.test and self.test.hit_rate,
            "test_mean_blocks": self.test and self.test.mean_blocks,
        }
        return {name: figure for name, figure in found.items() if figure is not None}

    def to_json(self) -> dict[str, Any]:
        return self.figures() | {"timeouts": self.timeouts, "exact_price": str(self.price)}


@dataclasses.dataclass(frozen=True)
class FrontierTables:
    trace: Trace
    settings: FrontierSettings
    grouping: Grouping
    rows: dict[Policy, list[FrontierRow]]
    best_single: dict[Policy, tuple[FrontierRow, goals.Answer]]  # For a budget or a hit rate.

    def to_json(self) -> dict[str, Any]:
        return _FORMAT.stamp(
            {
                "groups": self.grouping.names,
                "frontiers": {
                    policy: [row.to_json() for row in rows] for policy, rows in self.rows.items()
                },
                "best_single": {
                    policy: row.to_json() | answer.to_json()
                    for policy, (row, answer) in self.best_single.items()
                },
                "trace": self.trace.to_json(),
                "settings": as_flags(self.settings),
                **provenance("ortools", "highspy"),
            }
        )

    def save_csv(self, path: PathLike) -> None:
        names = self.grouping.names
        lines = [
            {"policy": policy} | row.figures() | dict(zip(names, row.timeouts, strict=True))
            for policy, rows in self.rows.items()
            for row in rows
        ]
        write_csv(path, lines)


@as_keywords("settings")
@checked
def tabulate_frontiers(trace: Trace, *, settings: FrontierSettings) -> FrontierTables:
    """The unrestricted and the ordered frontier of training time, unless `policy` names one."""
    cuts, goal = spans(trace, settings.split), settings.goal()
    train = trace.window(*cuts["train"])
    test = trace.window(*cuts["test"]) if "test" in cuts else None
    problem = Recipe.of(settings, settings.grouping or "history").problem(train)
    everything, size = all_rewards(train), trace.source.block_bytes

    def row(point: Point, price: Fraction) -> FrontierRow:
        blocks = float(point.block_seconds * SECOND / max(train.horizon, 1))
        gib = blocks * size / GIB if size else None
        return FrontierRow(point, price, float(point.reward / everything), blocks, gib)

    rows, best_single = {}, {}
    for policy in [settings.policy] if settings.policy else typing.get_args(Policy):
        front = trace_out(problem, policy)
        sample = set(front.sample(_REPLAYED))
        rows[policy] = [
            _replayed(each, problem, test) if each.point in sample else each
            for each in map(row, front.points, front.prices)
        ]
        if goal.is_stated:
            answer = goals.meet(goal, problem, policy)
            problem.audit(answer.point)
            best_single[policy] = row(answer.point, answer.price), answer
    return FrontierTables(trace, settings, problem.grouping, rows, best_single)


def _replayed(row: FrontierRow, problem: Problem, test: Trace | None) -> FrontierRow:
    problem.audit(row.point)
    held = score(test, Profile(problem.grouping, row.point.timeouts)) if test else None
    return dataclasses.replace(row, replayed=True, test=held)
