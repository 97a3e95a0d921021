"""Replicas against one replay of each replica's own requests, and what each router promises."""

import dataclasses

import numpy as np
import pytest

import retention
from retention.eviction.table import EvictionTable
from retention.quantities import SECOND
from retention.simulate.routing import busiest, routed
from retention.solve.pool_result import ROUTINGS

SYSTEM = [-1, -2]


def chats(count=240):
    """Times, blocks and sessions. All share a system prompt, and take turns about 5 s apart."""
    random, requests = np.random.default_rng(0), []
    for session in range(count):
        own = [100 * session + depth for depth in range(8)]
        times = session + np.cumsum(random.uniform(3, 7, 4)).round(3)
        requests += [(t, SYSTEM + own[: 2 * turn], session) for turn, t in enumerate(times, 1)]
    return sorted(requests)


def trace_of(requests):
    return retention.make_trace((time, ids) for time, ids, _ in requests)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("option", ["lru", "timeout", "table"])
def test_replicas_hit_what_each_would_alone(routing, option):
    requests, table = (
        chats(),
        EvictionTable("deadline", 24, 60 * SECOND, 3, (4 * SECOND, 0, 0, 0, 0)),
    )
    profile, settings = {
        "lru": (None, {"capacity": 24}),
        "timeout": (retention.Profile.single(6), {}),
        "table": (dataclasses.replace(retention.Profile.single(1), eviction=table), {}),
    }[option]
    trace = trace_of(requests)
    together = retention.replay_windows(trace, profile, replicas=3, routing=routing, **settings)
    expected, peak = np.zeros(len(requests)), 0
    for own in routed(trace, 3, routing).by_replica:
        alone = retention.replay(trace_of(requests[r] for r in own), profile, **settings)
        expected[own], peak = alone.request_hits, peak + alone.peak_blocks
    assert together.windows["all"].request_hits.tolist() == expected.tolist()
    assert option == "timeout" or together.windows["all"].peak_blocks == peak == 72


def test_what_each_router_keeps_together():
    requests = chats()
    trace, sessions = trace_of(requests), [session for *_, session in requests]
    dealt = {routing: routed(trace, 4, routing) for routing in ROUTINGS}
    visits = {name: len(set(zip(sessions, own.routes, strict=True))) for name, own in dealt.items()}
    assert visits["sticky"] == 240 <= visits["prefix_aware"] < 280 and visits["round_robin"] > 600
    assert dealt["round_robin"].routes[:5].tolist() == [0, 1, 2, 3, 0]
    assert all(busiest(own, 4) < 1.1 for own in dealt.values())


def test_the_advice_puts_routing_first_only_where_it_matters(command, jsonl):
    log = jsonl({"time_s": time, "block_ids": ids} for time, ids, _ in chats())
    flags = ["pool", f"--trace={log}", "--capacity=60", "--replicas=4"]
    found = command.json(*flags)
    assert found["recommendation"] in ("sticky", "prefix_aware")
    assert "routing over 4 pools of 60 blocks" in found["advice"][0]
    assert "Routing matters more than any policy could." in found["advice"]
    assert found["routings"]["round_robin"]["lru_hit_rate"] == found["lru_hit_rate"]
    sticky = command.json(*flags, "--routing=sticky")
    assert sticky["lru_hit_rate"] == found["routings"]["sticky"]["lru_hit_rate"]
    assert sticky["advice"][0].startswith("Keep LRU in 4 pools")
    assert "round-robin (yours)" in command.text(*flags, "--evict_by=lru")


def test_more_replicas_than_requests():
    trace = retention.make_trace([(0, [1]), (1, []), (2, [1])])
    found = retention.optimize_pool(trace, capacity=1, replicas=8, split="none")
    assert found.lru.hits == 0 and found.routings["sticky"].lru.hits == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("pool --capacity=999 --replicas=0", "--replicas should be 1 to"),
        ("pool --capacity=999 --routing=sticky", "--routing needs --replicas"),
        ("replay --capacity=999 --replicas=2 --timeout=5", "--replicas of a fixed size evict by"),
    ],
)
def test_bad_input_is_refused_by_name(command, flags, message):
    assert message in " ".join(command.error(*flags.split()).split())
