"""The heaps of leaves against a search of every block, with blocks in use and lost to others."""

import numpy as np
import pytest

from retention.eviction.leaves import Claim, Leaves


@pytest.mark.parametrize("seed", range(10))
def test_the_victim_is_the_idle_leaf_of_lowest_priority(seed):
    random = np.random.default_rng(seed)
    leaves, claims, before, numbers = Leaves(), {}, {}, {}

    def idle_leaves(busy):
        return set(claims) - {before[key] for key in claims} - busy

    for now in range(400):
        path = tuple(random.integers(0, 3, random.integers(1, 6)).tolist())
        keys = [numbers.setdefault(path[:end], len(numbers)) for end in range(1, len(path) + 1)]
        head, tail = (Claim(now, now, (3, 9), random.integers(0, 9, 3).tolist()) for _ in "ht")
        own = [head if depth < len(keys) // 2 else tail for depth in range(len(keys))]
        leaves.store(keys, own, now)
        claims |= zip(keys, own, strict=True)
        before |= zip(keys, [None, *keys], strict=False)

        busy = {key for key in claims if random.random() < 0.2}
        count, expected = random.integers(0, 4), []
        while len(expected) < count and (candidates := idle_leaves(busy)):
            expected.append(
                min(candidates, key=lambda k: (claims[k].priority(now), claims[k].request))
            )
            del claims[expected[-1]]
        assert leaves.evict(count, now, lambda key, busy=busy: key not in busy) == expected
        if now % 5 == 0 and claims:
            lost = min(idle_leaves(set()))
            leaves.forget(lost, now)
            del claims[lost]
        assert len(leaves) == len(claims)


def test_a_block_follows_the_copy_of_its_prefix_that_it_was_last_used_with():
    leaves = Leaves()
    leaves.store([1, 2], [Claim(0, 0)] * 2, 0)
    leaves.store([3, 2], [Claim(1, 0)] * 2, 0)
    assert leaves.evict(9, 0, lambda _: True) == [1, 2, 3]
