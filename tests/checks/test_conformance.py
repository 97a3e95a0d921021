import json
import sys

import jax.numpy as jnp
import pytest

import specjax
from examples import own_recipe
from launch.specjax_verbs import main
from specjax.custom import RECIPES, HeadConfig, conformance
from specjax.drafters import block
from specjax.formats.stored import save_drafter
from tests import tiny


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_conforms(recipe):
    """Among others, github.com/sgl-project/SpecForge/issues/455: labels were one slot off."""
    findings = conformance(recipe)
    assert len(findings) == 4 and [f for f in findings if not f.passed] == []


@pytest.mark.slow
def test_a_researchers_recipe_conforms_from_the_command_line(capsys):
    assert not main(["check", "--conformance", "--recipe=examples.own_recipe:bottleneck", "--json"])
    assert [f["passed"] for f in json.loads(capsys.readouterr().out)["findings"]] == [True] * 4


@pytest.mark.slow
def test_a_head_that_is_shown_the_answer_does_not_conform(monkeypatch):
    fed = block.fed
    monkeypatch.setattr(block, "fed", lambda *given: jnp.roll(fed(*given), -1, axis=-1))
    leaky = type(own_recipe.bottleneck)(**vars(own_recipe.bottleneck) | {"shifted": False})
    monkeypatch.setattr(own_recipe, "leaky", leaky, raising=False)
    passed = [finding.passed for finding in conformance("examples.own_recipe:leaky")]
    assert passed == [False, False, True, True]


def test_a_stored_drafter_never_imports_code_by_itself(
    target, target_folder, tmp_path, monkeypatch
):
    blueprint = tiny.block(target, layers=1, head=HeadConfig(own_recipe.bottleneck.head, 8))
    save_drafter(tmp_path, blueprint, tiny.drafter(target, blueprint, True), target, {})
    monkeypatch.delitem(sys.modules, "examples.own_recipe")
    with pytest.raises(specjax.UserError, match=r"--recipe=examples\.own_recipe:NAME"):
        specjax.load_drafter(tmp_path, target)
    flags = [
        f"--target={target_folder}",
        f"--drafter={tmp_path}",
        "--prompt=a",
        "--max_new_tokens=4",
    ]
    assert not main(["generate", *flags, "--recipe=examples.own_recipe:bottleneck"])
