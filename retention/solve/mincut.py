"""The heaviest closed set as one minimum cut, in exact integers of any size.

The source feeds each node of positive weight, each node of negative weight drains to the sink,
and "u needs v" is an arc that no cut can afford. With W the sum of the positive weights, the best
closed set weighs W - maxflow, and the nodes that the source still reaches are the smallest one.
"""

import math

import numpy as np
from ortools.graph.python import max_flow

from retention.solve.closure import SolverError

_BITS = 61  # What OR-Tools' 64-bit capacities are trusted with.


def heaviest(weights: np.ndarray, arcs: np.ndarray) -> np.ndarray:
    """The smallest closed set [V] of greatest weight. `weights` [V] are Python integers."""
    nodes = np.arange(len(weights))
    source, sink = len(weights), len(weights) + 1
    gaining, losing = weights > 0, weights < 0
    if not gaining.any():
        return gaining
    weights = weights // math.gcd(*weights)
    total = weights[gaining].sum()
    tails = np.concatenate([arcs[:, 0], np.full(gaining.sum(), source), nodes[losing], [sink]])
    heads = np.concatenate([arcs[:, 1], nodes[gaining], np.full(losing.sum(), sink), [source]])
    # The last arc carries nothing. It makes sure that the sink exists.
    capacities = np.concatenate(
        [np.full(len(arcs), total + 1, object), weights[gaining], -weights[losing], [0]]
    )
    flow, side = _max_flow(tails, heads, capacities, source, sink, bound=total)
    chosen = np.isin(nodes, side)
    # The flow bounds every closed set: this is the proof.
    if weights[chosen].sum() != total - flow:
        raise SolverError("The minimum cut does not match its flow. Try --solver=highs.")
    return chosen


def _max_flow(
    tails: np.ndarray, heads: np.ndarray, capacities: np.ndarray, source: int, sink: int, bound: int
) -> tuple[int, list[int]]:
    """The greatest flow, known to be at most `bound`, and the source side of the smallest cut.

    Capacities that pass 64 bits are handled by scaling. A flow in their leading bits leaves less
    than one unit of those bits on each arc of a cut, so what remains is a smaller problem.
    """
    flows = np.zeros(len(tails), object)
    total = 0
    while True:
        shift = max(0, bound.bit_length() - _BITS)
        used = np.flatnonzero(flows)  # Flow that has been sent can be sent back.
        room = np.minimum(np.append(capacities - flows, flows[used]), np.array(bound + 1, object))
        network = max_flow.SimpleMaxFlow()
        added = network.add_arcs_with_capacity(
            np.append(tails, heads[used]).astype(np.int32),
            np.append(heads, tails[used]).astype(np.int32),
            (room >> shift).astype(np.int64),
        )
        status = network.solve(source, sink)
        if status != network.OPTIMAL:
            raise SolverError(f"OR-Tools found no maximum flow ({status}). Try --solver=highs.")
        total += network.optimal_flow() << shift
        if not shift:
            return total, network.get_source_side_min_cut()
        sent = network.flows(added).astype(object) << shift
        flows += sent[: len(flows)]
        flows[used] -= sent[len(flows) :]
        bound = len(room) << shift
