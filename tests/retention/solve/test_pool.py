"""A fixed pool: Belady against exhaustive search, and the replay against a live `Retainer`."""

import dataclasses
import functools
import itertools
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import retention
from retention.eviction.table import (
    BANDS,
    BETWEEN_KNOTS,
    KNOTS,
    NEVER,
    NO_EFFECT,
    SIGNALS,
    STEPS,
    STOP,
    EvictionTable,
)
from retention.quantities import HOUR, SECOND
from retention.signals import observe
from retention.simulate import pool
from retention.solve import forecasting
from retention.traces.trace import Label
from specjax.io.errors import UserError
from tests.retention import oracle

FIXTURES = Path(__file__).parents[1] / "fixtures"
cases = oracle.cases(("global",))


def most_hits(requests, capacity):
    """Over every choice of blocks to keep, leaves or not, that holds the request's own."""

    @functools.cache
    def search(done, stored):
        if done == len(requests):
            return 0
        own = frozenset(requests[done][:capacity])
        others = stored - own
        kept = itertools.combinations(others, min(len(others), capacity - len(own)))
        later = max(search(done + 1, own.union(choice)) for choice in kept)
        return oracle.usable(requests[done], stored) + later

    return search(0, frozenset())


@given(cases, st.integers(1, 6))
def test_belady_agrees_with_exhaustive_search(case, capacity):
    hits = pool.belady(case.trace, capacity).outcome.hits
    assert hits == most_hits([ids for _, ids in case.requests], capacity)


@given(cases, st.integers(1, 6))
def test_without_ties_lru_is_that_of_replay(case, capacity):
    trace = retention.make_trace(enumerate(ids for _, ids in case.requests))
    expected = retention.replay(trace, capacity=capacity)
    assert oracle.counts_of(pool.lru(trace, capacity).outcome) == oracle.counts_of(expected)


def served_live(trace, table):
    """Each request's hits in a pool that asks a `Retainer` about every leaf at every eviction."""
    retainer = retention.Retainer(dataclasses.replace(retention.Profile.single(1), eviction=table))
    claims, before, hits = {}, {}, []
    for request, now in enumerate(trace.times / SECOND):
        ids = trace.blocks[trace.offsets[request] : trace.offsets[request + 1]].tolist()
        labels, ending = (
            {name: own.values[own.codes[request]] for name, own in columns.items()}
            for columns in (trace.labels, trace.endings)
        )
        own = retainer.claims(ids, now=now, labels=labels, **ending)
        ids = ids[: table.capacity]
        hits.append(oracle.usable(ids, claims))
        claims |= zip(ids, own, strict=False)
        before |= zip(ids[1:], ids, strict=False)
        while len(claims) > table.capacity:
            leaves = set(claims) - set(ids) - {before.get(block) for block in claims}
            del claims[min(leaves, key=lambda block: retainer.priority(claims[block], now))]
    return hits


def replayed(trace, table):
    return pool.under(table, trace, pool.lru(trace, table.capacity))


@pytest.mark.parametrize("seed", range(24))
def test_a_retainer_evicts_as_the_replay_does(seed):
    """With random tables, which often lose to LRU, so that the pool falls back and returns."""
    random = np.random.default_rng(seed)

    def effects(count):
        return tuple(map(tuple, random.integers(-12, 13, (count, KNOTS)).tolist()))

    def label(*values):
        return Label(random.integers(len(values), size=150), values)

    times = np.cumsum(random.integers(0, 3, 150))
    prompts = (random.integers(0, 3, random.integers(0, 6)).tolist() for _ in times)
    trace = dataclasses.replace(
        retention.make_trace(zip(times, prompts, strict=True), content=True),
        labels={"tenant": label("a", "b")},
        endings={
            "stop": label("stop", "length"),
            "prompt_tokens": label("2", "7", "95"),
            "output_tokens": label("0", "3", "90"),
        },
    )
    table = EvictionTable("deadline", 4 + seed, 9 * SECOND, seed % 5, (0, 9e6, 3e6, 4e6, 1e6))
    table = dataclasses.replace(table, deadlines=tuple(map(int, table.deadlines)))
    if seed % 4:
        table = dataclasses.replace(
            table,
            kind="index",
            deadlines=(),
            ages=tuple(np.geomspace(SECOND / 4, 20 * SECOND, BANDS).astype(int).tolist()),
            hazards=tuple(random.integers(-25 * STEPS, -21 * STEPS, BANDS).tolist()),
            effects={name: effects(14 if name == "gap" else 4) for name in SIGNALS},
            label_effects={"tenant": {"a": effects(1)[0]}, STOP: {"length": effects(1)[0]}},
        )
    assert replayed(trace, table).hits.tolist() == served_live(trace, table)


