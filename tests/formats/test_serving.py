"""What each engine would make of an export. test_vllm.py asks the real vLLM the same."""

import dataclasses
import json
import types

import pytest

import specjax
from specjax.drafters.heads import HeadConfig
from specjax.drafters.recipes import RECIPES
from specjax.formats.engines import ENGINES
from specjax.formats.fitting import fit_layout
from specjax.formats.serving import CALIBRATION, note_departures, require_servable, serve_command
from tests import tiny
from tests.formats.masks import (
    AS_SPECULATORS,
    DFLASH2,
    MARKOV,
    MASKED,
    PRUNED,
    block,
    causal_layers,
)


def causal_in(engine, config):
    """Each engine's rule. SGLang reads is_causal alone, and vLLM two more keys for all layers."""
    layers = config.get("transformer_layer_config", config)
    stated = [layers.get("is_causal")]
    if engine == "vllm":
        stated.append(config.get("dflash_config", {}).get("causal"))
        if config.get("speculators_model_type") in ("dflash", "dflash2"):
            stated.append(not config["sliding_window_non_causal"])
    stated = [value for value in stated if value is not None]
    return [stated[0] if stated else kind == "sliding_attention" for kind in layers["layer_types"]]


@pytest.mark.parametrize(
    ("engine", "name"),
    [("vllm", name) for name in MASKED]
    + [("sglang", name) for name in MASKED if "speculators" not in name],
)
def test_each_layer_is_served_with_the_mask_that_it_learnt(target, engine, name):
    blueprint = MASKED[name](target)
    config = require_servable(engine, blueprint, target, name).config
    assert causal_in(engine, config) == causal_layers(blueprint)


def test_a_mask_that_vllm_would_spread_to_every_layer_is_refused(target):
    blueprint = block((9, 0), **AS_SPECULATORS)(target)
    with pytest.raises(specjax.UserError, match=r"as vLLM reads it.*--format=speculators"):
        require_servable("vllm", blueprint, target, "it")
    assert fit_layout(blueprint, target, "speculators").config["sliding_window_non_causal"] is False


@pytest.mark.parametrize(
    ("make", "taps", "served_by"),
    [
        (tiny.eagle, (0, 2), {"vllm"}),
        (tiny.block, (2, 1), {"vllm"}),
        (tiny.block, (0, 3), set()),  # After the final norm, as z-lab reads the last layer.
        (tiny.block, (-1, 1), {"vllm", "llama_cpp"}),
        (tiny.eagle, (-1, 1), {"vllm", "sglang"}),
        (tiny.eagle, (1, 1), set()),
    ],
)
def test_only_hidden_states_that_an_engine_captures_are_asked_of_it(target, make, taps, served_by):
    blueprint = make(target, taps=taps)
    for engine in served_by:
        assert require_servable(engine, blueprint, target, "it").blueprint.network.taps == (
            min(taps),
            max(taps),
        )
    for engine in ENGINES.keys() - served_by:
        with pytest.raises(specjax.UserError, match=r"hidden states (after|of 3).*--taps"):
            require_servable(engine, blueprint, target, "it")


def test_the_recipes_that_each_engine_serves():
    served = {
        name: [recipe for recipe, row in RECIPES.items() if not engine.obstacle(row)]
        for name, engine in ENGINES.items()
    }
    assert served == {
        "vllm": ["eagle3", "dflash", "dpace", "dspark", "dflash2", "merlin"],
        "sglang": ["eagle3", "dflash", "dpace", "domino", "dspark", "dflash2", "merlin"],
        "llama_cpp": ["eagle3", "dflash", "dpace", "dspark", "dflash2", "merlin"],
    }


