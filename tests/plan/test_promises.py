"""A plan promises what was measured, claims no gain inside an interval, and agrees with itself."""

import dataclasses
import itertools
import json
import re
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import pytest

from launch.specjax_verbs import views
from specjax import UserError
from specjax.perf.costs import Step, Timings
from specjax.perf.results import FORMAT, EvaluationRow, LocalEvaluation
from specjax.plan.planning import make_plan
from specjax.plan.study_results import open_study
from specjax.settings import Decoding, Sampling
from specjax.target.card import Identity

STORED = Path(__file__).parents[1] / "study/seven_recipes.json.gz"
LOADS, ANSWER = (1, 4), 32


@pytest.fixture(scope="module")
def study():
    whole = open_study(str(STORED))
    rows = [row for row in whole.acceptance if row.task in ("all", "humaneval", "mt-bench")]
    return dataclasses.replace(whole, acceptance=rows)


def round_ms(budget, load):
    return 10 + (budget > 1) + 0.25 * budget * load


def row(drafter, length, prefill_ms, load, doubt=0.04, prompt_set="all"):
    """What `eval` would measure of a drafter at budget 4, were it free of noise."""

    def speed(budget, length):
        return 1e3 * ANSWER / (prefill_ms + ANSWER / length * round_ms(budget, load) / load)

    speedup = speed(4, length) / speed(1, 1)
    interval = doubt and [speedup * (1 - doubt), speedup * (1 + doubt)]
    figures = (length, speed(4, length), speedup, interval, None, None, 1, 1, 1, 1, 1, 1, 0)
    return EvaluationRow(drafter, prompt_set, 4, load, 8, 8 * ANSWER, *figures)


def evaluation(pooled, results=None, **settings):
    steps = [Step("none", 1, n, round_ms(1, n)) for n in {r.concurrency for r in pooled}]
    steps += [
        Step(r.drafter, 4, r.concurrency, round_ms(4, r.concurrency), method="eagle3",
             acceptance_length=r.acceptance_length)
        for r in pooled
    ]  # fmt: skip
    return LocalEvaluation(
        results=results or [dataclasses.replace(r, prompt_set="mine") for r in pooled],
        pooled=pooled,
        timings=Timings(tuple(steps), engine="specjax"),
        settings=Decoding(**settings),
        target=Identity("tiny", "", 8, 8, 1),
        dtype="float32",
        versions={},
        hardware={},
    )


@pytest.mark.parametrize("prefill_ms", [0, 15, 400])
@pytest.mark.parametrize("stored", [False, True])
def test_the_speedup_is_evals_for_short_and_long_prompts(prefill_ms, stored, tmp_path):
    measured = evaluation([row("mine", 2.5, prefill_ms, load) for load in LOADS])
    FORMAT.write(tmp_path / "eval.json", measured)
    plan = make_plan(timings=tmp_path / "eval.json" if stored else measured)
    for choice, own in zip(plan.choices, measured.pooled, strict=True):
        assert choice.speedup == pytest.approx(own.speedup)
        assert choice.speedup_interval == pytest.approx(own.speedup_interval)
        assert choice.tokens_per_second == pytest.approx(own.tokens_per_second)
    assert f"{measured.pooled[0].speedup:.2f}×" in plan.advice[0] and plan.end_to_end
    # Prefill is carried to the loads that were not measured.
    between = plan.planner.best("all", 2).speedup
    assert between == pytest.approx(row("mine", 2.5, prefill_ms, 2).speedup, rel=0.01)


def test_each_prompt_set_has_its_own_promise():
    sets = [row("mine", 2.5, ms, 1, prompt_set=name) for name, ms in (("chat", 5), ("rag", 900))]
    measured = evaluation([row("mine", 2.5, 450, 1)], sets)
    for own in sets:
        plan = make_plan(timings=measured, task=own.prompt_set)
        assert f"{own.speedup:.2f}×" in plan.advice[0]


def test_a_released_eval_is_promised_too():
    released = Path(__file__).with_name("released_eval.json")  # As commit 2885a54 wrote it.
    (_, measured) = json.loads(released.read_text())["pooled"]
    plan = make_plan(timings=released)
    assert plan.choices[0].speedup == pytest.approx(measured["speedup"])
    assert plan.temperatures == "1|0"


@pytest.mark.parametrize(("doubt", "pays"), [(0.02, True), (0.09, False), (None, False)])
def test_a_gain_inside_its_interval_is_no_gain(doubt, pays):
    measured = row("mine", 1.3, 200, 1, doubt)
    assert 1.05 < measured.speedup < 1.08
    plan = make_plan(timings=evaluation([measured]))
    assert (plan.drafter == "mine") == bool(plan.vllm) == bool(plan.pays_up_to["all"]) == pays
    assert pays or f"mine at budget 4, with {measured.speedup:.2f}×" in plan.advice[1]


def test_a_servers_speedup_is_promised_with_a_baseline_from_another_file(tmp_path):
    measured = evaluation([row("mine", 2.5, 300, 1)])
    (own,) = measured.pooled
    speeds = {"none": own.tokens_per_second / own.speedup, "mine": own.tokens_per_second}
    for step in measured.timings.steps:
        served = {"drafter": step.drafter, "budget": step.budget, "concurrency": 1}
        served |= {"prompt_set": "all", "tokens_per_second": speeds[step.drafter], "speedup": None}
        document = {"results": [served], "timings": Timings((step,), engine="vllm").to_json()}
        (tmp_path / step.drafter).write_text(json.dumps({"format": "specjax-served"} | document))
    plan = make_plan(timings=tmp_path.iterdir())
    assert plan.choices[0].speedup == pytest.approx(own.speedup)


