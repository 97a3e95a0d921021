"""The whole evaluation of arXiv 2610.02766 (sections 10 and 11), as tables of rows."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

from retention.assignment import assign, learn
from retention.quantities import MINUTE, SECOND
from retention.settings import Kind, Policy
from retention.simulate.outcome import Outcome, gain
from retention.simulate.simulator import Cache, simulate
from retention.solve import grids
from retention.solve.envelope import trace_out
from retention.solve.problem import Point, Problem
from retention.traces.trace import Trace, spans
from specjax.io.downloads import check_digest, download

Row = dict[str, Any]

ORIGIN = (
    "https://raw.githubusercontent.com/kvcache-ai/Mooncake/"
    "621e36ba9eaf400d66d36ea4e56a5928bb8d2a2c/FAST25-release/traces"
)
DIGESTS = {
    "conversation": "b8cbb061a85206d729d91cdc2981f43c9e0d99209dce588d3af5f7934408b9df",
    "toolagent": "48a2db1a13d3bc05e6330140c64f604ba366df20d3c9e128b5c35a01c1fa5f71",
    "synthetic": "bd070915a98fc0ed264d7cfef2ce746002eb3076a695ec31ba2674c0111ec131",
}
PRICES = tuple(Fraction(n, 10_000) for n in (0, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000))
KINDS: tuple[Kind, ...] = ("global", "group", "depth", "group_depth")
CASES = len(DIGESTS) * len(KINDS) * len(PRICES)

_POLICIES: tuple[Policy, ...] = ("unrestricted", "ordered")
_CAPACITIES = (256, 1024, 4096, 16384)
_SEED = 20260923


def locate(name: str, folder: Path, origin: str | None = None) -> Path:
    """The published trace `name` in `folder`, fetched from `origin` first if that is given."""
    file = f"{name}_trace.jsonl"
    path = next((p for p in (folder / file, folder / f"{file}.gz") if p.exists()), folder / file)
    if origin:
        return download(f"{origin}/{file}", DIGESTS[name], path, "Give --traces a folder with it.")
    check_digest(path, DIGESTS[name], path)
    return path


class _Fit:
    """One grouping on one trace: fitted on training time, replayed from cold on the rest."""

    def __init__(self, trace: Trace, kind: Kind, exact: bool = False) -> None:
        self.windows = {
            name: trace.window(*span) for name, span in spans(trace, "40,20,40").items()
        }
        train = self.windows["train"]
        self.problem = Problem(train, learn(kind, train), "exact" if exact else grids.PAPER)
        self.best = functools.cache(self._best)
        self.replay = functools.cache(self._replay)

    def _best(self, price: Fraction, policy: Policy = "ordered") -> Point:
        point = self.problem.solve(price, policy)
        self.problem.audit(point)
        return point

    def _replay(self, point: Point, name: str = "test") -> Outcome:
        window = self.windows[name]
        groups = assign(self.problem.grouping, window)
        return simulate(window, point.timeouts, groups, stretch=MINUTE)

    def columns(self, point: Point, price: Fraction) -> Row:
        return {
            "train_utility": float(point.utility(price)),
            "train_hits": int(point.reward),
            "train_block_seconds": float(point.block_seconds),
            "validation_utility_per_block": self.replay(point, "validation").utility_per_lookup(
                price
            ),
            **_test_columns(self.replay(point), price),
        }


def _test_columns(outcome: Outcome, price: Fraction | None = None) -> Row:
    return {
        "test_hits": outcome.hits,
        "test_raw_hits": outcome.raw_hits,
        "test_block_seconds": float(outcome.block_seconds),
        "test_peak_blocks": int(outcome.peak_blocks),
        "hit_fraction": outcome.hit_rate,
        "mean_blocks": outcome.mean_blocks,
    } | ({} if price is None else {"test_utility_per_block": outcome.utility_per_lookup(price)})


@dataclasses.dataclass
class _Study:
    """Each public method yields the rows of the table of that name."""

    trace: Trace

    def __post_init__(self) -> None:
        self.fits = {kind: _Fit(self.trace, kind) for kind in KINDS}

    def _cases(self) -> Iterator[tuple[Kind, Fraction, Policy, Row]]:
        for kind in KINDS:
            for price in PRICES:
                for policy in _POLICIES:
                    yield (
                        kind,
                        price,
                        policy,
                        {"grouping": kind, "price": float(price), "policy": policy},
                    )

    def _selected(self, price: Fraction) -> Kind:
        def validation(kind: Kind) -> Fraction:
            fit = self.fits[kind]
            return fit.replay(fit.best(price), "validation").utility(price)

        return "group_depth" if validation("group_depth") > validation("depth") else "depth"

    def grid(self) -> Iterator[Row]:
        for kind, price, policy, case in self._cases():
            fit = self.fits[kind]
            bound = float(fit.problem.independent(price).utility(price))
            yield case | {"independent_bound": bound} | fit.columns(fit.best(price, policy), price)

    def event_age(self) -> Iterator[Row]:
        fit = _Fit(self.trace, "group_depth", exact=True)
        for price in PRICES:
            case = {"grouping": "group_depth", "price": float(price)}
            yield case | fit.columns(fit.best(price, "unrestricted"), price)

    def selected(self) -> Iterator[Row]:
        for price in PRICES:
            fit = self.fits[kind := self._selected(price)]
            yield {"grouping": kind, "price": float(price)} | fit.columns(fit.best(price), price)

    def independent(self) -> Iterator[Row]:
        fit = self.fits["group_depth"]
        for price in PRICES:
            outcome = fit.replay(fit.problem.independent(price))
            yield {"grouping": "group_depth", "price": float(price)} | _test_columns(outcome, price)

    def capacity(self) -> Iterator[Row]:
        test = self.fits["global"].windows["test"]
        for capacity in _CAPACITIES:
            for cache in (Cache(capacity, "lru", False), Cache(capacity, "fifo", False)):
                case = {"policy": cache.eviction.upper(), "capacity_blocks": capacity}
                yield case | _test_columns(simulate(test, cache=cache))
        yield {"policy": "unbounded", "capacity_blocks": None} | _test_columns(simulate(test))

    def contrasts(self) -> Iterator[Row]:
        for price in PRICES:
            selected = self._selected(price)
            tests = {kind: fit.replay(fit.best(price)) for kind, fit in self.fits.items()}
            for comparator in KINDS[:2]:
                lead = gain([tests[selected]], [tests[comparator]], price, _SEED)
                yield {
                    "price": float(price),
                    "selected": selected,
                    "comparator": comparator,
                    "difference": lead.mean,
                    "bootstrap_low": lead.low,
                    "bootstrap_high": lead.high,
                }

    def sensitivity(self) -> Iterator[Row]:
        """The change in test utility when every timestamp is floored to a whole second."""
        coarse = _Study(self.trace.floored(SECOND))
        for kind, price, policy, case in self._cases():
            native, floored = (
                fit.replay(fit.best(price, policy)).utility_per_lookup(price)
                for fit in (self.fits[kind], coarse.fits[kind])
            )
            yield case | {"native": native, "one_second": floored, "change": floored - native}

    def frontier(self) -> Iterator[Row]:
        """The ordered envelopes on training time."""
        for kind, fit in self.fits.items():
            front = trace_out(fit.problem, "ordered")
            for point, price in zip(front.points, front.prices, strict=True):
                yield {
                    "grouping": kind,
                    "price": float(price),
                    "train_hits": int(point.reward),
                    "train_block_seconds": float(point.block_seconds),
                }


TABLES = (
    "grid",
    "event_age",
    "selected",
    "independent",
    "capacity",
    "contrasts",
    "sensitivity",
    "frontier",
)


def evaluate(name: str, trace: Trace) -> dict[str, list[Row]]:
    study = _Study(trace)
    return {table: [{"trace": name} | row for row in getattr(study, table)()] for table in TABLES}


@dataclasses.dataclass(frozen=True)
class Summary:
    """The paper's headline, counted over the cases that ran."""

    cases: int
    cases_in_paper: int
    ordered_equal_cases: int
    max_gap: float
    one_second_max_test_utility_change: dict[str, float]  # By trace.


def summarise(tables: Mapping[str, list[Row]]) -> Summary:
    free, ordered = ([row for row in tables["grid"] if row["policy"] == p] for p in _POLICIES)
    gaps = [a["train_utility"] - b["train_utility"] for a, b in zip(free, ordered, strict=True)]
    changes: dict[str, float] = {}
    for row in tables["sensitivity"]:
        changes[row["trace"]] = max(changes.get(row["trace"], 0), abs(row["change"]))
    return Summary(len(gaps), CASES, sum(gap < 1e-7 for gap in gaps), max(gaps), changes)
