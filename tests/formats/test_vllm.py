"""Our exports in a real vLLM, which VLLM names. `pytest -s` shows the figures.

The served drafter is trained here. VLLM_DRAFTERS may list others, separated by commas, to be
served on the built-in prompts too.
"""

import json
import os
import re
from pathlib import Path

import pytest

import specjax
from specjax.data.prompts import first_of_each_task, read_prompts
from specjax.decode.requests import to_tokens
from specjax.formats.export import export
from specjax.formats.serving import require_servable
from specjax.formats.stored import target_of
from specjax.settings import DEFAULT_TARGET
from tests import engines
from tests.formats.masks import MASKED, causal_layers
from tests.word_problems import NEW_TOKENS

DRAFTERS = [name for name in os.environ.get("VLLM_DRAFTERS", "").split(",") if name]
# What vLLM's own loader and DFlash layers make of each folder's config.
ASK_VLLM = """
import json, sys, types
from vllm.model_executor.models.qwen3_dflash import _dflash_layer_causal
from vllm.transformers_utils.config import get_config
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

def reading(folder):
    config = get_config(folder, trust_remote_code=False)
    speculation = types.SimpleNamespace(draft_model_config=types.SimpleNamespace(hf_config=config))
    return {
        "causal": [_dflash_layer_causal(config, i) for i in range(config.num_hidden_layers)],
        "taps": [layer - 1 for layer in get_eagle3_aux_layers_from_config(speculation)],
    }

print(json.dumps([reading(folder) for folder in sys.argv[1:]]))
"""


def counter(metrics, name):
    return sum(map(float, re.findall(rf"^vllm:spec_decode_{name}_total\S* (\S+)", metrics, re.M)))


def require_equal_acceptance(name, target, prompts, home):
    drafter = specjax.load_drafter(name, target)
    answers = specjax.generate_many(
        target, drafter, prompts, max_new_tokens=NEW_TOKENS, min_confidence=0
    )
    rounds = [length for answer in answers for length in answer.round_lengths]
    ours = sum(rounds) / len(rounds)
    assert ours >= 1.2, "a drafter that is never right would pass in any layout"

    _, *arguments = export(name, target, "vllm", home / "export").command
    arguments[1] = str(target.folder)  # The server is offline.
    with engines.vllm(arguments, home / "vllm.log") as url:
        tokens = [to_tokens(prompt, target, thinking=False) for prompt in prompts]
        body = {"prompt": tokens, "max_tokens": NEW_TOKENS, "temperature": 0}
        choices = json.loads(engines.ask(f"{url}/v1/completions", body))["choices"]
        metrics = engines.ask(f"{url}/metrics")
    served = 1 + counter(metrics, "num_accepted_tokens") / counter(metrics, "num_drafts")
    print(f"\n{Path(name).name}: vLLM {served:.3f}, ours {ours:.3f}, in {len(rounds)} rounds")
    assert len(choices) == len(prompts)
    assert served == pytest.approx(ours, rel=0.03)


@engines.needs_vllm
def test_vllm_serves_a_pruned_dflash_at_budget_8_as_it_was_trained(word_problems, tmp_path):
    name = word_problems.drafter("dflash_8", "--engine=vllm", "--recipe=dflash", "--budget=8")
    target = specjax.load_target(DEFAULT_TARGET)
    require_equal_acceptance(name, target, word_problems.prompts, tmp_path)
    config = json.loads((tmp_path / "export" / "config.json").read_text())
    assert (config["draft_vocab_size"], config["block_size"]) == (512, 8)
    # A causal mask would cost a drafter this small too little for acceptance to show it.
    (reading,) = engines.in_vllms_python(ASK_VLLM, tmp_path / "export")
    assert reading["causal"] == [False]


@engines.needs_vllm
def test_vllm_reads_every_mask_and_tap_as_we_mean_it(target, tmp_path):
    blueprints = {name: make(target) for name, make in MASKED.items()}
    for name, blueprint in blueprints.items():
        (tmp_path / name).mkdir()
        config = require_servable("vllm", blueprint, target, name).config
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    old = Path(__file__).parent / "version_1" / "exports" / "pruned_dflash"
    wrong, *readings = engines.in_vllms_python(ASK_VLLM, old, *(tmp_path / n for n in blueprints))
    assert wrong["causal"] == [True, True]  # Its layers learnt to see the whole block.
    assert dict(zip(blueprints, readings, strict=True)) == {
        name: {"causal": causal_layers(own), "taps": sorted(own.network.taps)}
        for name, own in blueprints.items()
    }


if DRAFTERS:  # With none, pytest would count an empty list of cases as a skip.

    @engines.needs_vllm
    @pytest.mark.parametrize("name", DRAFTERS, ids=lambda name: Path(name).name)
    def test_vllm_accepts_as_many_drafts_as_we_do(name, tmp_path):
        prompts = [own.messages for own in first_of_each_task(read_prompts("examples"), 6)]
        require_equal_acceptance(name, specjax.load_target(target_of(name)), prompts, tmp_path)
