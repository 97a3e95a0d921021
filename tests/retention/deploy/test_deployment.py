"""Exports, and a real Redis or Valkey server driven by the run-time class."""

import socket
import subprocess
import time

import pytest
import redis

import retention
from examples.retention_valkey import PrefixCache
from retention.groupings import Grouping
from retention.quantities import SECOND
from tests.retention.installed import find_program

BY_DEPTH = retention.Profile(Grouping("depth", (2, 5)), (60 * SECOND, 1_500_001, 0), block_size=16)
STEADY = retention.make_trace((time, "A") for time in range(0, 101, 2))


def test_tensorrt_ranges_cover_each_band():
    (request,) = retention.export(BY_DEPTH, "tensorrt_llm").settings["requests"]
    assert [tuple(entry.values()) for entry in request["token_range_retention_configs"]] == [
        (0, 16, 80, 60_000),
        (16, 64, 80, 1501),
        (64, None, 35, None),
    ]


def test_mooncake_pins_are_whole_milliseconds_up_to_a_day():
    pins = retention.export(BY_DEPTH, "mooncake").settings["groups"]
    assert [(pin["soft_pin_action"], pin["soft_pin_ttl_ms"]) for pin in pins] == [
        ("ENABLE", 60_000),
        ("ENABLE", 1501),
        ("DISABLE", None),
    ]
    (pin,) = retention.export(retention.Profile.single(10**6), "mooncake").settings["groups"]
    assert pin["soft_pin_ttl_ms"] == 86_400_000


def test_lmcache_gets_the_timeout_that_is_best_without_renewal():
    """Three seconds hit every time in the model, but only every other time if hits do not renew."""
    export = retention.export(retention.Profile.single(3), "lmcache", STEADY)
    assert export.settings["extra_config"] == {"valkey_enable_ttl": True, "valkey_ttl_sec": 60}
    assert export.settings["l2_adapter"] == {"type": "valkey", "ttl_seconds": 60}
    assert export.promised.hits == export.modelled.hits == 20


def test_hints_do_not_delete_and_pins_do_not_renew():
    """A returns every 4 s, and one-off blocks in between would push it out of a cache of two."""
    requests = [(time, "A" if time % 4 == 0 else [time]) for time in range(41)]
    tenants = ["hot" if ids == "A" else "cold" for _, ids in requests]
    trace = retention.make_trace(requests, labels={"tenant": tenants})
    profile = retention.Profile(Grouping("label", label="tenant", values=("hot",)), (5 * SECOND, 0))

    def hits(engine, capacity, profile=profile):
        export = retention.export(profile, engine, trace, capacity=capacity, split="none")
        return export.promised.hits, export.lru.outcome.hits

    assert hits("tensorrt_llm", 2) == (10, 0)
    assert hits("mooncake", 2) == (5, 0)
    assert hits("tensorrt_llm", 99, retention.Profile.single(1)) == (10, 10)


def durations(export):
    return [g.get("duration_ms") or g.get("soft_pin_ttl_ms") for g in export.settings["groups"]]


@pytest.mark.parametrize("engine", ["tensorrt_llm", "mooncake"])
def test_hints_that_lose_to_lru_are_not_written(engine):
    """The profile protects the tenant that never returns, at the cost of the one that does."""
    requests = [(time, [time if time % 2 else -1]) for time in range(200)]
    trace = retention.make_trace(requests, labels={"tenant": ["back", "once"] * 100})
    wrong = retention.Profile(Grouping("label", label="tenant", values=("once",)), (9 * SECOND, 0))
    export = retention.export(wrong, engine, trace, capacity=2)
    assert export.withheld.hits < export.promised.hits == export.lru.outcome.hits == 39
    assert durations(export) == [None, None]
    assert "Keep LRU. The settings hold no hints." in export.advice


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("capacity", [200, 800, 3000, 10**12])
@pytest.mark.parametrize("engine", ["tensorrt_llm", "mooncake"])
def test_hints_are_written_only_for_a_clear_gain(traffic, engine, capacity, warm):
    grouping = Grouping("history", (1,), forget_after=3600 * SECOND)
    profile = retention.Profile(grouping, (0, 60 * SECOND))
    export = retention.export(profile, engine, traffic, capacity=capacity, warm=warm)
    if any(durations(export)):
        assert export.gain.low > 0 and export.promised.hits > export.lru.outcome.hits
    else:
        assert export.promised.hits == export.lru.outcome.hits
        assert "retainer" not in export.settings.get("per_request", "")


@pytest.mark.parametrize("engine", ["tensorrt_llm", "mooncake", "lmcache"])
def test_the_default_profile_exports(command, jsonl, tmp_path, engine):
    log = jsonl(
        {"time_s": time, "ids": [0, 1 + time // 3], "block_size": 16} for time in range(200)
    )
    profile, output = tmp_path / "profile.json", tmp_path / "export.json"
    command.text("optimize", f"--trace={log}", "--grouping=history", f"--output={profile}")
    flags = ["export", f"--profile={profile}", f"--engine={engine}", f"--trace={log}"]
    assert "unverified on a running engine" in command.text(*flags, f"--output={output}")
    found = command.json(*flags)
    assert 0 < found["promised"]["hits"] < found["promised"]["lookups"]
    assert (found["format"], found["version"]) == ("retention export", 1)


@pytest.fixture
def server(tmp_path):
    program = find_program("valkey-server", "redis-server")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", str(tmp_path)]
    with subprocess.Popen([program, *flags], stdout=subprocess.DEVNULL) as process:
        try:
            retry = redis.retry.Retry(redis.backoff.ConstantBackoff(0.1), retries=100)
            with redis.Redis("127.0.0.1", port, retry=retry) as client:
                client.ping()
                yield client
        finally:
            process.terminate()


def test_a_real_server_gives_the_hits_that_replay_predicts(server):
    """Requests come near whole seconds, and timeouts lie halfway between them."""
    seconds = [
        ["ab", "x"],
        ["ab", "ac", "y"],
        ["abd"],
        ["y", "x"],
        ["ac", "abd"],
        ["y", "x", "abd"],
    ]
    requests = [
        (second + 0.01 * order, [path[: depth + 1] for depth in range(len(path))])
        for second, paths in enumerate(seconds)
        for order, path in enumerate(paths)
    ]
    grouping = Grouping("history", (1, 2), forget_after=60 * SECOND)
    profile = retention.Profile(grouping, (0, 1_500_000, 2_500_000))
    predicted = retention.replay(retention.make_trace(requests), profile).hits
    assert 0 < predicted < retention.replay(retention.make_trace(requests), 2.5).hits

    cache, hits, start = PrefixCache(server, profile), [], time.monotonic()
    for arrival, ids in requests:

        def prefill(found, ids=ids):
            hits.append(found)
            return [block.encode() for block in ids[found:]]

        time.sleep(max(0, start + arrival - time.monotonic()))
        assert cache.serve(ids, prefill) == [block.encode() for block in ids]
    assert sum(hits) == predicted
