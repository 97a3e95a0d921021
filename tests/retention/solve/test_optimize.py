"""`optimize` as a whole: windows, goals, the default policy, advice and saved profiles."""

import dataclasses
import json
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import retention
from retention.quantities import DAY, SECOND
from retention.traces.trace import spans
from specjax.io.errors import UserError, UserNotice

FIXTURE = Path(__file__).parents[1] / "fixtures" / "profile_v1.json"
ROOT = Path(__file__).parents[3]


def sessions(pause_at, until=2000):
    """Every two seconds a session starts, and returns once after `pause_at(start)` seconds."""
    starts = range(0, until, 2)
    return [(time, [start]) for start in starts for time in (start, start + pause_at(start))]


def test_windows_are_half_open_except_the_last_and_start_cold():
    trace = retention.make_trace((time, "A") for time in range(11))
    result = retention.optimize(trace, grouping="global", price=0)
    found = {name: (o.lookups, o.hits, o.block_seconds) for name, o in result.windows.items()}
    assert found == {"train": (4, 3, 4), "validation": (2, 1, 2), "test": (5, 4, 4)}
    assert (
        retention.optimize(trace, grouping="global", price=0, warm=True).windows["test"].hits == 5
    )
    assert list(retention.optimize(trace, split="70,0,30").windows) == ["train", "test"]
    assert retention.optimize(trace, split="none").windows["train"].lookups == 11


def test_long_logs_split_on_whole_days_and_the_grid_reaches_their_ages():
    trace = retention.make_trace((hour * 3600, "A") for hour in range(0, 7 * 24, 3))
    assert spans(trace, None)["validation"] == (3 * DAY, 4 * DAY)
    assert retention.optimize(trace, price=1e-6).timeouts == [4 * 3600]
    papers = retention.optimize(
        trace, price=1e-6, grouping="global", policy="ordered", timeouts="grid"
    )
    assert (papers.timeouts, papers.spans["train"][1]) == ([0], trace.horizon * 4 // 10)


@pytest.mark.parametrize("goal", [{"price": 0.003}, {"mean_blocks": 300}])
def test_nothing_in_the_test_window_changes_the_profile(traffic, goal):
    blocks, cut = traffic.blocks.copy(), spans(traffic, None)["test"][0]
    start = traffic.offsets[np.searchsorted(traffic.times, cut)]
    blocks[start:] = len(traffic.keys) + np.arange(len(blocks) - start)  # Nothing is reused.
    keys = np.append(traffic.keys, 10**9 + np.arange(len(blocks), dtype=np.uint64))
    ours, other = (
        retention.optimize(trace, **goal)
        for trace in (traffic, dataclasses.replace(traffic, blocks=blocks, keys=keys))
    )
    assert other.windows["test"].hits == 0 < ours.windows["test"].hits
    assert ours.profile == other.profile


def test_default_keeps_one_timeout_where_groups_gain_nothing():
    requests = [(time, [time // 4]) for time in range(2000) if time % 4 < 2]
    result = retention.optimize(retention.make_trace([*requests, (2000, [])]), price=0.01)
    assert (result.profile.grouping.kind, result.timeouts) == ("global", [1])
    assert "There is no gain over one timeout" in result.advice()[1]


def test_default_finds_a_label_that_matters():
    back = sessions(lambda start: 25)
    once = [(time + 0.5, [-1 - time]) for time in range(2000)]
    tenants = ["returns"] * len(back) + ["leaves"] * len(once)
    trace = retention.make_trace(back + once, labels={"tenant": tenants})
    result = retention.optimize(trace, price=0.01)
    assert dict(result.profile.named)["tenant returns"] == 30
    assert dict(result.profile.named)["tenant leaves"] == 0
    assert (result.recommendation, result.gain.low > 0) == ("timeouts", True)


def test_advice_says_keep_lru_when_it_wins():
    """Pauses lengthen in the test window, past the fitted timeout, as arrivals thin out."""
    requests = [(t + pause, [t]) for t in range(0, 600, 20) for pause in (0, 9)]
    requests += [(t + pause, [t]) for t in range(600, 1000, 20) for pause in (0, 11)]
    result = retention.optimize(retention.make_trace(requests), grouping="global")
    assert (result.timeouts, result.windows["test"].hits) == ([10], 0)
    assert result.advice()[0].startswith("Keep LRU")


def test_rolling_refits_follow_a_change_and_margins_allow_for_one():
    trace = retention.make_trace(sessions(lambda start: 10 if start < 1200 else 11))
    result = retention.optimize(trace, grouping="global", refit_every=100)
    assert (result.timeouts, result.windows["test"].hits) == ([10], 0)
    assert 300 < result.rolling.hits < 360  # Of 400: it learns 100 s into the window.
    wider = retention.optimize(trace, grouping="global", margin=0.1)
    assert (wider.timeouts, wider.certificate.optimal) == ([11], False)


def test_goals_in_the_operators_units(command, tmp_path):
    config = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(config | {"hidden_size": 4096}))
    flags = ["optimize", f"--model={tmp_path}", "--grouping=history", "--split=none"]
    costs = command.json(*flags, "--memory_cost=0.036", "--prefill_cost=0.5")
    assert costs["trace"]["block_bytes"] == 32 * 2**20  # 256 tokens of 128 KiB.
    assert costs["price"] == pytest.approx(0.036 / 3600 / 32 / (256 * 0.5e-6))
    budget = command.json(*flags, "--memory_gib=20", "--capacity_gib=24")
    assert 18 < budget["train"]["mean_gib"] <= 20
    assert budget["train"]["hits"] <= budget["certificate"]["mixture"]["hits"]
    assert budget["capped"]["peak_gib"] == budget["lru"]["capacity"]["peak_gib"] == 24
    assert 0.6 <= command.json(*flags, "--hit_rate=0.6")["train"]["hit_rate"] < 0.62


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--price=nan"], "--price should be a finite number"),
        (["--price=inf"], "--price should be a finite number"),
        (["--price=-1"], "--price should be a finite number"),
        (["--mean_blocks=nan"], "--mean_blocks should be a finite number"),
        (["--price=1", "--hit_rate=0.5"], "Give one of them"),
        (["--hit_rate=0.99"], "reach at most 0.7"),
        (["--memory_gib=1"], "Give --model or --block_bytes"),
        (["--split=50,50"], "three percentages"),
        (["--split=50,40,20"], "add up to 100"),
        (["--split=0,50,50"], "some for training"),
        (["--split=50,0.00001,49.99999"], "validation window"),
        (
            ["--grouping=label", "--trace=absent.jsonl"],
            "absent.jsonl: no such file",
        ),
    ],
)
def test_mistakes_name_their_cause(command, flags, message):
    assert message in command.error("optimize", *flags)


def test_a_saved_profile_replays_as_it_was_scored(command, tmp_path):
    path = tmp_path / "profile.json"
    fitted = command.json("optimize", f"--output={path}", "--price=0.003")
    replayed = command.json("replay", f"--profile={path}", "--split=40,20,40")
    assert all(
        replayed[name] == fitted[name] for name in ("timeouts", "train", "validation", "test")
    )


def test_first_format_of_profile_still_opens():
    profile = retention.Profile.load(FIXTURE)
    assert profile.named[:2] == [
        ("first block", 3.001),
        (f"family {2**64 - 1}, depth 2 or more", 60),
    ]
    assert (profile.price, profile.block_size) == (Fraction(3, 1000), 512)
    assert profile.microseconds == (3_001_000, 60 * SECOND, 0)
    assert profile.to_json() == json.loads(FIXTURE.read_text())
    with pytest.warns(UserNotice, match="None of the profile's families"):
        retention.replay(retention.make_trace([(0, [1, 2])]), profile)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "Upgrade"),
        ({"timeouts": [1, 2]}, "3 groups, but it lists 2"),
        ({"timeouts": [1, 2, -3]}, "zero or more"),
        ({"grouping": {}}, "lacks the key grouping.kind"),
    ],
)
def test_a_damaged_profile_is_refused(tmp_path, change, message):
    (tmp_path / "p.json").write_text(json.dumps(json.loads(FIXTURE.read_text()) | change))
    with pytest.raises(UserError, match=message):
        retention.Profile.load(tmp_path / "p.json")


