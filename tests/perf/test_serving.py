"""`specjax eval --endpoint`, against mocks."""

import json
from pathlib import Path

import numpy as np
import pytest

import specjax
from launch.specjax_verbs import main
from specjax.data.turns import Turn
from specjax.io import http
from specjax.perf import serving_sweep as sweep
from specjax.perf.serving import throughput_margin
from specjax.perf.serving_counters import Counters, parse_counters
from specjax.settings import Decoding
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


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llamacpp"])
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
    assert row["position_rates"] == ([0.5, 0.5, 0] if engine != "sglang" else [])
    assert 0.03 <= row["first_token_median"] <= row["latency_median"] <= row["latency_p95"]
    assert row["tokens_per_second"] == pytest.approx(5 * row["requests_per_second"])
    assert row["speedup"] == pytest.approx(row["tokens_per_second"] / base["tokens_per_second"])
    assert result["timings"]["engine"] == engine
    assert result["timings"]["steps"][3]["round_ms"] == pytest.approx(
        2e3 * row["seconds_per_token"]
    )
    low, high = row["speedup_interval"]
    assert low < row["speedup"] < high and base["speedup_interval"] is None
    if engine == "llamacpp":
        assert {request["cache_prompt"] for request in fast.requests} == {False}
    else:
        assert len({request["cache_salt"] for request in fast.requests}) == len(fast.requests)


def test_with_a_prefix_cache_prompts_share_a_salt_but_never_meet_themselves(run):
    with serving() as plain:
        status, result, _ = run(f"--endpoint={plain.url}", "--prefix_cache", "--output=a.json")
        warm_up, *timed = [(own["cache_salt"], tuple(own["prompt"])) for own in plain.requests]
        assert "--prefix_cache" in run(f"--endpoint={plain.url}", "--baseline=a.json")[2]
    assert (status, result["prefix_cache"]) == (0, True)
    assert warm_up == timed[0] and len(set(timed)) == 6
    assert [salt for salt, _ in timed] == [timed[0][0]] * 3 + [timed[-1][0]] * 3
    assert "--prefix_cache needs --endpoint" in run("--prefix_cache")[2]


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


@pytest.mark.parametrize(
    ("settings", "notice"),
    [
        ({"engine": "ollama"}, "cannot be kept from its prefix cache"),
        ({"usage": {"prompt_tokens_details": {"cached_tokens": 8}}}, "in its prefix cache"),
        ({"finish": {"finish_reason": "content_filter"}}, "for the reason content_filter"),
    ],
)
def test_what_flatters_the_times_is_named_once(run, settings, notice):
    with serving(**settings) as mock:
        status, _, err = run(f"--endpoint={mock.url}", "--concurrency=1,2")
    assert (status, err.count(notice)) == (0, 1)


def test_counters_are_read_as_prometheus_writes_them():
    page = """# TYPE vllm:spec_decode_num_drafts_total counter
vllm:spec_decode_num_drafts_total{engine="0",model_name="a } 9 position=\\"3\\""} 2.0 1700000000
vllm:spec_decode_num_drafts_total{engine="1",model_name="b"} 3e0
vllm:spec_decode_num_accepted_tokens_per_pos_total{position="1"} 4
vllm:kv_cache_usage_perc NaN
process_open_fds 7
"""
    values = {
        "spec_decode_num_drafts_total": 5,
        "spec_decode_num_accepted_tokens_per_pos_total/1": 4,
    }
    assert parse_counters(page) == Counters("vllm", values)


def test_an_old_llama_cpp_without_counters_is_not_taken_for_a_plain_server():
    old = parse_counters("llamacpp:tokens_predicted_total 9")
    new = parse_counters("llamacpp:spec_decode_num_drafts_total 0")
    assert old.speculation(old, 9) is None and new.speculation(new, 9).budget == 1


def test_the_interval_of_a_throughput_covers_the_truth_19_times_in_20():
    rng = np.random.default_rng(0)
    tokens = rng.integers(20, 200, (2000, 16))
    seconds = (0.3 + 0.01 * tokens) * rng.gamma(50, 1 / 50, tokens.shape)
    errors = np.log(tokens.sum(1) / seconds.sum(1) / (tokens.sum() / seconds.sum()))
    margins = [throughput_margin(*run) for run in zip(tokens, seconds, strict=True)]
    assert 0.93 < np.mean(abs(errors) < margins) < 0.97


def test_a_baseline_of_other_work_is_named_and_never_overwritten(run, tmp_path):
    with serving() as mock:
        url = f"--endpoint={mock.url}"
        run(url, "--output=plain.json")
        assert run(url, "--baseline=plain.json")[2] == ""
        err = run(url, "--baseline=plain.json", "--seed=1", "--limit=1", "--concurrency=2")[2]
        assert "seed was 0 and is now 1; the prompts were others; concurrency 2 was not" in err
        for output in ("plain.json", "p.txt"):
            assert "would overwrite" in run(url, "--baseline=plain.json", f"--output={output}")[2]
        stored = json.loads((tmp_path / "plain.json").read_text())
        stored["results"][0]["tokens_per_second"] = "fast"
        (tmp_path / "plain.json").write_text(json.dumps(stored))
        assert "results[0].tokens_per_second is 'fast'" in run(url, "--baseline=plain.json")[2]


def test_a_result_of_version_1_is_a_baseline(run):
    stored = Path(__file__).parents[1] / "formats" / "version_1" / "served.json"
    (plain,) = json.loads(stored.read_text())["results"]
    with serving(accepted=1) as mock:
        (row,) = run(f"--endpoint={mock.url}", f"--baseline={stored}")[1]["results"]
    assert row["speedup"] == row["tokens_per_second"] / plain["tokens_per_second"]


def test_ctrl_c_shows_the_loads_that_were_measured(run, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(sweep, "_with_own_acceptance", interrupted)
    with serving(accepted=2) as mock:
        status, result, _ = run(f"--endpoint={mock.url}", "--drafters=mine")
    assert (status, result["results"][0]["acceptance_length"]) == (130, 2)


def test_our_drafts_are_not_cut_when_they_are_compared_with_an_engines(target):
    prompt = [5, 6, 7] * 4
    uncut = specjax.generate(target, "ngram", prompt, budget=4, min_confidence=0)
    turns = [Turn(np.array(prompt), 0)]
    ours = sweep.own_acceptance(target, "ngram", 4, turns, Decoding(min_confidence=1))
    assert ours == uncut.acceptance_length > 1


def test_python_gets_the_rows_also_after_a_fault(target_folder):
    keywords = {"target": target_folder, "prompts": ["One", "Two"], "concurrency": [1, 2]}
    with serving(always="invalid", healthy=5) as mock, pytest.raises(specjax.UserError) as stop:
        specjax.evaluate(endpoint=mock.url, **keywords)
    assert [(row.concurrency, row.tokens) for row in stop.value.measured.results] == [(1, 20)]
