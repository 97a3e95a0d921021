"""The model written out slowly, with dictionaries, and random traces to try it on.

A request is a pair of a whole number of seconds and a list of prefix ids.
"""

import collections
import dataclasses
import itertools
from fractions import Fraction

from hypothesis import strategies as st

import retention
from retention.assignment import assign
from retention.groupings import Grouping
from retention.quantities import SECOND

# Small, so that enumeration reaches every profile and short requests reach every group.
GROUPINGS = {
    "global": Grouping(),
    "depth": Grouping("depth", (2, 3)),
    "group": Grouping("group", (2,), families=(11,)),
    "history": Grouping("history", (1, 3), forget_after=4 * SECOND),
    "label": Grouping("label", label="tenant", values=("a", "b")),
}

prices = st.sampled_from(["0", "0.01", "0.1", "0.2", "0.25", "0.5", "1", "3"]).map(Fraction)


@dataclasses.dataclass
class Case:
    requests: list
    tenants: list
    horizon: int
    grouping: Grouping

    @property
    def trace(self):
        labels = {"tenant": self.tenants}
        return retention.make_trace(self.requests, horizon=self.horizon, labels=labels)

    @property
    def groups(self):
        return assign(self.grouping, self.trace)

    def asked_groups(self):
        """For each request, the group in which it asks to write each block."""
        grouping, counts, latest, asked = self.grouping, {}, {}, []
        for (time, ids), tenant in zip(self.requests, self.tenants, strict=True):
            asked.append([])
            for depth, block in enumerate(ids, 1):
                if (time - latest.get(block, time)) * SECOND > grouping.forget_after:
                    counts[block] = 0
                count = counts.get(block, 0)
                counts[block], latest[block] = count + 1, time
                asked[-1].append(
                    {
                        "global": 0,
                        "depth": min(depth, 3) - 1,
                        "group": 0 if depth == 1 else 1 if ids[1] == 11 else 2,
                        "history": (count >= 1) + (count >= 3),
                        "label": "abc".index(tenant),
                    }[grouping.kind]
                )
        return asked

    def batches(self):
        """Each time, its requests, and the group in which each of their blocks is written."""
        pairs = zip(self.requests, self.asked_groups(), strict=True)
        for time, batch in itertools.groupby(pairs, key=lambda pair: pair[0][0]):
            requests, written = [], {}
            for (_, ids), groups in batch:
                requests.append(ids)
                for block, group in zip(ids, groups, strict=True):
                    written[block] = min(group, written.get(block, group))
            yield time, requests, written


@st.composite
def cases(draw, kinds=tuple(GROUPINGS), last=8):
    """Few times, so that many requests tie. Block 112 follows block 11, which follows block 1."""
    paths = st.lists(st.sampled_from("1112"), max_size=4)
    drawn = draw(st.lists(st.tuples(st.integers(0, last), paths), min_size=5, max_size=16))
    requests = [
        (time, [int("".join(path[:depth])) for depth in range(1, len(path) + 1)])
        for time, path in sorted(drawn, key=lambda request: request[0])
    ]
    tenants = [draw(st.sampled_from("abc")) for _ in requests]
    horizon = requests[-1][0] + draw(st.integers(0, 3))
    return Case(requests, tenants, horizon, GROUPINGS[draw(st.sampled_from(kinds))])


Counts = collections.namedtuple("Counts", "hits raw_hits block_seconds peak_blocks")


def counts_of(outcome):
    return Counts(*(getattr(outcome, name) for name in Counts._fields))


def usable(ids, stored):
    return len(list(itertools.takewhile(stored.__contains__, ids)))


def replay(case, timeouts, capacity=None, lru=True, tails_first=True, hits_renew=True):
    """Steps through every second. `timeouts` are in whole seconds."""
    expiry = {}  # In order of eviction.
    hits = raw_hits = cost = peak = 0
    batches = {time: batch for time, *batch in case.batches()}
    for now in range(case.horizon + 1):
        requests, written = batches.get(now, ([], {}))
        runs = [usable(ids, expiry) for ids in requests]
        hits += sum(runs)
        raw_hits += sum(block in expiry for ids in requests for block in ids)
        expiry = {block: time for block, time in expiry.items() if time > now}
        for ids, run in zip(requests, runs, strict=True):
            for block in reversed(ids) if tails_first else ids:
                if hits_renew or block not in ids[:run]:
                    expiry[block] = now + timeouts[written[block]]
                if block in expiry and lru:
                    expiry[block] = expiry.pop(block)
                if expiry.get(block) == now:
                    del expiry[block]
                while hits_renew and capacity and len(expiry) > capacity:
                    del expiry[next(iter(expiry))]
            while capacity and len(expiry) > capacity:
                del expiry[next(iter(expiry))]
        peak = max(peak, len(expiry))
        cost += len(expiry) * (now < case.horizon)
    return Counts(hits, raw_hits, cost, peak)