def test_the_index_is_the_best_rate_of_hits_over_all_horizons():
    """Nothing comes in the first second, then 2**-20 a microsecond for 2**20, and nothing after."""
    ages = (SECOND, *range(SECOND + 2**20, SECOND + 2**20 + BANDS - 1))
    hazards = (NEVER, -20 * STEPS, *[NEVER] * (BANDS - 2))
    indices = EvictionTable("index", 1, ages=ages, hazards=hazards).indices(NO_EFFECT)
    hits = 1 - math.exp(-1)
    at_first = round(STEPS * math.log2(hits / (SECOND + hits * 2**20)))
    assert indices == [at_first, -20 * STEPS, *[NEVER] * (BANDS - 1)]


def agents(seconds=1200, swap_at=None):
    """A session a second. Those that stop for a tool return after about 20 s, and few others do."""
    random, rows = np.random.default_rng(0), []
    for start in range(seconds):
        tool = random.random() < 0.25
        row = {"time_s": start, "block_size": 16, "model": "m", "block_ids": [start]}
        rows.append(row | {"finish_reason": "tool_calls" if tool else "stop", "output_tokens": 7})
        drifted = swap_at is not None and start >= swap_at
        if random.random() < (0.95 if tool != drifted else 0.05):
            wait = 2.5 if drifted else 20 * 2 ** random.logistic(0, 0.25)
            rows.append(row | {"time_s": min(start + wait, seconds), "finish_reason": "length"})
    return rows


def test_the_fit_recovers_what_made_the_traffic(jsonl):
    signals = observe(retention.read_trace(jsonl(agents(6000))), HOUR)
    table = forecasting.fit(signals, EvictionTable("lru", 1))
    forecasts, (codes, values) = signals.forecasts(table), signals.labels[STOP]

    def share_back(stop, seconds):
        at_knots = forecasts[codes == values.index(stop)].mean(0)
        shifts = np.interp(range(BANDS), 2 + BETWEEN_KNOTS * np.arange(KNOTS), at_knots)
        times = np.diff(np.minimum((0, *table.ages), seconds * SECOND))
        return 1 - np.exp(-times @ 2 ** ((table.hazards + shifts) / STEPS))

    assert share_back("tool_calls", 20) == pytest.approx(0.95 / 2, abs=0.06)
    assert share_back("tool_calls", 600) == pytest.approx(0.95, abs=0.04)
    assert share_back("stop", 600) == pytest.approx(0.05, abs=0.03)


def test_from_a_log_to_a_profile_and_back(command, jsonl, tmp_path):
    log, saved = jsonl(agents()), tmp_path / "pool.json"
    found = command.json("pool", f"--trace={log}", "--capacity=10", f"--output={saved}")
    assert found["lru_hit_rate"] + 0.1 < found["hit_rate"] <= found["belady_hit_rate"]
    assert found["advice"][0] == "Evict by the index of expected hits in the pool of 10 blocks."
    assert "Belady" in command.text("pool", f"--trace={log}", "--capacity=10", "--evict_by=lru")
    flags = [f"--trace={log}", f"--profile={saved}", "--split=40,20,40", "--warm"]
    assert command.json("replay", *flags)["test"]["hit_rate"] == found["hit_rate"]
    assert "pool of 10 blocks" in command.error("replay", *flags, "--capacity=11")

    advised = command.json("optimize", f"--trace={log}", "--capacity=10", "--grouping=global")
    assert advised["eviction"]["hit_rate"] == found["hit_rate"]
    assert advised["advice"][0].startswith(found["advice"][0])


