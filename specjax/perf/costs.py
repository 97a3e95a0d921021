"""What a round costs at any load, budget and context, from a few timed ones.

A round is the target's pass plus an overhead. The pass is a rising, piecewise linear function of
the tokens verified, plus attention in proportion to the context. The overhead, drafting and the
rest, is what each drafter's timed rounds take beyond that, interpolated over loads and budgets.
"""

import dataclasses
import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize
from numpy.typing import ArrayLike

from specjax.io.documents import Format, Json, as_json
from specjax.io.errors import require

FORMAT = Format("specjax-timings", 1)
PLAIN, OURS = "none", "specjax"


@dataclasses.dataclass(frozen=True)
class Step:
    """One timed round of a full batch."""

    drafter: str
    budget: int
    concurrency: int
    round_ms: float
    context: float = 0  # Tokens in a request's KV cache.
    tokens: float | None = None  # Verified in the round, if fewer than concurrency × budget.
    draft_ms: float | None = None
    verify_ms: float | None = None
    acceptance_length: float | None = None  # As an engine counted it.
    method: str | None = None  # vLLM's name for the kind of drafter.


@dataclasses.dataclass(frozen=True)
class Pass:
    """The target alone, on `tokens` new tokens of `rows` requests."""

    rows: float
    tokens: float
    context: float
    ms: float


@dataclasses.dataclass(frozen=True)
class Prefill:
    tokens: float
    ms: float


@dataclasses.dataclass(frozen=True)
class MeasuredSpeed:
    """Whole requests as `eval` timed them, prefill included: what a plan reads of its rows."""

    drafter: str
    prompt_set: str
    budget: int | str | None
    concurrency: int
    tokens_per_second: float
    speedup: float | None = None  # None if plain decoding was not timed beside it.
    speedup_interval: tuple[float, float] | None = None
    acceptance_length: float | None = None
    min_confidence: float | None = None

    def __post_init__(self) -> None:
        figures = (self.concurrency, self.tokens_per_second, self.speedup, self.acceptance_length)
        require(
            all(x is None or 0 < x < np.inf for x in (*figures, *(self.speedup_interval or ()))),
            "Its concurrency, speed, speed-up and acceptance length must be positive numbers.",
        )


@dataclasses.dataclass(frozen=True)
class Timings:
    steps: tuple[Step, ...] = ()
    passes: tuple[Pass, ...] = ()  # Without them, plain decoding's steps stand in.
    prefills: tuple[Prefill, ...] = ()  # Without them, prefill is free or part of the steps.
    engine: str | None = None
    target: str | None = None
    padded: bool = False  # Empty rows and drafts that were cut cost as much as live ones.
    # These come from the result that holds the timings, and are not stored a second time.
    measured: tuple[MeasuredSpeed, ...] = ()
    temperatures: str | None = None  # TARGET|DRAFT
    adapter: bool = False  # Whether the target has a LoRA adapter.

    def to_json(self) -> Json:
        beside = {"measured", "temperatures", "adapter"}
        return FORMAT.stamp(as_json(self, exclude_none=True, exclude=beside))


def join(parts: Sequence[Timings]) -> Timings:
    shared: Json = {name: any(getattr(p, name) for p in parts) for name in ("padded", "adapter")}
    for name in ("engine", "target", "temperatures"):
        values = sorted({getattr(part, name) for part in parts} - {None})
        noun = "pair of temperatures" if name == "temperatures" else name
        require(len(values) < 2, f"The timings are of more than one {noun}: {', '.join(values)}.")
        shared[name] = values[0] if values else None
    for name in ("steps", "passes", "prefills", "measured"):
        shared[name] = tuple(row for part in parts for row in getattr(part, name))
    return Timings(**shared)


class RequestRounds(NamedTuple):
    """What one request asked of the engine."""

    prompt: int
    lengths: Sequence[int]  # Tokens that each round added.
    widths: Sequence[int]  # Tokens that each round verified.
    cached: int = 0  # Of the prompt, the tokens that were not run again.


class Work(NamedTuple):
    """The same, on average."""

    prompt: float
    tokens: float
    rounds: float
    width: float
    spread: float  # The width's standard deviation between rounds.
    context: float


def _fit(features: np.ndarray, ms: Sequence[float]) -> np.ndarray:
    """Non-negative coefficients with the least relative error."""
    relative = features / np.array(ms)[:, None]
    scale = relative.max(0).clip(1e-12)
    return scipy.optimize.nnls(relative / scale, np.ones(len(ms)), maxiter=10_000)[0] / scale


def _line(points: Iterable[tuple[float, float]], x: ArrayLike) -> np.ndarray:
    """Through the mean at each abscissa: level before the first, never falling after the last."""
    given, values = np.transpose(list(points))
    xs = np.unique(given)
    ys = np.array([values[given == knot].mean() for knot in xs])
    slope = max(0, (ys[-1] - ys[-2]) / (xs[-1] - xs[-2])) if len(xs) > 1 else 0
    return np.interp(np.asarray(x), xs, ys) + slope * np.maximum(np.subtract(x, xs[-1]), 0)


def convex(pass_ms: np.ndarray) -> np.ndarray:
    """Times by the tokens verified, without the steps that tiles leave, so no price falls."""
    prices = scipy.optimize.isotonic_regression(np.diff(pass_ms)).x.clip(0)
    return pass_ms[0] + np.append(0, prices.cumsum())