def pinned_hits(case, timeouts, capacity):
    """Hits in a full store where a write pins a block, and nothing is deleted."""
    stored, clock, hits = {}, itertools.count(), 0  # Block → its latest use and its pin's end.
    for now, requests, written in case.batches():
        runs = [usable(ids, stored) for ids in requests]
        hits += sum(runs)
        for ids, run in zip(requests, runs, strict=True):
            for block in reversed(ids):
                is_hit = block in stored and block in ids[:run]
                until = stored[block][1] if is_hit else now + timeouts[written[block]]
                stored[block] = next(clock), until
            while len(stored) > capacity:
                del stored[min(stored, key=lambda b: (stored[b][1] > now, stored[b][0]))]
    return hits


@dataclasses.dataclass(eq=False)
class Slot:
    block: int | None = None
    until: int = 0


def prioritised_hits(case, timeouts, capacity):
    """Hits under TensorRT-LLM's queues, with the empty slots in them and an explicit tree."""
    default, protected, tree, hits = [Slot() for _ in range(capacity)], [], {}, 0
    pairs = zip(case.requests, case.asked_groups(), strict=True)
    for now, batch in itertools.groupby(pairs, key=lambda pair: pair[0][0]):
        requests = [(ids[:capacity], groups) for (_, ids), groups in batch]
        for slot in sorted(protected, key=lambda slot: slot.until):
            if slot.until <= now:
                protected.remove(slot)
                default.append(slot)
        hits += sum(usable(ids, tree) for ids, _ in requests)
        for ids, groups in requests:
            for block in ids:
                if block in tree:
                    (default if tree[block] in default else protected).remove(tree[block])
                    continue
                slot = (default or protected).pop(0)
                if tree.get(slot.block) is slot:  # Its successors leave the tree with it.
                    gone = str(slot.block)
                    tree = {b: s for b, s in tree.items() if not str(b).startswith(gone)}
                tree[block], slot.block = slot, block
            for block, group in reversed(list(zip(ids, groups, strict=False))):
                tree[block].until = now + timeouts[group]
                (protected if timeouts[group] else default).append(tree[block])
    return hits


def every_profile(case, seconds, policy="unrestricted"):
    """Each profile on the grid `seconds`, with its hits and block-seconds."""
    parents = case.grouping.parents if policy == "ordered" else None
    for timeouts in itertools.product(seconds, repeat=len(case.grouping)):
        if all(p < 0 or timeouts[g] <= timeouts[p] for g, p in enumerate(parents or ())):
            counts = replay(case, timeouts)
            yield timeouts, counts.hits, counts.block_seconds


def best(case, seconds, price, policy="unrestricted"):
    """The greatest utility, and the smallest profile that has it, in microseconds."""
    utilities = {t: hits - price * cost for t, hits, cost in every_profile(case, seconds, policy)}
    top = max(utilities.values())
    optima = [timeouts for timeouts, utility in utilities.items() if utility == top]
    return top, tuple(min(column) * SECOND for column in zip(*optima, strict=True))


def tiered_replay(case, timeouts):
    """For each tier, its hits, block-seconds and peak. `timeouts` are seconds by tier and group."""
    hits, cost, peak = ([0] * len(timeouts) for _ in range(3))
    batches, stored = {time: batch for time, *batch in case.batches()}, {}

    def tiers_at(moment):
        """A block is in the first tier whose timeout it has not passed."""
        passed = {b: sum(moment - t > own[g] for own in timeouts) for b, (t, g) in stored.items()}
        return {block: tier for block, tier in passed.items() if tier < len(timeouts)}

    for now in range(case.horizon + 1):
        requests, written = batches.get(now, ([], {}))
        held = tiers_at(now)
        for ids in requests:
            for block in ids[: usable(ids, held)]:
                hits[held[block]] += 1
        stored |= {block: (now, group) for block, group in written.items()}
        for tier, count in collections.Counter(tiers_at(now + 0.5).values()).items():
            cost[tier] += count * (now < case.horizon)
            peak[tier] = max(peak[tier], count)
    return hits, cost, peak