def test_the_test_window_is_not_seen_and_drift_falls_back_to_lru(jsonl):
    steady, drifting = (
        retention.optimize_pool(retention.read_trace(jsonl(rows)), capacity=8, split="60,0,40")
        for rows in (
            [*agents(swap_at=swap_at), {"time_s": 1200, "model": "m", "block_ids": [0]}]
            for swap_at in (None, 720)
        )
    )
    assert drifting.table == steady.table and not steady.fallen_back
    assert drifting.fallen_back > 0.8 and "fell back" in " ".join(drifting.advice())
    window = drifting.trace.window(*drifting.spans["test"], warm=True)
    stubborn = replayed(window, dataclasses.replace(drifting.table, reserve=10**6)).outcome
    assert drifting.lru.hits - stubborn.hits > 50
    assert drifting.lru.hits - drifting.outcome.hits <= 3 * drifting.table.reserve


@pytest.mark.parametrize("requests", [[(0, [1])], [(t, [t]) for t in range(9)], [(0, [1])] * 9])
@pytest.mark.parametrize("policy", [None, "deadline", "index"])
def test_logs_with_nothing_to_learn(requests, policy):
    trace = retention.make_trace(requests)
    found = retention.optimize_pool(trace, capacity=2, split="none", evict_by=policy)
    assert found.outcome.hits == found.belady.hits and found.advice()[0].startswith("Keep LRU")


def test_endings_are_read_but_are_no_labels(jsonl):
    trace = retention.read_trace(jsonl(agents(9)))
    assert (list(trace.labels), trace.endings["output_tokens"].values) == (
        ["model"],
        ("(none)", "7"),
    )
    assert "finish_reason" in retention.read_trace(jsonl(agents(9)), label="finish_reason").labels


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give the pool's size"),
        ("--capacity=5", "pool of 5 blocks is smaller than the longest request"),
        ("--capacity=5000 --reward=depth", "Leave out --reward"),
        ("--capacity_gib=1", "--capacity_gib needs the size of a block"),
    ],
)
def test_bad_input_is_refused_by_name(command, flags, message):
    assert message in " ".join(command.error("pool", *flags.split()).split())


def test_a_profile_for_another_block_size_or_model_is_refused(jsonl):
    profile = retention.Profile.load(FIXTURES / "profile_v2_pool.json")
    retention.Retainer(profile, block_size=16, block_bytes=4096, model="m")
    others = {"16 tokens, not 32": {"block_size": 32}, "model m, not n": {"model": "n"}}
    for message, other in others.items():
        with pytest.raises(UserError, match=message):
            retention.Retainer(profile, **other)
        with pytest.raises(UserError, match=message):
            retention.replay(retention.read_trace(jsonl(row | other for row in agents(9))), profile)
    with pytest.raises(UserError, match="4096 bytes, not 8"):
        retention.Retainer(profile, block_bytes=8)
    with pytest.raises(UserError, match="from `pool` or `tiers`"):
        retention.export(profile, "mooncake")
    with pytest.raises(UserError, match="no order of eviction"):
        retention.Retainer(retention.Profile.single(1)).claims([1])


@pytest.mark.parametrize(
    "change",
    [
        {"capacity": 0},
        {"kind": "deadline"},
        {"effects": {"luck": [NO_EFFECT]}},
        {"effects": {"gap": [[1]]}},
        {"hazards": [1]},
        {"ages": [1] * BANDS},
    ],
)
def test_a_damaged_table_is_refused(tmp_path, change):
    document = json.loads((FIXTURES / "profile_v2_pool.json").read_text())
    document["eviction"] |= change
    (tmp_path / "p.json").write_text(json.dumps(document))
    with pytest.raises(UserError, match=r"p\.json"):
        retention.Profile.load(tmp_path / "p.json")


def test_stored_profiles_are_applied_without_numpy():
    program = f"""
import sys, retention
pool, tiers = (
    retention.Retainer(retention.Profile.load(f"{FIXTURES}/profile_v2_{{name}}.json"))
    for name in ("pool", "tiers")
)
(tool,), (done,) = (pool.claims([s], now=0, stop=s) for s in ("tool_calls", "stop"))
assert pool.priority(done, 1) < pool.priority(tool, 1) and not pool.on_lru
assert tiers.tier_timeouts([1], now=0) == [[0], [30]] and tiers.timeouts([1], now=1) == [120]
assert not {{"numpy", "numba", "scipy"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
