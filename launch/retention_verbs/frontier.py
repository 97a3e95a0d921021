"""Finds the best profile at every price: the exact frontier of hits against memory.

Both the unrestricted and the ordered frontier are found, unless --policy names one. Each point is
the optimum on training time from its price up to the price of the point before. For a budget or a
hit rate, the best single profile is set beside the bound that mixing two points gives.
"""

import dataclasses
import typing
from typing import TYPE_CHECKING, Any

from retention.quantities import GIB, SECOND
from retention.settings import Family, Goal, Policy, as_json
from specjax.io.documents import Format, provenance
from specjax.io.options import option
from specjax.io.spreadsheets import write_csv

from .. import console
from . import _views
from ._logs import Log

if TYPE_CHECKING:
    from retention.solve.envelope import Frontier
    from retention.solve.problem import Point, Problem
    from retention.traces.trace import Trace

_FORMAT = Format("retention frontier", 1)
_SHOWN = 16

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Options:
    log: Log
    family: Family
    memory_gib: float | None = option(None, "A budget of mean memory, in GiB.")
    mean_blocks: float | None = option(None, "A budget of mean memory, in blocks.")
    hit_rate: float | None = option(None, "The share of lookups to hit, with the least memory.")
    time_limit: float = option(Goal.time_limit, "Seconds that HiGHS may spend on either.")
    split: str | None = option(None, "Percentages for training, validation and test, or none.")
    output: str | None = option(None, "Writes every point, with its timeouts, to this CSV file.")
    plot: str | None = option(None, "Draws the frontier in this PNG, SVG or PDF file.")
    json: bool = option(False, "Prints every point as JSON.")


def run(options: Options) -> None:
    from retention.solve import goals
    from retention.solve.envelope import trace_out
    from retention.solve.recipes import Recipe
    from retention.traces.trace import spans

    asked = {name: getattr(options, name) for name in ("memory_gib", "mean_blocks", "hit_rate")}
    goal = Goal(**asked, time_limit=options.time_limit)
    trace, family = options.log.read(), options.family
    cuts = spans(trace, options.split)
    problem = Recipe.of(family, family.grouping or "history").problem(trace.window(*cuts["train"]))
    test = trace.window(*cuts["test"]) if "test" in cuts else None

    frontiers, singles = {}, {}
    for policy in [family.policy] if family.policy else typing.get_args(Policy):
        frontiers[policy] = _rows(problem, trace_out(problem, policy), test)
        if goals.stated_price(goal, trace.source) is None:
            answer = goals.meet(goal, problem, policy)
            problem.audit(answer.point)
            singles[policy] = _row(problem, answer.point, float(answer.price)) | answer.to_json()

    names = problem.grouping.names
    if options.output:
        write_csv(options.output, [_flat(p, row, names) for p in frontiers for row in frontiers[p]])
    if options.plot:
        from retention import plots

        curves = {p: [(r["mean_blocks"], r["hit_rate"]) for r in frontiers[p]] for p in frontiers}
        figure = plots.hits_against_memory({"Training time": curves}, trace.source.block_bytes)
        plots.save(figure, options.plot)
    if options.json:
        found = {"groups": names, "frontiers": frontiers, "best_single": singles}
        context = {
            "trace": trace.to_json(),
            "settings": as_json(family) | asked | {"split": options.split},
        }
        console.print_json(_FORMAT.stamp(found | context | provenance("ortools", "highspy")))
    else:
        _views.say(_views.about(trace))
        for policy, rows in frontiers.items():
            _show(f"{problem.grouping.title}, {policy}", rows, singles.get(policy))


def _row(problem: "Problem", point: "Point", price: float) -> Row:
    window = problem.window
    blocks = float(point.block_seconds * SECOND / max(window.horizon, 1))
    size = window.source.block_bytes
    return {
        "price": price,
        "hits": float(point.reward),
        "hit_rate": float(point.reward / problem.all_rewards),
        "block_seconds": float(point.block_seconds),
        "mean_blocks": blocks,
        **({"mean_gib": blocks * size / GIB} if size else {}),
        "timeouts": [time / SECOND for time in point.timeouts],
    }


def _rows(problem: "Problem", front: "Frontier", test: "Trace | None") -> list[Row]:
    """Every point. A sample of them is also audited, and replayed on the test window."""
    from retention.profile import Profile
    from retention.simulate.evaluation import score

    rows, sample = [], set(front.sample(_SHOWN))
    for point, price in zip(front.points, front.prices, strict=True):
        row = _row(problem, point, float(price)) | {"exact_price": str(price)}
        if point in sample:
            problem.audit(point)
            row["replayed"] = True
            if test is not None:
                held = score(test, Profile(front.grouping, point.timeouts))
                row |= {"test_hit_rate": held.hit_rate, "test_mean_blocks": held.mean_blocks}
        rows.append(row)
    return rows


def _flat(policy: str, row: Row, names: list[str]) -> Row:
    figures = {key: value for key, value in row.items() if key not in ("timeouts", "exact_price")}
    return {"policy": policy} | figures | dict(zip(names, row["timeouts"], strict=True))


def _show(title: str, rows: list[Row], single: Row | None) -> None:
    formats = {
        "price": ("From λ", "{:.4g}".format),
        "hit_rate": ("Hit rate", "{:.2%}".format),
        "mean_blocks": ("Mean blocks", _views.amount),
        "mean_gib": ("Mean GiB", _views.amount),
        "test_hit_rate": ("Test hit rate", "{:.2%}".format),
        "test_mean_blocks": ("Test mean blocks", _views.amount),
    }
    shown = [row for row in rows if row.get("replayed")]
    keys = [key for key in formats if key in rows[-1]]
    console.print_table(
        [formats[key][0] for key in keys],
        [[formats[key][1](row[key]) for key in keys] for row in shown],
        title=f"{title}: {len(shown)} of {len(rows)} points (--output writes all)",
        labels=0,
    )
    if single:
        bound = single["mixture"]
        _views.say(
            [
                f"Best single profile: {single['hits']:,.0f} hits ({single['hit_rate']:.2%}) for "
                f"{single['block_seconds']:,.0f} block-seconds; "
                f"integer gap {single['integer_gap']:.3g}.",
                f"Mixture bound: {bound['hits']:,.1f} hits for {bound['block_seconds']:,.0f} "
                f"block-seconds, at λ = {single['price']:.4g}.",
            ]
        )
