"""The closure as a CVXPY programme, solved by HiGHS.

    maximise  w·x    subject to  x[u] ≤ x[v] wherever u needs v,   0 ≤ x ≤ 1.

The constraints are totally unimodular, so the linear programme has a closed set at every vertex.
Any further constraint, such as a budget, makes it an integer programme.
"""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from retention.quantities import SECOND
from retention.solve.closure import Closure, SolverError
from retention.solve.tables import Tables
from specjax.io.errors import UserError
from specjax.io.imports import hidden

# On import, CVXPY looks for every solver that it knows, and one of them would load JAX.
with hidden("jax"):
    import cvxpy as cp

_LARGEST = 10**6  # Coefficients are scaled to this, well inside HiGHS's tolerances.


def heaviest(weights: np.ndarray, arcs: np.ndarray) -> np.ndarray:
    """The smallest closed set [V] of greatest weight. `weights` [V] are Python integers.

    HiGHS works in floating point and returns any optimal vertex. So each node is charged a little,
    which leaves the smallest optimum as the only one, and the answer is proved in integers: any
    multipliers y ≥ 0 on the arcs bound every closed set by Σ max(0, w + Aᵀy). While that bound is
    above the set found, what is left is magnified and solved again (iterative refinement).
    """
    if not (weights > 0).any():
        return np.zeros(len(weights), bool)
    weights = weights * (len(weights) + 1) - 1
    multipliers = np.zeros(len(arcs), object)
    reduced, gap = weights, weights[weights > 0].sum()
    while True:
        # No optimum pays a term larger than the gap, so clipping well above it changes nothing.
        limit = np.array(2 * gap, object)
        movable = np.minimum(multipliers, limit)
        objective = np.minimum(np.maximum(reduced, -limit), limit) - _net(movable, arcs, weights)
        scale = gap // _LARGEST + 1
        chosen, duals = _relaxation((objective / scale).astype(float), arcs)
        precise = np.array([round(dual * 2**40) for dual in np.maximum(duals, 0).tolist()], object)
        multipliers += ((precise * scale + 2**39) >> 40) - movable
        reduced = weights + _net(multipliers, arcs, weights)
        previous, gap = gap, reduced[reduced > 0].sum() - weights[chosen].sum()
        if gap >= previous or (chosen[arcs[:, 0]] > chosen[arcs[:, 1]]).any():
            raise SolverError("HiGHS's answer could not be proved optimal. Try --solver=mincut.")
        if gap == 0:
            return chosen


def _relaxation(weights: np.ndarray, arcs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An optimal vertex [V] and the arcs' multipliers [A]."""
    x = cp.Variable(len(weights), bounds=[0, 1])
    needs = _needs(x, arcs)
    problem = cp.Problem(cp.Maximize(weights @ x), needs)
    _solve(problem, accept=[cp.OPTIMAL])
    return np.asarray(x.value) > 0.5, np.ravel(needs[0].dual_value) if needs else np.empty(0)


def _needs(x: cp.Variable, arcs: np.ndarray) -> list[Any]:
    return [x[arcs[:, 0]] <= x[arcs[:, 1]]] if len(arcs) else []


def _net(multipliers: np.ndarray, arcs: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Aᵀy: what flows into each node, less what flows out."""
    net = np.zeros_like(like)
    np.add.at(net, arcs[:, 1], multipliers)
    np.subtract.at(net, arcs[:, 0], multipliers)
    return net


@dataclasses.dataclass(frozen=True)
class Programme:
    """The CVXPY expressions in which extra constraints are written."""

    timeouts: cp.Expression  # [G] seconds
    hits: cp.Expression  # Usable hits on the training window, weighed by their rewards.
    block_seconds: cp.Expression
    names: Sequence[str]  # [G]


Constraints = Callable[[Programme], Sequence[Any]]


def integer(
    closure: Closure,
    tables: Tables,
    names: Sequence[str],
    objective: Callable[[Programme], cp.Expression],
    constraints: Constraints,
    time_limit: float,
) -> tuple[np.ndarray, float]:
    """The closed set [V] that maximises `objective` under `constraints`, and HiGHS's gap.

    The gap is in the objective's units, and zero unless time ran out.
    """
    count = len(tables.times)
    x = cp.Variable(len(closure) + 1, boolean=True)  # One spare, for a closure with no nodes.
    steps = np.concatenate([np.diff(tables.times[own], prepend=0) for own in tables.groups])
    ladder = scipy.sparse.csr_array(
        (steps / SECOND, np.arange(count), tables.starts), shape=(len(names), x.size)
    )
    programme = Programme(
        timeouts=ladder @ x,
        hits=np.append(closure.gains / tables.gain_unit, 0).astype(float) @ x,
        block_seconds=np.append(closure.costs / tables.cost_unit, 0).astype(float) @ x,
        names=names,
    )
    goal, rules = objective(programme), [*_needs(x, closure.arcs), *constraints(programme)]
    options = {"time_limit": time_limit, "mip_rel_gap": 0.0, "mip_feasibility_tolerance": 1e-9}
    best = cp.Problem(cp.Maximize(goal), rules)
    _solve(best, accept=[cp.OPTIMAL, cp.USER_LIMIT], **options)
    found: Any = best.solver_stats.extra_stats
    chosen = np.asarray(x.value)[:-1] > 0.5
    gap = abs(found.objective_function_value - found.mip_dual_bound)
    if best.status != cp.OPTIMAL and not (np.isfinite(gap) and closure.is_closed(chosen)):
        raise SolverError(f"HiGHS found no profile in {time_limit:g} s. Raise --time_limit.")
    if best.status == cp.OPTIMAL:
        # Among equally good profiles, take the one with the least storage and thresholds.
        storage = programme.block_seconds + 1e-3 * cp.sum(x[:count]) if count else 0
        as_good = goal >= best.value - 1e-9 * abs(best.value)
        tie = cp.Problem(cp.Minimize(storage), [*rules, as_good])
        first = goal.value
        _solve(tie, accept=None, **options)
        if tie.status == cp.OPTIMAL:
            x.value = np.round(np.asarray(x.value))
            if goal.value >= first - 1e-12 * abs(best.value) - 1e-9:
                chosen = np.asarray(x.value)[:-1] > 0.5
        gap = 0.0
    return closure.completed(chosen[:count]), gap


def _solve(problem: cp.Problem, accept: Sequence[str] | None, **options: float) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Solution may be inaccurate")  # The status says so.
            problem.solve(solver=cp.HIGHS, **options)
    except cp.SolverError as error:
        raise SolverError(f"HiGHS failed: {error}") from None
    if accept is None or problem.status in accept:
        return
    if problem.status == cp.INFEASIBLE and problem.is_mixed_integer():
        raise UserError("No profile meets all the constraints. Relax one, or widen the grid.")
    raise SolverError(f"HiGHS stopped without an optimum: its status is {problem.status}.")