def test_every_verb_speaks_to_people(command, tmp_path):
    shown = command.text("optimize")
    assert all(word in shown for word in ("synthetic", "Certificate", "Peak blocks", "GPU latency"))
    assert "No cache can hit more than" in command.text("inspect")
    assert "Usable hits" in command.text("replay", "--eviction=fifo", "--capacity=500")
    plot = tmp_path / "frontier.svg"
    assert "Mixture bound" in command.text("frontier", "--mean_blocks=500", f"--plot={plot}")
    assert "<svg" in plot.read_text()


def test_inspect_agrees_with_replay(command):
    found = command.json("inspect")
    assert found["most_hits"] == command.json("replay")["all"]["hits"]
    assert found["most_hits"] == sum(band["reuses"] for band in found["depths"])
    assert found["trace"]["lookups"] == sum(band["lookups"] for band in found["depths"])
    (minute,) = (age for age in found["ages"] if age["up_to"] == 60)
    assert minute["hit_rate"] == command.json("replay", "--timeout=60")["all"]["hit_rate"]


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("main(['--help']); main(['optimize', '--help'])", {"jax", "cvxpy", "numba", "numpy"}),
        ("main(['optimize', '--grouping=global', '--solver=highs'])", {"jax", "torch"}),
        (f"retention.Retainer(retention.Profile.load({str(FIXTURE)!r}))", {"numba", "numpy"}),
    ],
)
def test_what_is_never_imported(code, absent):
    prelude = "import sys, retention; from launch.retention_verbs import main"
    script = f"{prelude}; {code}; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr
    assert absent.isdisjoint(done.stdout.splitlines()[-1].split())
