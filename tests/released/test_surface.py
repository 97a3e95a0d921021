"""Nothing that commit 2885a54 released may go. version_1.json is survey.py's output there."""

import json
from pathlib import Path

import pytest

from tests.released import survey

RELEASED = json.loads(Path(__file__).with_name("version_1.json").read_text())


def gone(released, today):
    return [
        f"{owner} {part}"
        for owner, parts in released.items()
        for part in ["", *parts]
        if owner not in today or part not in ["", *today[owner]]
    ]


def test_a_loss_is_noticed():
    assert gone({"a": ["x", "y"], "b": []}, {"a": ["y", "z"]}) == ["a x", "b "]


def test_flags_their_choices_and_defaults_and_presets():
    assert not gone(RELEASED["flags"], survey.flags())


def test_names_their_parameters_and_members():
    assert not gone(RELEASED["names"], survey.names())


@pytest.mark.slow
def test_greedy_tokens_and_seeded_samples():
    assert survey.samples() == RELEASED["samples"]


def test_retentions_json_keys_and_optima():
    released, today = RELEASED["retention_runs"], survey.retention_runs()
    assert not gone(released["keys"], today["keys"])
    assert today["optima"] == released["optima"]


@pytest.mark.slow
def test_specjaxs_json_keys_and_training_losses():
    released, today = RELEASED["specjax_runs"], survey.specjax_runs()
    assert not gone(released["keys"], today["keys"])
    for run, losses in released["losses"].items():
        assert len(losses) == 4
        assert today["losses"][run] == pytest.approx(losses, rel=1e-3)
