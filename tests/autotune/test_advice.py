"""`advise`. benchmarks/advice.py holds its figures against `eval`'s."""

import dataclasses
import json

import numpy as np
import pytest

import specjax
from launch.specjax_verbs import advise as verb
from launch.specjax_verbs import main
from specjax.autotune.advice import recommend
from specjax.autotune.prediction import Predictor, Rounds
from specjax.autotune.results import FreeOption, TrainingForecast
from specjax.autotune.survey import with_fair_baseline
from specjax.perf.costs import CostModel, Prefill, Step, Timings
from tests import servers

SYSTEM = {"role": "system", "content": "Answer as a shop would. " * 4}
LOG = [[SYSTEM, {"role": "user", "content": f"{n} is my order"}] for n in range(80)]


@pytest.fixture(scope="module")
def advice(target):
    return specjax.advise(target=target, prompts=LOG, max_new_tokens=12, seconds=0)


@pytest.mark.slow
def test_its_figures_agree_with_each_other_and_with_decoding(advice, target, capsys):
    document = advice.to_json()
    lengths = {row["drafter"]: row["acceptance_length"] for row in document["options"]}
    assert lengths.keys() == {"ngram", "suffix"} and lengths["suffix"] > lengths["ngram"]
    # A tiny model's prefill may be timed as all overhead, of which a cache saves nothing.
    assert 0 < advice.cached_prefill_share <= advice.prefill_share < 1
    tokens = sum(len(target.chat.encode(messages)) for messages in LOG)
    assert document["shared_prefix_share"] == pytest.approx(79 * 96 / tokens)
    lookup, training = advice.options[0], advice.training
    assert 1 <= lookup.acceptance_length <= training.acceptance_length
    assert max(lookup.predicted_speedup, training.predicted_speedup) < advice.ceiling
    assert training.answers <= len(LOG) and training.minutes <= 60
    verb.show(advice)
    assert capsys.readouterr().out.endswith(f"{advice.recommendation}\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lookup", "trained", "prefill", "sentence"),
    [
        ((1.5, [1.4, 1.6]), 1.6, 0.1, "Use ngram, which should give 1.50× with no training."),
        ((1.5, [1.4, 1.6]), 2.0, 0.1, "and then run `specjax tune --minutes=30`"),
        ((1.1, [0.9, 1.3]), 2.0, 0.1, "Run `specjax tune --minutes=30`"),
        ((1.1, [0.9, 1.3]), 1.05, 0.1, "Do not speculate: the nearest is ngram"),
        ((1.01, [1.0, 1.02]), 1.05, 0.9, "Do not speculate: prefill is 90% of the time"),
        ((2.0, None), 1.0, 0.1, "Give a longer log"),
    ],
)
def test_it_ends_with_what_its_figures_say(advice, lookup, trained, prefill, sentence):
    changed = dataclasses.replace(
        advice,
        options=[FreeOption("ngram", 8, 2.0, *lookup)],
        training=TrainingForecast(30, 500, 250, 2.5, trained, [1, 3]),
        cached_prefill_share=prefill,
    )
    assert sentence in recommend(changed)


def test_a_prediction_counts_prefill_and_spares_what_is_cached():
    steps = (
        *(Step("none", 1, load, 10.0 * load**0.5, 50) for load in (1, 4)),
        Step("ngram", 4, 1, 0.0, verify_ms=0.0),
    )
    model = CostModel(Timings(steps, prefills=(Prefill(100, 1000.0),)))
    prompts, answers = np.full(3, 100), np.full(3, 101)
    cold, warm = (Predictor(model, 1, prompts, np.full(3, n), answers) for n in (0, 90))
    assert cold.prefill_share(True) == warm.prefill_share(False) == pytest.approx(0.5)
    assert warm.prefill_share(True) == pytest.approx(100 / 1100)
    rounds = [Rounds(25, 4)] * 3  # Each takes as long as two plain steps.
    assert cold.speedup(cold.decoding("ngram", 4, rounds))[0] == pytest.approx(2000 / 1500)
    assert warm.speedup(warm.decoding("ngram", 4, rounds))[0] == pytest.approx(1100 / 600)
    assert cold.at_acceptance(4, 4) < cold.ceiling() < 2


@pytest.mark.parametrize(("timed", "fair"), [(13.0, 10.5), (10.2, 10.2), (9.0, 10.0)])
def test_a_stall_in_plain_decoding_does_not_flatter_the_drafters(timed, fair):
    plain = Step("none", 1, 1, timed, draft_ms=0.0, verify_ms=10.0)
    drafted = Step("ngram", 8, 1, 13.5, draft_ms=1.0, verify_ms=12.0)
    steps = with_fair_baseline(Timings((plain, drafted))).steps
    assert steps == (dataclasses.replace(plain, round_ms=pytest.approx(fair)), drafted)


@pytest.mark.slow
def test_a_server_is_advised_on_without_the_targets_layers(target_folder, tmp_path, capsys):
    (tmp_path / "log.jsonl").write_text("\n".join(json.dumps({"messages": m}) for m in LOG[:10]))
    flags = [f"--target={target_folder}", f"--prompts={tmp_path / 'log.jsonl'}", "--json"]
    with servers.serving(seconds=0.01) as plain:
        assert main(["advise", *flags, "--max_new_tokens=8", f"--endpoint={plain.url}"]) == 0
    advice = json.loads(capsys.readouterr().out)
    assert (advice["answered"], advice["answer_tokens"], advice["training"]) == (10, 5, None)
    with servers.serving(seconds=0.01, accepted=2) as drafting:
        assert main(["advise", *flags, "--max_new_tokens=8", f"--endpoint={drafting.url}"]) == 1
    assert "speculates already" in capsys.readouterr().err
