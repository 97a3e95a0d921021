"""`specjax plan` on timings whose answer can be worked by hand."""

import json

import pytest

from launch.specjax_verbs import main

# A step takes 10 ms up to 16 tokens, and then 1 ms more for each. Drafting adds 1 ms, or 4.
LOADS, ACCEPTS = (
    (1, 2, 4, 8, 16, 32),
    {("none", 1): 1, ("mine", 2): 1.6, ("mine", 4): 2.2, ("slow", 4): 2.4},
)


def timings(folder, method="eagle3", accepts=ACCEPTS):
    lines = ["drafter,budget,concurrency,round_ms,acceptance_length,method"]
    for (name, budget), length in accepts.items():
        draft = {"none": 0, "mine": 1, "slow": 4}[name]
        lines += [
            f"{name},{budget},{n},{max(10, n * budget - 6) + draft},{length},{method}"
            for n in LOADS
        ]
    (folder / "steps.csv").write_text("\n".join(lines))
    return f"--timings={folder / 'steps.csv'}"


@pytest.fixture
def plan(capsys, tmp_path):
    def call(*flags):
        assert main(["plan", "--json", f"--output={tmp_path}", *flags]) == 0, (
            capsys.readouterr().err
        )
        return json.loads(capsys.readouterr().out)

    return call


def test_the_budget_falls_with_the_load_and_each_engine_is_told_in_its_own_terms(plan, tmp_path):
    found = plan(timings(tmp_path))
    # At 5, 2.2/15 and 1.6/11 are within 1%. At 11, 1.6/17 is less than 1/10.
    assert [list(entry.values()) for entry in found["schedule"]] == [
        [1, 4, "mine", 4],
        [5, 10, "mine", 2],
        [11, 32, "none", 1],
    ]
    headline = "Use mine: 2.00× as fast as plain decoding with 1 request at a time."
    assert found["advice"][0] == headline
    assert found["pays_up_to"] == {"all": 10}
    assert json.loads((tmp_path / "vllm.json").read_text()) == {
        "method": "eagle3",
        "model": "mine",
        "num_speculative_tokens": 3,
        "num_speculative_tokens_per_batch_size": [[1, 4, 3], [5, 10, 1], [11, 32, 0]],
    }
    tiers = json.loads((tmp_path / "sglang_adaptive.json").read_text())
    assert {load: tier["candidate_steps"] for load, tier in tiers.items()} == {
        "1": [3],
        "5": [1],
        "11": [0],
    }
    assert {"--speculative-num-steps=3", "--speculative-num-draft-tokens=4"} < {
        *found["sglang"]["flags"]
    }
    slow = next(row for row in found["break_even"] if row["drafter"] == "slow")
    assert [slow[key] for key in ("to_match_plain", "gain_needed", "gain")] == pytest.approx(
        [1.4, 14 / 11 - 1, 2.4 / 2.2 - 1]
    )


def test_a_block_drafter_gets_one_budget_in_sglang_and_no_file_outlives_its_plan(plan, tmp_path):
    plan(timings(tmp_path))
    flags = plan(timings(tmp_path, "dflash"), "--max_concurrency=4")["sglang"]["flags"]
    assert flags[0] == "--speculative-algorithm=DFLASH" and flags[-1].endswith("draft-tokens=4")
    assert not (tmp_path / "sglang_adaptive.json").exists()
    found = plan(timings(tmp_path, accepts={("none", 1): 1, ("slow", 4): 1.3}))
    assert (found["drafter"], found["vllm"]) == ("none", None)
    assert found["advice"] == ["Decode plainly: no drafter is faster at any load."]
    assert not (tmp_path / "vllm.json").exists()


def test_mistakes_are_named(capsys, tmp_path):
    def refusal(*flags):
        assert main(["plan", *flags]) == 1
        return capsys.readouterr().err

    assert "Give --study, --timings or both" in refusal()
    assert "Give the --output of `specjax study`" in refusal(f"--study={tmp_path}")
    assert "--task=code is unknown" in refusal(timings(tmp_path), "--task=code")
    assert "tells their kind: mine, slow" in refusal(timings(tmp_path, ""), "--engine=vllm")
    assert "no acceptance_length for mine" in refusal(
        timings(tmp_path, accepts={("none", 1): 1, ("mine", 2): ""})
    )
