"""The compiled simulators against slow ones, and the accounting rules one by one."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import retention
from retention.quantities import SECOND
from retention.simulate import pins, priorities
from retention.simulate.evaluation import lru_rivals
from retention.simulate.simulator import Cache, simulate
from tests.retention import oracle

pytestmark = pytest.mark.filterwarnings("ignore:None of the profile's")

profiles = st.lists(st.sampled_from([0, 1, 2, 3, 20]), min_size=3, max_size=3)


def in_microseconds(timeouts):
    return [time * SECOND for time in timeouts]


@given(oracle.cases())
def test_groups_are_assigned_as_defined(case):
    assert case.groups.tolist() == [group for asked in case.asked_groups() for group in asked]


@settings(max_examples=300)
@given(
    oracle.cases(),
    profiles,
    st.sampled_from([None, 1, 2, 4]),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_simulator_matches_a_slow_cache(case, timeouts, capacity, rules):
    cache = Cache(capacity, "lru" if rules[0] else "fifo", *rules[1:])
    outcome = simulate(case.trace, in_microseconds(timeouts), case.groups, cache)
    assert oracle.counts_of(outcome) == oracle.replay(case, timeouts, capacity, *rules)
    totals = outcome.lookups, outcome.hits, float(outcome.block_seconds)
    assert outcome.timeline[:3].sum(axis=1) == pytest.approx(totals)


@settings(max_examples=300)
@given(oracle.cases(), profiles, st.integers(1, 5))
def test_pins_match_a_slow_cache(case, timeouts, capacity):
    outcome = pins.simulate(case.trace, in_microseconds(timeouts), case.groups, capacity)
    assert outcome.hits == oracle.pinned_hits(case, timeouts, capacity)
    assert outcome.block_seconds == simulate(case.trace, cache=Cache(capacity)).block_seconds


@settings(max_examples=300)
@given(oracle.cases(), profiles, st.integers(1, 7))
def test_priorities_match_slow_queues_and_are_lru_without_hints(case, timeouts, capacity):
    outcome = priorities.simulate(case.trace, in_microseconds(timeouts), case.groups, capacity)
    assert outcome.hits == oracle.prioritised_hits(case, timeouts, capacity)
    plain = priorities.simulate(case.trace, [0, 0, 0], case.groups, capacity)
    lru = simulate(case.trace, cache=Cache(capacity))
    assert oracle.counts_of(plain) == oracle.counts_of(lru)


@given(oracle.cases(kinds=["depth", "group", "history"]), profiles)
def test_ordered_profiles_orphan_nothing(case, timeouts):
    timeouts = sorted(timeouts, reverse=case.grouping.kind != "history")
    outcome = simulate(case.trace, in_microseconds(timeouts), case.groups)
    assert outcome.hits == outcome.raw_hits


@given(oracle.cases(), profiles, st.integers(1, 8))
def test_a_warm_window_continues_the_cold_one_before_it(case, timeouts, cut):
    trace, cut = case.trace, cut * SECOND
    profile = retention.Profile(
        case.grouping, tuple(in_microseconds(timeouts))[: len(case.grouping)]
    )
    if cut < trace.horizon:
        whole = retention.replay(trace, profile)
        before = retention.replay(trace.window(0, cut), profile)
        after = retention.replay(trace.window(cut, trace.horizon, warm=True), profile)
        for name in ("lookups", "hits", "block_seconds"):
            assert getattr(before, name) + getattr(after, name) == getattr(whole, name)


def test_tied_requests_do_not_serve_each_other_but_share_earlier_blocks():
    trace = retention.make_trace([(0, "A"), (0, "A"), (1, "A"), (1, "A")], horizon=5)
    assert oracle.counts_of(retention.replay(trace, 2)) == (2, 2, 1 + 2, 1)


def test_an_age_equal_to_the_timeout_hits_and_a_microsecond_more_does_not():
    trace = retention.make_trace([(0.1, "A"), (0.4, "A"), (0.700001, "A")])
    assert oracle.counts_of(retention.replay(trace, 0.3)) == (1, 1, Fraction("0.6"), 1)


def test_lru_rivals_have_at_least_our_memory_and_no_block_more(traffic):
    ours = retention.replay(traffic, 30)
    rivals = lru_rivals(traffic, ours)
    smaller = retention.replay(traffic, capacity=rivals["equal_mean"].capacity - 1)
    assert smaller.mean_blocks < ours.mean_blocks <= rivals["equal_mean"].outcome.mean_blocks
    assert rivals["equal_peak"].outcome.peak_blocks == ours.peak_blocks


@given(oracle.cases(), profiles)
def test_retainer_reproduces_the_hits_of_replay(case, timeouts):
    profile = retention.Profile(
        case.grouping, tuple(in_microseconds(timeouts))[: len(case.grouping)]
    )
    retainer, expiry, visible, previous, hits = retention.Retainer(profile), {}, set(), None, 0
    for (time, ids), tenant in zip(case.requests, case.tenants, strict=True):
        if time != previous:
            visible, previous = {block for block in expiry if expiry[block] >= time}, time
        hits += oracle.usable(ids, visible)
        kept = retainer.timeouts(ids, now=time, label=tenant)
        expiry |= {block: time + timeout for block, timeout in zip(ids, kept, strict=True)}
    assert hits == retention.replay(case.trace, profile).hits


def test_retainer_memory_is_bounded_by_idle_time_and_by_count():
    profile = retention.Profile(oracle.GROUPINGS["history"], (SECOND, 2 * SECOND, 3 * SECOND))
    idle, counted = retention.Retainer(profile), retention.Retainer(profile, max_blocks=3)
    for time in range(100):
        for retainer in (idle, counted):
            timeouts = retainer.timeouts(["system", f"user {time}"], now=time)
    assert (idle.tracked_blocks, counted.tracked_blocks, timeouts) == (1 + 5, 3, [3, 1])


def test_retainer_knows_the_families_of_content_ids():
    requests = [(time, [7, 8 + time % 2, 7]) for time in range(9)]
    result = retention.optimize(
        retention.make_trace(requests, content=True), grouping="group", split="none"
    )
    marked = retention.Profile(result.profile.grouping, tuple(np.arange(4) * SECOND))
    retainer = retention.Retainer(marked, content=True)
    assert [retainer.timeouts([7, second])[1] for second in (8, 9, 10)] == [1, 2, 3]
