"""`specjax.evaluate`, as a Python program calls it."""

import json

import numpy as np
import pytest

from launch.specjax_verbs import speeds
from specjax import UserError, load_drafter
from specjax.perf.evaluation import evaluate
from specjax.perf.results import FORMAT, LocalEvaluation
from specjax.plan.planning import make_plan


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("evaluation") / "prompts.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": f"Question {n}"}) for n in range(3)))
    return path


@pytest.fixture(scope="module")
def evaluation(target, prompts):
    served = load_drafter("ngram", target)
    served.for_engine = True
    return evaluate(
        target=target,
        drafters=["ngram", {"served": served}],
        prompts=prompts,
        budgets=np.int64(3),
        max_new_tokens=12,
        output=prompts.with_name("result.json"),
    )


def test_what_is_returned_is_what_is_stored(evaluation, prompts):
    assert FORMAT.load(prompts.with_name("result.json"), LocalEvaluation) == evaluation
    assert [(row.drafter, row.budget, row.same_as_plain) for row in evaluation.pooled] == [
        ("ngram", 3, 3),
        ("served", 3, 3),
    ]


def test_a_plan_of_it_has_its_speedups_whatever_they_are(evaluation, prompts):
    plan = make_plan(timings=prompts.with_name("result.json"))
    assert plan == make_plan(timings=evaluation)
    for promised, row in zip(plan.break_even, evaluation.pooled, strict=True):
        assert promised.speedup == pytest.approx(row.speedup)
        assert promised.speedup_interval == pytest.approx(row.speedup_interval)


def test_the_cut_of_drafts_is_stated_and_spares_a_drafter_for_an_engine(evaluation):
    ours, served = evaluation.pooled
    assert served.min_confidence == 0 < ours.min_confidence == evaluation.settings.min_confidence
    widths = {step.drafter: step.tokens for step in evaluation.timings.steps}
    assert widths["served"] > widths["ngram"]
    out = " ".join(speeds.notes(evaluation))
    assert "served: no draft was cut" in out and f"fell below {ours.min_confidence:g}" in out


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"drafters": [3]}, "takes names and results of `load_drafter`"),
        ({"drafters": {"none": "ngram"}}, "is for plain decoding"),
        ({"drafters": {"ngram": "none"}}, "is for prompt lookup"),
        ({"drafters": {"mtp": "ngram"}}, "a name of its own"),
        ({"progress": "yes"}, "progress is 'yes', but must be a function"),
        ({"budgets": [0]}, "--budgets has 0"),
        ({"drafter": "ngram"}, "Did you mean drafters"),
        ({"drafters": [object()], "endpoint": "http://127.0.0.1:9"}, "takes no loaded drafter"),
    ],
)
def test_a_wrong_keyword_is_named(target, prompts, keywords, message):
    with pytest.raises(UserError, match=message):
        evaluate(target=target, prompts=prompts, **keywords)


def test_the_prompts_are_not_overwritten(target, prompts):
    with pytest.raises(UserError, match="which --prompts reads"):
        evaluate(target=target, prompts=prompts, output=prompts)