def test_timings_without_prefill_say_so_also_with_a_study(study):
    whole = make_plan(study=study)
    bare = make_plan(study=study, timings=dataclasses.replace(study.timings, prefills=()))
    alone = make_plan(timings=evaluation([row("mine", 2.5, 400, 1)]).timings)
    assert whole.end_to_end and "end to end" in whole.advice[1]
    assert bare.choices[0].speedup > whole.choices[0].speedup
    for plan in (bare, alone):
        assert not plan.end_to_end and "leave prefill out" in plan.advice[1]
        assert "without prefill" in views.choices(plan).title


def test_what_would_change_the_promise_is_named():
    cut = dataclasses.replace(row("mine", 2.5, 0, 4), min_confidence=0.2)
    measured = evaluation([cut], sampling=Sampling(0.7))
    plan = make_plan(timings=measured)
    notes = " ".join(plan.notes)
    assert "drafts of mine were cut" in notes and "Loads below 4 were not timed" in notes
    assert "with 4 requests" in plan.advice[0]
    with pytest.raises(UserError, match=r"measured at 0\.7\|0"):
        make_plan(timings=measured, temperatures="0/0")


def test_sglang_gets_no_schedule_for_an_adapter():
    measured = evaluation([row("mine", 1.5, 0, load) for load in (1, 32)])
    assert "--speculative-adaptive" in make_plan(timings=measured).sglang.flags
    plan = make_plan(timings=dataclasses.replace(measured, adapter=True))
    assert plan.sglang.adaptive_config is None and "--enable-lora" in plan.notes[-1]
    assert not any("adaptive" in flag for flag in plan.sglang.flags)


def test_a_drafter_in_our_own_layout_is_offered_with_its_export():
    folder = str(Path(__file__).parents[1] / "formats/version_1/dspark")
    steps = (Step("none", 1, 1, 10), Step(folder, 3, 1, 11, acceptance_length=2))
    vllm = make_plan(timings=Timings(steps)).vllm
    assert vllm.speculative_config["method"] == "dspark"
    assert vllm.speculative_config["model"] == f"{folder}-vllm"
    assert vllm.export[:3] == ["specjax", "export", f"--drafter={folder}"]


def assert_agrees_with_itself(plan):
    advice, last = " ".join(plan.advice), plan.pays_up_to[plan.task]
    assert advice.startswith("Use" if last else "Decode plainly")
    assert (plan.drafter != "none") == bool(last)
    off = re.findall(r"From (\d+) requests at a time, [a-z ]+: switch speculation off", advice)
    assert off == ([str(last + 1)] if 0 < last < len(plan.planner.loads) else [])
    assert all(own.pays_up_to <= last for own in (plan.vllm, plan.sglang) if own)
    for choice in (choice for choice in plan.choices if choice.task == plan.task):
        rows = [r for r in plan.break_even if r.concurrency == choice.concurrency]
        if choice.budget > 1:
            assert choice.speedup_interval[0] > 1 and choice.drafter in advice
        else:
            assert all(r.speedup_interval[0] <= 1 or r.speedup <= 1.01 for r in rows)


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.lists(st.tuples(st.floats(0.8, 1.5), st.floats(0.001, 0.2)), min_size=6))
def test_no_two_statements_disagree(figures):
    rows = [
        dataclasses.replace(
            base,
            tokens_per_second=base.tokens_per_second / base.speedup * speedup,
            speedup=speedup,
            speedup_interval=[speedup * (1 - doubt), speedup * (1 + doubt)],
        )
        for (name, load), (speedup, doubt) in zip(
            itertools.product("ab", (1, 4, 8)), figures, strict=False
        )
        for base in [row(name, 1.5, 50, load)]
    ]
    assert_agrees_with_itself(make_plan(timings=evaluation(rows)))


@pytest.mark.parametrize("task", ["all", "mt-bench"])
def test_the_stored_study_agrees_with_itself(study, task):
    assert_agrees_with_itself(make_plan(study=study, task=task))


def test_a_users_own_settings_are_neither_overwritten_nor_deleted(tmp_path):
    (tmp_path / "vllm.json").write_text("mine")
    with pytest.raises(UserError, match=r"holds vllm\.json"):
        make_plan(timings=evaluation([row("mine", 1, 0, 1)]), output=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_no_speedup_is_forecast_above_the_acceptance_length():
    """Lines through these two loads would give 2.95 for one request."""
    steps = [Step("none", 1, n, 19 + n / 8) for n in (8, 16)]
    steps += [Step("mine", 4, n, 1.25 * n, method="eagle3", acceptance_length=2) for n in (8, 16)]
    rows = [row("mine", 2, 0, n) for n in (8, 16)]
    timed = dataclasses.replace(evaluation(rows), timings=Timings(tuple(steps), engine="specjax"))
    assert max(choice.speedup for choice in make_plan(timings=timed).choices) == pytest.approx(2)


def test_advice_against_speculation_names_the_loads_that_were_timed():
    plan = make_plan(timings=evaluation([row("mine", 1.01, 0, n) for n in (8, 16)]))
    assert plan.advice[0].endswith("faster from 8 requests, the fewest that were timed.")
