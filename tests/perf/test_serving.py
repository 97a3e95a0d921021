"""`specjax eval --endpoint`, against mocks."""

import json

import pytest

from launch.specjax_verbs import main
from specjax.io import http
from specjax.perf import serving_sweep as sweep
from specjax.perf.serving_counters import Counters
from tests.servers import serving


@pytest.fixture
def run(target_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(http, "_FIRST_WAIT", 0.001)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.txt").write_text("One\nTwo\nThree")

    def call(*flags):
        status = main(["eval", f"--target={target_folder}", "--prompts=p.txt", "--json", *flags])
        out, err = capsys.readouterr()
        return status, json.loads(out or "{}"), err

    return call


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_sweep_reads_latency_and_the_engines_counters(run, engine):
    with serving(engine=engine) as plain, serving(engine=engine, accepted=2, seconds=0.03) as fast:
        flags = (f"--endpoint={plain.url},{fast.url}", "--drafters=none,ngram", "--concurrency=1,3")
        status, result, err = run(*flags)
    assert (status, err, fast.most_running) == (0, "", 3)
    rows = result["results"]
    assert [(r["drafter"], r["budget"], r["acceptance_length"], r["requests"]) for r in rows] == [
        (*server, count) for count in (6, 12) for server in (("none", 1, 1), ("ngram", 4, 2))
    ]
    base, row = rows[2:]
    assert row["position_rates"] == ([0.5, 0.5, 0] if engine == "vllm" else [])
    assert 0.03 <= row["first_token_median"] <= row["latency_median"] <= row["latency_p95"]
    assert row["tokens_per_second"] == pytest.approx(5 * row["requests_per_second"])
    assert row["speedup"] == pytest.approx(row["tokens_per_second"] / base["tokens_per_second"])
    assert result["timings"]["engine"] == engine
    assert result["timings"]["steps"][3]["round_ms"] == pytest.approx(
        2e3 * row["seconds_per_token"]
    )
    assert len({request["cache_salt"] for request in fast.requests}) == len(fast.requests)


def test_rounds_in_which_lookup_drafted_nothing_count():
    names = ("drafts", "draft_tokens", "accepted_tokens")
    after = {f"spec_decode_num_{n}_total": v for n, v in zip(names, (10, 30, 20), strict=True)}
    seen = Counters("vllm", after).speculation(Counters("vllm", {}), decoded=100)
    assert (seen.budget, seen.acceptance_length) == (4, 100 / 80)


def test_servers_may_be_measured_one_after_the_other(run):
    with serving() as plain:
        run(f"--endpoint={plain.url}", "--output=plain.json")
    with serving(accepted=1) as drafted:
        _, result, _ = run(f"--endpoint={drafted.url}", "--baseline=plain.json")
        assert "is drafting, although" in run(f"--endpoint={drafted.url}", "--drafters=none")[2]
    assert result["results"][0]["drafter"] == "served" and result["results"][0]["speedup"] > 0


@pytest.mark.parametrize(("ours", "warned"), [(2.05, False), (2.5, True)])
def test_served_acceptance_below_ours_points_to_check(run, monkeypatch, ours, warned):
    monkeypatch.setattr(sweep, "own_acceptance", lambda *_: ours)
    with serving(accepted=2) as mock:
        _, result, err = run(f"--endpoint={mock.url}", "--drafters=mine")
    assert result["results"][0]["own_acceptance_length"] == ours
    assert ("is 2.00, below our 2.50" in err and "specjax check --drafter=mine" in err) == warned


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("down", "cannot be reached"),
        ("rate", "limits our rate"),
        ("cut", "cut a stream short"),
        ("other model", "serves another model"),
    ],
)
def test_a_fault_keeps_the_loads_that_were_measured(run, tmp_path, fault, message):
    with serving(always=fault, healthy=9, faults={3: "crash"}) as mock:
        flags = ("--concurrency=1,2", "--retries=1", "--output=out.json")
        status, result, err = run(f"--endpoint={mock.url}", *flags)
    assert status == 1 and message in err and "had 1 faults" in err
    assert result == json.loads((tmp_path / "out.json").read_text())
    assert [(r["concurrency"], r["retries"]) for r in result["results"]] == [(1, 1)]


def test_a_gateway_without_counters_still_gives_times(run):
    with serving(engine="gateway") as mock:
        _, result, err = run(f"--endpoint={mock.url}")
    assert "no acceptance counters" in err
    assert (result["results"][0]["tokens"], result["results"][0]["acceptance_length"]) == (30, None)
