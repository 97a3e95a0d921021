"""Time and money: each option's TTFT and cost, against sums done by hand."""

import json

import pytest

import retention
from retention.simulate.latency import PrefillCurve
from specjax.io.errors import UserError


def prefill(tokens, cached=0):
    return 0.02 + 1e-3 * (tokens - cached) + 1e-6 * (tokens**2 - cached**2)


LENGTHS = (10, 100, 400)
MEASURED = {
    "curve.csv": "Prompt tokens;TTFT (ms)\n"
    + "".join(f"{n};{1e3 * prefill(n)}\n" for n in LENGTHS),
    "curve.json": json.dumps([{"tokens": n, "ttft_s": prefill(n)} for n in LENGTHS]),
    "bench.json": "\n".join(
        json.dumps({"completed": 5, "total_input_tokens": 5 * n, "mean_ttft_ms": 1e3 * prefill(n)})
        for n in LENGTHS
    ),
}
# The second request hits both its blocks. So does the third, but its last token must be computed.
ROWS = [
    {"time_s": time, "block_size": 100, "input_length": length, "block_ids": ids}
    for time, length, ids in [
        (0, 250, [1, 2]),
        (10, 270, [1, 2]),
        (20, 200, [1, 2]),
        (36, 500, [*range(3, 8)]),
    ]
]
WITH_HITS = [prefill(250), prefill(270, 200), prefill(200, 100), prefill(500)]
WITHOUT = [prefill(row["input_length"]) for row in ROWS]


@pytest.fixture
def curve(tmp_path):
    (tmp_path / "curve.csv").write_text(MEASURED["curve.csv"])
    return tmp_path / "curve.csv"


@pytest.mark.parametrize("name", MEASURED)
def test_the_fit_recovers_the_curve(tmp_path, name):
    (tmp_path / name).write_text(MEASURED[name])
    assert PrefillCurve.read(tmp_path / name).coefficients == pytest.approx((0.02, 1e-3, 1e-6))


def test_a_pools_options_in_tokens_time_and_money(command, jsonl, curve):
    flags = ["pool", f"--trace={jsonl(ROWS)}", "--split=none", "--capacity=8"]
    flags += [
        f"--prefill_curve={curve}",
        "--prefill_cost=2",
        "--memory_cost=3",
        f"--block_bytes={2**27}",
    ]
    found = command.json(*flags)
    lru, bare = found["options"]["lru"], found["options"]["no_cache"]
    assert lru["token_hit_rate"] == 300 / 1220
    assert lru["ttft"]["mean"] == pytest.approx(sum(WITH_HITS) / 4)
    assert lru["ttft"]["p50"] == pytest.approx((prefill(250) + prefill(200, 100)) / 2)
    assert bare["ttft"]["mean"] == pytest.approx(sum(WITHOUT) / 4)
    missed_tokens = 700 * 100 * 730  # Seven blocks in 36 s.
    assert lru["monthly_cost"]["prefill"] == pytest.approx(2 * missed_tokens / 1e6)
    assert (lru["monthly_cost"]["memory"], bare["monthly_cost"]["memory"]) == (3 * 730, 0)
    assert "extrapolated for the 25.0% of prompts" in found["advice"][-1]
    assert "P99" in command.text(*flags)
    assert "would overwrite" in command.error(*flags, f"--output={curve}")


def test_timeouts_and_tiers_give_ttft_too(jsonl, curve):
    trace = retention.read_trace(jsonl(ROWS))
    settings = {"split": "none", "grouping": "global", "prefill_curve": curve}
    found = retention.optimize(trace, price=1e-4, **settings)
    assert found.ttft()["timeouts"].mean == pytest.approx(sum(WITH_HITS) / 4)
    # Only the slow tier pays. The last two requests count, and a hit saves half of its prefill.
    tiers = retention.optimize_tiers(trace, prices=[9, 1e-4], rewards=[1, 0.5], **settings)
    expected = (prefill(200) + prefill(200, 100)) / 2 + prefill(500)
    assert tiers.to_json()["ttft"]["timeouts"]["mean"] == pytest.approx(expected / 2)


def test_the_least_lru_that_hits_as_much(traffic):
    found = retention.optimize_pool(traffic, capacity=300, truncate=True, evict_by="index")
    size = found.larger_lru.capacity
    less, enough = (
        retention.optimize_pool(traffic, capacity=blocks, truncate=True, evict_by="lru").lru.hits
        for blocks in (size - 1 - size // 100, size)
    )
    assert less < found.outcome.hits <= enough


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "three or more lengths"),
        ("tokens,ttft_s\n1,1\n2,2\n2,3\n", "three or more lengths"),
        ("tokens,ttft\n1,1\n", "line 2: the tokens or the time is missing"),
        ("tokens,ttft_s\n1,1\n2,nan\n", "line 3: ttft_s should be more than zero"),
        ('{"tokens": null, "ttft_s": 1}', "line 1"),
        ("a,b\n1,2\n", "no header names the prompts' tokens"),
    ],
)
def test_a_bad_curve_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "curve.csv").write_text(text)
    with pytest.raises(UserError, match=rf"curve\.csv.*{message}"):
        PrefillCurve.read(tmp_path / "curve.csv")


def test_a_curve_needs_the_size_of_a_block(curve):
    with pytest.raises(UserError, match="Give --block_size"):
        retention.optimize(retention.make_trace([(0, [1])]), split="none", prefill_curve=curve)
