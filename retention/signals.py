"""What an engine knows of each block when its request ends, for a whole window at once."""

import dataclasses

import numba
import numpy as np

from retention.compiling import compiled
from retention.eviction.table import BLENDS, KNOTS, NO_EFFECT, STOP, EvictionTable
from retention.traces.trace import Label, Trace

_NO_REQUEST = -1
# `BLENDS` as a matrix [K,B].
KNOT_WEIGHTS = np.transpose(
    [np.pad((near, far), (knot, KNOTS - knot - 2)) for knot, near, far in BLENDS]
)


@dataclasses.dataclass(frozen=True, eq=False)
class Signals:
    """Runs [U] of neighbouring lookups whose blocks have the same past and the same next use."""

    requests: np.ndarray  # [U]
    lengths: np.ndarray  # [U] lookups
    values: dict[str, np.ndarray]  # [U] for each of `eviction.table.SIGNALS`
    labels: dict[str, Label]  # With a code for each run.
    reused: np.ndarray  # [U] whether the window names the blocks again. Only fitting may look.
    waits: np.ndarray  # [U] microseconds until then, or else until the window ends

    def levels(self, name: str) -> np.ndarray:
        """The bit lengths [U] of a signal's values."""
        return np.frexp(self.values[name])[1]

    def forecasts(self, table: EvictionTable) -> np.ndarray:
        """`EvictionTable.forecast` for every run [U,K]."""
        total = np.zeros((len(self.lengths), KNOTS), np.int32)
        for name, levels in table.effects.items():
            total += np.array(levels, np.int32)[np.minimum(self.levels(name), len(levels) - 1)]
        for name, effects in table.label_effects.items():
            if name in self.labels:
                codes, values = self.labels[name]
                total += np.array([effects.get(text, NO_EFFECT) for text in values])[codes]
        return total


def next_requests(window: Trace) -> np.ndarray:
    """For each lookup [M], the next request that names its block, or R if none does."""
    following = np.empty(len(window.blocks), np.int32)
    upcoming = np.full(len(window.keys), len(window.times), np.int32)
    _look_ahead(window.offsets, window.blocks, upcoming, following)
    return following


def observe(window: Trace, forget_after: int) -> Signals:
    history = np.zeros((len(window.keys), 2), np.int32)
    runs, by_request = _runs(
        window.times, window.offsets, window.blocks, next_requests(window), forget_after, history
    )
    requests, lengths, count, previous, last, following = runs.T
    known, repeats, parent = by_request[requests].T
    sizes, times = np.diff(window.offsets), np.append(window.times, window.horizon)
    length, dropped = sizes[requests], np.where(known, sizes[parent] - known, 0)
    prompts, outputs = window.tokens("prompt_tokens"), window.tokens("output_tokens")
    added = prompts[requests] - np.maximum(prompts, 0)[parent] - np.maximum(outputs, 0)[parent]
    since = np.where(previous == _NO_REQUEST, parent, previous)
    values = {
        "count": count,
        "gap": np.where(since == _NO_REQUEST, 0, (times[requests] - times[since]) // 1000),
        "shared": (previous > parent).astype(np.int32),
        "last": last,
        "repeats": repeats,
        "known": known,
        "growth": length - known,
        "dropped": dropped,
        "added": np.where(
            (known > dropped) & (prompts[requests] >= 0), 1 + np.maximum(added, 0), 0
        ),
        "length": length,
        "output": 1 + outputs[requests],
    }
    labels = dict(window.labels)
    if "stop" in window.endings:
        labels[STOP] = window.endings["stop"]
    return Signals(
        requests,
        lengths,
        values,
        {name: Label(codes[requests], texts) for name, (codes, texts) in labels.items()},
        following < len(window.times),
        times[following] - times[requests],
    )


@compiled
def _look_ahead(
    offsets: np.ndarray, blocks: np.ndarray, upcoming: np.ndarray, following: np.ndarray
) -> None:
    for request in range(len(offsets) - 2, -1, -1):
        for lookup in range(offsets[request], offsets[request + 1]):
            following[lookup] = upcoming[blocks[lookup]]
            upcoming[blocks[lookup]] = request


@compiled
def _runs(
    times: np.ndarray,
    offsets: np.ndarray,
    blocks: np.ndarray,
    following: np.ndarray,  # [M]
    forget_after: int,
    history: np.ndarray,  # [N,2]: a block's count and its latest request
) -> tuple[np.ndarray, np.ndarray]:
    """The runs [U,6], and each request's deepest known block [R,3], as `observe` unpacks them."""
    runs = [(0, 0, 0, 0, 0, 0)]  # This entry sets the type, and is dropped.
    by_request = np.zeros((len(times), 3), np.int64)
    for request in range(len(times)):
        known, repeats, parent = 0, 0, _NO_REQUEST
        for lookup in range(offsets[request], offsets[request + 1]):
            block = blocks[lookup]
            count, previous = 0, _NO_REQUEST
            if history[block, 0] and times[request] - times[history[block, 1]] <= forget_after:
                count, previous = history[block, 0], history[block, 1]
                known, repeats, parent = known + 1, count, previous
            history[block, 0], history[block, 1] = count + 1, request
            last = int(lookup == offsets[request + 1] - 1)
            run, length = (count, previous, last, numba.int64(following[lookup])), runs[-1][1]
            if lookup > offsets[request] and runs[-1][2:] == run:
                runs[-1] = (request, length + 1, *run)
            else:
                runs.append((request, 1, *run))
        by_request[request, 0], by_request[request, 1] = known, repeats
        by_request[request, 2] = parent
    return np.array(runs)[1:], by_request
