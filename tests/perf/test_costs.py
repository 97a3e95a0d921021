import dataclasses
import json

import numpy as np
import pytest

from specjax import UserError
from specjax.perf.costs import CostModel, Pass, Prefill, RequestRounds, Step, Timings, Work, join
from specjax.perf.timing_files import read_timings


def true_pass(rows, tokens, context):
    """Flat up to six tokens, like a kernel's tile."""
    return 10 + 2 * max(0, tokens - 6) + (0.002 * rows + 0.001 * tokens) * context


def true_round(drafter, rows, tokens, context):
    return true_pass(rows, tokens, context) + (drafter != "none") * (1 + 0.5 * rows)


@pytest.fixture(scope="module")
def model():
    shapes = [(r, r * w, c) for r in (1, 4, 16) for w in (1, 2, 6, 8) for c in (50, 400)]
    steps = [
        Step(name, budget, rows, true_round(name, rows, rows * budget, 200), 200)
        for name, budget in (("none", 1), ("mine", 8))
        for rows in (1, 16)
    ]
    prefills = [Prefill(n, 3 + n + 0.001 * n**2) for n in (10, 100, 400)]
    return CostModel(Timings(steps, [Pass(*s, true_pass(*s)) for s in shapes], prefills))


@pytest.mark.parametrize("shape", [(1, 5, 100), (3, 7, 900), (9, 40, 300), (32, 256, 300)])
def test_it_predicts_loads_budgets_and_contexts_that_were_not_timed(model, shape):
    assert model.round_ms("mine", 4, *shape) == pytest.approx(true_round("mine", *shape))
    assert model.prefill_ms(1000) == pytest.approx(2003)


def test_a_cached_prefix_saves_its_prefill_and_none_of_the_rounds(model):
    whole, reusing = (RequestRounds(400, [2] * 9, [5] * 9, cached) for cached in (0, 300))
    saved = model.seconds("mine", 8, 1, [whole]) - model.seconds("mine", 8, 1, [reusing])
    assert 1e3 * saved == pytest.approx(300 + 0.001 * 300**2)


def test_a_schedule_costs_what_stepping_through_it_does(model):
    rng = np.random.default_rng(0)
    traces = [
        RequestRounds(n * 9, rng.integers(1, 4, n), rng.integers(3, 9, n))
        for n in (5, 0, 9, 2, 7, 4)
    ]
    waiting, running = [t for t in traces if len(t.lengths)], []
    ms = sum(model.prefill_ms(trace.prompt) for trace in traces)
    while waiting or running:
        while waiting and len(running) < 3:
            running.append(waiting.pop(0))
        tokens, context = sum(t.widths[0] for t in running), np.mean([t.prompt for t in running])
        ms += true_round("mine", len(running), tokens, context)
        running = [RequestRounds(p + n[0], n[1:], w[1:]) for p, n, w, _ in running if len(n) > 1]
    assert model.seconds("mine", 8, 3, traces) == pytest.approx(ms / 1e3)


@pytest.mark.parametrize("padded", [False, True])
def test_steady_throughput_is_that_of_full_slots(model, padded):
    model = CostModel(dataclasses.replace(model.timings, padded=padded))
    seconds = model.seconds("mine", 8, 4, [RequestRounds(100, [2] * 10, [5] * 10)] * 8)
    speed = model.throughput("mine", 8, 4, Work(100, 21, 10, 5, 0, 109))
    assert speed == pytest.approx(8 * 21 / seconds)
    assert (speed == model.throughput("mine", 8, 4, Work(100, 21, 10, 8, 0, 109))) == padded


def test_rounds_that_are_narrow_or_wide_cost_more_than_their_mean(model):
    ms = model.mean_round_ms("mine", 8, 1, Work(0, 0, 0, 4.5, 3.5, 0))
    assert ms == pytest.approx((true_round("mine", 1, 1, 0) + true_round("mine", 1, 8, 0)) / 2)


def test_an_engines_few_steps_are_reproduced_and_interpolated():
    times = {("none", 1): (20, 19, 40), ("mine", 4): (30, 50, 170)}
    steps = [
        Step(*k, n, ms, 150)
        for k, own in times.items()
        for n, ms in zip((1, 4, 16), own, strict=True)
    ]
    model, loads = CostModel(Timings(steps)), np.array([1, 4, 16])
    for (name, budget), own in times.items():
        assert model.round_ms(name, budget, loads, loads * budget, 999) == pytest.approx(own)
    assert model.round_ms("mine", 4, 10, 40, 150) == pytest.approx(110)


def test_timings_are_read_from_a_table_a_document_or_a_result(tmp_path, model):
    table = tmp_path / "steps.csv"
    table.write_text(
        "Drafter; Budget;concurrency;Round_ms;context\r\nNone;1;2;9.5;\r\nmine;4.0;2;12;80\r\n"
    )
    assert read_timings(str(table)).steps == (Step("none", 1, 2, 9.5), Step("mine", 4, 2, 12, 80))
    document = join([model.timings, Timings(engine="vllm")])
    for content in (document.to_json(), {"format": "specjax-eval", "timings": document.to_json()}):
        (tmp_path / "t.json").write_text(json.dumps(content, indent=1))
        assert read_timings(str(tmp_path / "t.json")) == document


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("mine,4,1,fast", "line 2: round_ms is 'fast'"),
        ("mine,4,1,-3", "must be a positive number"),
        ("mine,4,1.5,3", "whole number"),
        ("mine,4,,3", "line 2 has no concurrency"),
        ("mine,1,1,3", "counts the anchor"),
        ("mine,4,1,3", "lack plain decoding"),
    ],
)
def test_bad_timings_are_refused(tmp_path, row, message):
    (tmp_path / "t.csv").write_text(f"drafter,budget,concurrency,round_ms\n{row}\n")
    with pytest.raises(UserError, match=message):
        CostModel(read_timings(str(tmp_path / "t.csv")))


def test_timings_of_two_targets_are_not_joined():
    with pytest.raises(UserError, match="more than one target: a, b"):
        join([Timings(target="a"), Timings(), Timings(target="b")])