def test_sglang_is_told_of_an_unshifted_dspark_and_of_an_own_head(target):
    unshifted = tiny.block(target, head=HeadConfig("gated_markov", 4))
    config = require_servable("sglang", unshifted, target, "it").config
    assert (config["architectures"], config["sample_from_anchor"]) == (["Qwen3DSparkModel"], False)
    own_head = dataclasses.replace(tiny.block(target), own_head=True)
    fit = require_servable("sglang", own_head, target, "it")
    assert (fit.config["has_own_lm_head"], fit.tables) == (True, ("lm_head",))
    for blueprint, layout in ((unshifted, "deepspec"), (own_head, "zlab")):
        with pytest.raises(specjax.UserError, match="cannot hold"):  # Their authors read neither.
            fit_layout(blueprint, target, layout)


@pytest.mark.parametrize(
    ("engine", "options", "own_head", "message"),
    [
        ("sglang", MARKOV, True, "output head other than the target's in dspark"),
        ("sglang", {"shifted": True}, True, "output head other than the target's in dspark"),
        ("sglang", DFLASH2, True, "output head other than the target's in dflash2"),
        ("sglang", {"ids": PRUNED}, True, "a reduced vocabulary"),
        ("vllm", {"ids": PRUNED, **DFLASH2}, True, "a reduced vocabulary"),
        ("vllm", {"convolved": True}, False, "convolutions or selector alone"),
        ("vllm", DFLASH2 | {"shifted": True}, False, "shifted DFlash2.*--recipe=dflash2"),
    ],
)
def test_what_an_engine_would_ignore_is_refused(target, engine, options, own_head, message):
    blueprint = dataclasses.replace(tiny.block(target, **options), own_head=own_head)
    with pytest.raises(specjax.UserError, match=message):
        require_servable(engine, blueprint, target, "it")


def test_sglang_gets_eagles_switches_and_no_biases(target):
    plain = require_servable("sglang", tiny.eagle(target), target, "it")
    normed = require_servable("sglang", tiny.eagle(target, normed_feedback=True), target, "it")
    assert ("norm_output" in plain.config, normed.config["norm_output"]) == (False, True)
    decoder = dataclasses.replace(target.config, windows=(0,), qkv_bias=True, output_bias=True)
    with pytest.raises(specjax.UserError, match="attention_bias=false"):
        require_servable("sglang", plain.blueprint.with_network(decoder=decoder), target, "it")


def test_where_an_engine_drafts_otherwise_is_said(target):
    with pytest.warns(specjax.UserNotice, match="target's embed_tokens"):
        note_departures(
            "sglang", dataclasses.replace(tiny.eagle(target), own_embedding=True), target
        )
    with pytest.warns(specjax.UserNotice, match="moves the sliding window"):
        note_departures("vllm", MASKED["speculators_sliding"](target), target)


def test_only_eagles_window_needs_sglangs_flag(target, tmp_path):
    def window(blueprint):
        command = serve_command("sglang", blueprint, target, tmp_path)
        return dict(zip(command[3::2], command[4::2], strict=True)).get(
            "--speculative-draft-window-size"
        )

    blueprints = (tiny.eagle(target, window=33), tiny.eagle(target), tiny.block(target, window=33))
    assert list(map(window, blueprints)) == ["33", None, None]


def test_sglang_gets_a_calibration_only_in_the_mode_that_reads_it(target, tmp_path):
    blueprint, mode = tiny.block(target, **MARKOV), "SGLANG_RAGGED_VERIFY_MODE=compact"
    assert mode not in serve_command("sglang", blueprint, target, tmp_path)
    (tmp_path / CALIBRATION).write_text(json.dumps({"temperatures": [1, 2, 3]}))
    with pytest.warns(specjax.UserNotice, match="sps-table-path"):
        command = serve_command("sglang", blueprint, target, tmp_path)
    assert (command[:2], command[-1]) == (["env", mode], str(tmp_path / CALIBRATION))
    adapted = dataclasses.replace(target, lora=types.SimpleNamespace(origin="some/adapter"))
    with pytest.warns(specjax.UserNotice, match="With LoRA"):  # That mode would not start.
        command = serve_command("sglang", blueprint, adapted, tmp_path)
    assert "--enable-lora" in command and not {mode, str(tmp_path / CALIBRATION)} & set(command)
