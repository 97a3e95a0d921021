"""All that the optimiser needs to know of a window: how long each block waited to be named again.

Requests with equal times form a batch. All of them read what earlier batches left, and then every
block that they name is written once, hit or miss, in the lowest group that any of them asks for.
So ages do not depend on the timeouts, and one pass serves every profile and price.
"""

import dataclasses

import numba
import numpy as np

from retention.compiling import compiled
from retention.traces.trace import Trace


@dataclasses.dataclass(frozen=True, eq=False)
class Reuse:
    """Runs [U] of neighbouring lookups that share a request, an age and a group, in log order.

    After the real requests comes one more, at the horizon, which names every block and earns
    nothing: its ages are the censored exposures.
    """

    requests: np.ndarray  # [U]
    ages: np.ndarray  # [U] microseconds since the blocks were written; 0 at first sight
    groups: np.ndarray  # [U] the group of that write, which pays for the wait and judges the hit
    rewards: np.ndarray  # [U] what hitting the run earns
    sizes: np.ndarray  # [U] the storage that waited. Tied requests count it once.

    @property
    def repeats(self) -> np.ndarray:
        """Which runs [U] some timeout can hit."""
        return (self.ages > 0) & (self.rewards > 0)


def measure(window: Trace, groups: np.ndarray) -> Reuse:
    assert window.first == 0, "Profiles are fitted from a cold start."
    count = len(window.keys)
    runs = _runs(
        np.append(window.times, window.horizon),
        window.offsets,
        window.blocks,
        groups,
        window.rewards.per_block,
        window.sizes.per_block,
        np.zeros((count, 2), np.int32),
        np.zeros((count, 2), np.uint16),
    )
    return Reuse(*runs.T)


@compiled
def _runs(
    times: np.ndarray,  # [R+1], ending with the horizon
    offsets: np.ndarray,
    blocks: np.ndarray,
    groups: np.ndarray,
    rewards: np.ndarray,
    sizes: np.ndarray,
    batches: np.ndarray,  # [N,2]: 1 + the first request of a block's latest batch, and previous
    writers: np.ndarray,  # [N,2]: the groups that those two batches wrote
) -> np.ndarray:
    runs = [(0, 0, 0, 0, 0)]  # This entry sets the type, and is dropped.
    batch = 0
    for request in range(len(times)):
        closing = request == len(times) - 1
        if request == 0 or closing or times[request] > times[request - 1]:
            batch = request + 1
        start, end = (0, len(batches)) if closing else (offsets[request], offsets[request + 1])
        age = group = reward = size = 0
        for lookup in range(start, end):
            block = lookup if closing else blocks[lookup]
            if closing and not batches[block, 0]:
                continue
            asked = 0 if closing else groups[lookup]
            first = batches[block, 0] != batch
            if first:
                batches[block, 1], writers[block, 1] = batches[block, 0], writers[block, 0]
                batches[block, 0] = batch
            writers[block, 0] = asked if first else min(asked, writers[block, 0])
            waited = times[request] - times[batches[block, 1] - 1] if batches[block, 1] else 0
            judge = numba.int64(writers[block, 1])
            if waited != age or judge != group:
                if reward or size:
                    runs.append((request, age, group, reward, size))
                age, group, reward, size = waited, judge, 0, 0
            if not closing:
                reward += rewards[block] if len(rewards) else 1
            if first:
                size += sizes[block] if len(sizes) else 1
        if reward or size:
            runs.append((request, age, group, reward, size))
    return np.array(runs)[1:]
