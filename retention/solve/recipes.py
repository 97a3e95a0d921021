"""A way to fit a profile: a grouping, a policy and a grid, before they have met any traffic."""

import dataclasses
from fractions import Fraction

from retention.assignment import learn
from retention.profile import Profile
from retention.quantities import LONGEST, SECOND
from retention.settings import Family, Kind, Policy, as_flags
from retention.solve import grids
from retention.solve.problem import Grid, Point, Problem
from retention.traces.trace import Trace
from specjax.io.documents import provenance


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    kind: Kind
    policy: Policy = "ordered"
    grid: Grid = "wide"
    label: str | None = None
    forget_after: float | None = None
    shrink: Fraction = Fraction(0)
    margin: Fraction = Fraction(0)

    @classmethod
    def of(cls, family: Family, kind: Kind) -> "Recipe":
        """What `family` asks for. A paper's grouping that it names is unrestricted by default."""
        grid: Grid = "exact" if family.timeouts == "exact" else "wide"
        if family.grid or family.timeouts == "grid":
            grid = grids.listed(family.grid) if family.grid else grids.PAPER
        free = family.grouping not in (None, "history")
        policy: Policy = family.policy or ("unrestricted" if free else "ordered")
        return cls(kind, policy, grid, forget_after=family.forget_after)

    @property
    def title(self) -> str:
        return f"label ({self.label})" if self.label else self.kind

    def problem(self, window: Trace) -> Problem:
        grouping = learn(self.kind, window, label=self.label, forget_after=self.forget_after)
        return Problem(window, grouping, self.grid)

    def profile(self, problem: Problem, point: Point, price: Fraction) -> Profile:
        timeouts = tuple(min(round(time * (1 + self.margin)), LONGEST) for time in point.timeouts)
        return Profile(problem.grouping, timeouts, price, problem.window.source.block_size)

    def fit(self, problem: Problem, price: Fraction) -> Profile:
        return self.profile(problem, problem.solve(price, self.policy, shrink=self.shrink), price)


def signed(profile: Profile, asked: object, seen: Trace, policy: str) -> Profile:
    """`profile` with what it says, once saved, of how and for what it was made."""
    source = seen.source
    fitted = {
        "trace": source.name,
        "seconds": seen.horizon / SECOND,
        "lookups": seen.lookups,
        "policy": policy,
        "settings": as_flags(asked),
        "block_bytes": source.block_bytes,
        "models": list(seen.models),
        **provenance(),
    }
    return dataclasses.replace(profile, block_size=source.block_size, fitted=fitted)