class CostModel:
    def __init__(self, timings: Timings) -> None:
        self.timings = timings
        plain = [step for step in timings.steps if step.drafter == PLAIN]
        require(bool(plain), f"The timings lack plain decoding: drafter {PLAIN}, budget 1.")
        passes = timings.passes or [
            Pass(step.concurrency, step.concurrency, step.context, step.round_ms) for step in plain
        ]
        rows, tokens, context, ms = np.transpose([dataclasses.astuple(p) for p in passes])
        self._knots = np.unique(tokens)
        # Attention can be told from the rest only where a size was timed at two contexts.
        self._attends = any(
            max(same := context[tokens == knot]) > 1.3 * min(same) > 0 for knot in self._knots
        )
        self._verify = _fit(self._features(rows, tokens, context), ms)
        sizes = np.array([prefill.tokens for prefill in timings.prefills])
        self._powers = np.array([1, 0, 2][: len(set(sizes))], int)
        self._prefill = np.zeros(0)
        if timings.prefills:
            self._prefill = _fit(sizes[:, None] ** self._powers, [p.ms for p in timings.prefills])
        self._overheads: dict[tuple[str, int], list[tuple[float, float]]] = {}
        for step in timings.steps:
            points = self._overheads.setdefault((step.drafter, step.budget), [])
            points.append((step.concurrency, self._overhead(step)))

    def _features(self, rows: ArrayLike, tokens: ArrayLike, context: ArrayLike) -> np.ndarray:
        rows, tokens, context = np.broadcast_arrays(rows, tokens, context)
        spans = np.append(np.diff(self._knots)[:-1], np.inf)[: len(self._knots) - 1]
        pieces = np.clip(tokens[..., None] - self._knots[:-1], 0, spans)
        seen = context * self._attends
        return np.concatenate([np.stack([rows > 0, rows * seen, tokens * seen], -1), pieces], -1)

    def verify_ms(self, rows: ArrayLike, tokens: ArrayLike, context: ArrayLike) -> np.ndarray:
        return self._features(rows, tokens, context) @ self._verify

    def prefill_ms(self, tokens: float, cached: float = 0) -> float:
        """The tokens after a cached prefix still attend over it."""
        saved = cached**self._powers * (self._powers > 0)
        return float((tokens**self._powers - saved) @ self._prefill)

    def budgets(self, drafter: str) -> list[int]:
        """Those at which it was timed."""
        return sorted(budget for name, budget in self._overheads if name == drafter)

    def _overhead(self, step: Step) -> float:
        if step.verify_ms is not None:  # Timed in turns with the round, so drift cancels.
            return max(step.round_ms - step.verify_ms, step.draft_ms or 0)
        tokens = step.tokens or step.concurrency * step.budget
        return step.round_ms - float(self.verify_ms(step.concurrency, tokens, step.context))

    def overhead_ms(self, drafter: str, budget: int, rows: ArrayLike) -> np.ndarray:
        """A budget outside the timed ones pays what the nearest does."""
        timed = self.budgets(drafter)
        lines = [_line(self._overheads[drafter, own], rows) for own in timed]
        shares = [np.interp(budget, timed, one) for one in np.eye(len(timed))]
        return np.tensordot(shares, lines, 1)

    def round_ms(
        self, drafter: str, budget: int, rows: ArrayLike, tokens: ArrayLike, context: ArrayLike
    ) -> np.ndarray:
        if self.timings.padded:
            tokens = np.multiply(rows, budget)
        return self.verify_ms(rows, tokens, context) + self.overhead_ms(drafter, budget, rows)

    def mean_round_ms(self, drafter: str, budget: int, load: ArrayLike, work: Work) -> np.ndarray:
        """Cost is not linear in tokens, so it is taken a deviation to each side of their mean."""
        mean, deviation = np.multiply(load, work.width), np.sqrt(load) * work.spread
        sides = (mean - deviation, mean + deviation)
        return np.mean([self.round_ms(drafter, budget, load, x, work.context) for x in sides], 0)

    def throughput(self, drafter: str, budget: int, load: ArrayLike, work: Work) -> np.ndarray:
        """Tokens a second, with `load` requests running at all times."""
        ms = self.mean_round_ms(drafter, budget, load, work)
        return 1e3 * work.tokens / (self.prefill_ms(work.prompt) + work.rounds * ms / load)

    def seconds(
        self, drafter: str, budget: int, concurrency: int, requests: Sequence[RequestRounds]
    ) -> float:
        """To finish `requests` in order, as our scheduler would: refilling rows, then draining."""
        free = [0] * concurrency
        rows, tokens, context = np.zeros((3, sum(len(request.lengths) for request in requests)))
        for prompt, lengths, widths, _ in requests:
            rounds = slice(free[0], free[0] + len(lengths))
            heapq.heapreplace(free, rounds.stop)
            rows[rounds] += 1
            tokens[rounds] += widths
            context[rounds] += prompt + np.cumsum(lengths) - lengths
        live = rows > 0
        paid = np.full(live.sum(), concurrency) if self.timings.padded else rows[live]
        ms = self.round_ms(drafter, budget, paid, tokens[live], context[live] / rows[live])
        prefill_ms = sum(self.prefill_ms(own.prompt, own.cached) for own in requests)
        return float(ms.sum() + prefill_ms) / 1e3
