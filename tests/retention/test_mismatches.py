"""What does not suit a profile, a log or a model of cost is refused or named, in every verb."""

import dataclasses

import pytest

import retention
from launch.retention_verbs import main
from retention.simulate.latency import PrefillCurve
from specjax.io.errors import UserError, UserNotice
from tests.retention.simulate.test_replicas import chats
from tests.retention.solve.test_pool import agents


def said(command, *arguments):
    """The command's output and its notices, on one line."""
    status, output = main(list(map(str, arguments))), command.capsys.readouterr()
    assert status == 0, output.err
    return " ".join((output.out + output.err).split())


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def log(command, jsonl):
    """Beside it lies pool.json, for 10 blocks of 16 tokens and 512 bytes."""
    flag = f"--trace={jsonl(agents())}"
    command.text("pool", flag, "--capacity=10", "--block_bytes=512", "--output=pool.json")
    return flag


EXPORT = ("export", "--engine=vllm", "--profile=pool.json")


def test_a_fleets_profile_is_replayed_in_its_fleet_or_with_a_notice(command, jsonl, tmp_path):
    log = jsonl({"time_s": time, "block_ids": ids} for time, ids, _ in chats())
    trace, fleet = f"--trace={log}", ["--replicas=4", "--routing=sticky"]
    found = command.json(
        "pool", trace, "--capacity=14", *fleet, "--output=pool.json", "--report=pool.html"
    )
    assert command.json(*EXPORT, trace, *fleet)["lru"]["hit_rate"] == found["lru_hit_rate"]
    for verb in (EXPORT, ("replay", "--profile=pool.json")):
        assert "give --replicas=4 --routing=sticky" in said(command, *verb, trace)
        assert "replays 4 with round_robin" in said(command, *verb, trace, fleet[0])
        assert "was fitted for" not in said(command, *verb, trace, *fleet)
    with pytest.warns(UserNotice, match="replays one pool"):
        retention.replay(retention.read_trace(log), retention.Profile.load("pool.json"))
    assert "each of 4 replicas with sticky routing" in said(command, *EXPORT)
    assert "needs both" in command.error(*EXPORT, *fleet)
    assert "with sticky routing (Belady)." in " ".join(found["advice"])
    assert "holds only with sticky routing" in (tmp_path / "pool.html").read_text()


def test_export_checks_the_cache_with_no_log(command, log, tmp_path):
    (tmp_path / "config.json").write_text('{"n_layer": 1, "n_head": 1, "n_embd": 8}')
    assert "16 tokens, not 32" in command.error(*EXPORT, "--block_size=32")
    assert "512 bytes, not 64" in command.error(*EXPORT, "--block_bytes=64")
    assert "512 bytes, not 256" in command.error(*EXPORT, "--model=config.json", "--kv_bits=8")
    assert "nor checked" not in said(command, *EXPORT, "--block_size=16", "--model=config.json")
    assert "nor checked: --where." in said(command, *EXPORT, "--where=a=b")
    assert "nor checked: --block_size." in said(command, *EXPORT[:2], "--block_size=16")
    dataclasses.replace(retention.Profile.single(5), block_size=16).save("ttl.json")
    timeouts = ["export", "--engine=mooncake", "--profile=ttl.json"]
    assert "16 tokens, not 32" in said(command, *timeouts, "--block_size=32")
    assert "--plugin is for vllm" in command.error(*timeouts, "--plugin=a.zip")


def test_another_capacity_or_one_below_a_request_is_named(command, jsonl):
    log = f"--trace={jsonl({'time_s': time, 'block_ids': ids} for time, ids, _ in chats())}"
    command.text("pool", log, "--capacity=10", "--output=pool.json")
    other, short = "chosen for a pool of 10 blocks, not 1.", "longer than the pool"
    small, own = said(command, *EXPORT, log, "--capacity=1"), said(command, *EXPORT, log)
    assert other in small and short in small
    assert "chosen for" not in own and short not in own
    retention.Profile.single(5).save("ttl.json")
    for verb in (["replay"], ["export", "--engine=mooncake", "--profile=ttl.json"]):
        assert short in said(command, *verb, log, "--capacity=1")


def test_exports_rules_and_caveats_are_those_of_what_it_wrote(command, log):
    assert "table ranks lowest" in command.json(*EXPORT, log)["rules"]
    assert "only counts" in command.json(*EXPORT, log, "--capacity=5000")["rules"]
    assert "table" not in command.json(*EXPORT[:2])["rules"]
    assert "predicts later traffic" in said(command, *EXPORT, log, "--split=none")
    assert "predicts later traffic" not in said(command, *EXPORT, log)


def test_a_refused_output_is_named_by_its_own_flag(command, log):
    assert "another --plugin" in command.error(*EXPORT, "--plugin=pool.json")
    report = f"--report={log.partition('=')[2]}"
    assert "another --report" in command.error("pool", log, "--capacity=10", report)


def test_costs_that_leave_out_memory_say_so(command, log):
    flags = ["pool", log, "--capacity=10", "--block_bytes=512", "--prefill_cost=1"]
    assert "Costs are of prefill alone" in said(command, *flags)
    assert "Costs are of prefill alone" not in said(command, *flags, "--memory_cost=1")


def test_a_hit_cannot_save_more_than_its_prefill(command):
    flags = ["tiers", "--prices=0.1,0.01", "--rewards=2,1", "--prefill_cost=1"]
    assert "With --prefill_cost, --rewards are shares" in command.error(*flags)


@pytest.mark.parametrize(("price", "is_short"), [(9, True), (1e-5, False)])
def test_a_first_tier_below_one_request_is_named(traffic, price, is_short):
    found = retention.optimize_tiers(
        traffic, prices=[price, 1e-6], rewards=[1, 0.5], grouping="global"
    )
    assert ("the longest alone takes" in " ".join(found.advice())) == is_short


@pytest.mark.parametrize("times", [(900, 500, 100), (50, 50, 50), (50, 900, 400)])
def test_a_prefill_curve_must_rise(tmp_path, times):
    def read(*milliseconds):
        rows = "".join(f"{10**power},{time}\n" for power, time in enumerate(milliseconds, 1))
        (tmp_path / "curve.csv").write_text(f"tokens,ttft_ms\n{rows}")
        return PrefillCurve.read("curve.csv")

    with pytest.raises(UserError, match="does not rise with the prompt"):
        read(*times)
    assert read(50, 48, 400).misfit < 0.1  # A small dip is noise.


def test_flags_for_reading_a_log_are_named_when_there_is_none(command):
    assert "without --format, --block_size." in said(
        command, "inspect", "--block_size=32", "--format=mooncake"
    )
    assert "without --" not in said(command, "inspect")
