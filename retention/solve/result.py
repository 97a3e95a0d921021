"""What `optimize` found, as records, as JSON and as plain advice."""

import dataclasses
from fractions import Fraction
from typing import Any, Literal

from retention.profile import Profile
from retention.quantities import SECOND, duration
from retention.settings import Settings, as_json
from retention.simulate.evaluation import Lru
from retention.simulate.outcome import Gain, Outcome
from retention.solve.goals import Answer
from retention.solve.problem import Bounds
from retention.solve.recipes import Recipe
from retention.solve.selection import Trial
from retention.traces.trace import Spans, Trace
from specjax.io.documents import Format, provenance

_FORMAT = Format("retention result", 1)

Recommendation = Literal["timeouts", "one_timeout", "lru", "nothing"]


@dataclasses.dataclass(frozen=True)
class Certificate:
    """What is proved about the profile on the time that it was fitted to."""

    utility: Fraction  # The profile's, by replay.
    optimum: Fraction  # The best in its class at this price, with no further constraint.
    bounds: Bounds
    nodes: int
    arcs: int

    @property
    def optimal(self) -> bool:
        """False only if shrinking, a margin or a constraint moved the profile off the optimum."""
        return self.utility == self.optimum

    def to_json(self) -> dict[str, Any]:
        return {
            "optimal": self.optimal,
            "utility": float(self.utility),
            "optimum": float(self.optimum),
            **self.bounds.to_json(),
            "nodes": self.nodes,
            "arcs": self.arcs,
        }


@dataclasses.dataclass(frozen=True)
class Result:
    """Comparisons are made on the window `judged_on`: the last that exists."""

    trace: Trace
    settings: Settings
    spans: Spans
    fitted_until: int  # The profile has seen no request after this time.
    recipe: Recipe
    trials: list[Trial]
    answer: Answer
    profile: Profile
    certificate: Certificate
    windows: dict[str, Outcome]
    single: Profile  # The best one timeout, at the same price and on the same data.
    single_outcome: Outcome
    gain: Gain  # Over `single`.
    lru: dict[str, Lru]  # At equal mean memory, equal peak memory and the stated capacity.
    capped: Outcome | None  # The profile with LRU eviction, under the stated capacity.
    rolling: Outcome | None
    timings: dict[str, float]

    @property
    def price(self) -> Fraction:
        return self.profile.price

    @property
    def timeouts(self) -> list[float]:
        return self.profile.timeouts

    @property
    def judged_on(self) -> str:
        return list(self.windows)[-1]

    @property
    def held_out(self) -> bool:
        return self.spans[self.judged_on][1] > self.fitted_until

    @property
    def fitted_on(self) -> list[str]:
        return [name for name, (_, end) in self.spans.items() if end <= self.fitted_until]

    @property
    def recommendation(self) -> Recommendation:
        ours = self.capped or self.windows[self.judged_on]
        rival = self.lru.get("capacity" if self.capped else "equal_mean")
        if not any(self.timeouts) or rival is None:
            return "nothing"
        # Under a hard size the memory is paid for either way, so only hits count. The same holds
        # at equal mean memory.
        if rival.outcome.reward >= ours.reward:
            return "lru"
        beyond_noise = self.gain.low > 0 or self.answer.gap is not None
        return "timeouts" if len(set(self.timeouts)) > 1 and beyond_noise else "one_timeout"

    def advice(self) -> list[str]:
        """The recommendation, and then the evidence, in sentences."""
        ours, single = self.windows[self.judged_on], duration(self.single.timeouts[0])
        headline = {
            "timeouts": f"Use the timeouts by {self.profile.grouping.title}.",
            "one_timeout": f"Use one timeout of {duration(self._one_timeout())}.",
            "lru": "Keep LRU: with the same memory, it hits at least as often as these timeouts.",
            "nothing": "At this price, no block is worth keeping.",
        }[self.recommendation]
        if self.recommendation == "one_timeout" and not self._one_timeout():
            headline = "At this price, caching shows no clear gain over keeping nothing."
        where = (
            f"On the held-out {self.judged_on} window" if self.held_out else "On the fitted time"
        )
        mean, low, high, _ = self.gain
        lead = f"{mean:+.4f} per lookup (95% interval {low:+.4f} to {high:+.4f})"
        if set(self.timeouts) == set(self.single.timeouts):
            evidence = (
                f"There is no gain over one timeout: the profile is one timeout, of {single}."
            )
        elif low > 0:
            evidence = f"{where} the profile beats the best one timeout, {single}, by {lead}."
        elif high < 0:
            evidence = f"{where} the profile loses to the best one timeout, {single}: {lead}."
        else:
            evidence = (
                f"{where} there is no clear gain over the best one timeout, {single}: {lead}."
            )
        sentences = [headline, evidence]
        if self.recommendation == "one_timeout" and len(set(self.timeouts)) > 1:
            sentences.append("Give --grouping=global to save a profile with one timeout.")
        peak = self.lru.get("equal_peak")
        if peak and self.recommendation != "lru" and peak.outcome.reward >= ours.reward:
            sentences.append(
                f"If you pay for peak memory, as in a fixed pool of {peak.capacity:,} blocks, keep "
                f"LRU: it hits {peak.outcome.hit_rate:.1%} there, against {ours.hit_rate:.1%}."
            )
        if not self.settings.warm and 10 * max(self.timeouts) > ours.seconds:
            sentences.append(
                "The window starts cold and is short beside these timeouts, so a running cache "
                "will hold and hit more (--warm)."
            )
        if not self.held_out:
            sentences.append("No time was held out, so nothing here predicts later traffic.")
        return sentences

    def _one_timeout(self) -> float:
        return (self.timeouts if len(set(self.timeouts)) == 1 else self.single.timeouts)[0]

    def to_json(self) -> dict[str, Any]:
        units = self.price, self.trace.source.block_bytes
        extras = {"capped": self.capped, "rolling": self.rolling}
        return _FORMAT.stamp(
            {
                "timeouts": self.timeouts,
                "groups": self.profile.grouping.names,
                "grouping": self.profile.grouping.kind,
                "policy": self.recipe.policy,
                "price": float(self.price),
                **{name: outcome.to_json(*units) for name, outcome in self.windows.items()},
                "fitted_on": self.fitted_on,
                "judged_on": self.judged_on,
                "spans": {name: [t / SECOND for t in span] for name, span in self.spans.items()},
                "certificate": self.certificate.to_json() | self.answer.to_json(),
                "one_timeout": {"timeout": self.single.timeouts[0]}
                | self.single_outcome.to_json(*units),
                "gain": self.gain._asdict(),
                "lru": {name: lru.to_json(*units) for name, lru in self.lru.items()},
                **{name: outcome.to_json(*units) for name, outcome in extras.items() if outcome},
                "recommendation": self.recommendation,
                "advice": self.advice(),
                "selection": [trial.to_json() for trial in self.trials],
                "trace": self.trace.to_json(),
                "settings": as_json(self.settings),
                "timings": self.timings,
                **provenance("numba", "ortools", "cvxpy", "highspy"),
            }
        )
