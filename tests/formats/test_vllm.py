"""Our exports in a real vLLM. It needs VLLM, and in VLLM_DRAFTERS the folders of trained drafters,
separated by commas. `pytest -s` shows the figures.
"""

import json
import os
import re
from pathlib import Path

import pytest

import specjax
from specjax.data.prompts import first_of_each_task, read_prompts
from specjax.decode.generation import to_tokens
from specjax.formats.export import export
from specjax.formats.stored import target_of
from tests import engines

DRAFTERS = [name for name in os.environ.get("VLLM_DRAFTERS", "").split(",") if name]
NEW_TOKENS = 96


def counter(metrics, name):
    return sum(map(float, re.findall(rf"^vllm:spec_decode_{name}_total\S* (\S+)", metrics, re.M)))


@engines.needs_vllm
@pytest.mark.parametrize("name", DRAFTERS, ids=lambda name: Path(name).name)
def test_vllm_accepts_as_many_drafts_as_we_do(name, tmp_path):
    target = specjax.load_target(target_of(name))
    examples = first_of_each_task(read_prompts("examples"), 6)
    prompts = [to_tokens(example.messages, target, thinking=False) for example in examples]
    _, *arguments = export(name, target, "vllm", tmp_path / "export").command
    arguments[1] = str(target.folder)  # The server is offline.
    with engines.vllm(arguments, tmp_path / "vllm.log") as url:
        body = {"prompt": prompts, "max_tokens": NEW_TOKENS, "temperature": 0}
        assert len(json.loads(engines.ask(f"{url}/v1/completions", body))["choices"]) == len(
            prompts
        )
        metrics = engines.ask(f"{url}/metrics")
    served = 1 + counter(metrics, "num_accepted_tokens") / counter(metrics, "num_drafts")

    drafter = specjax.load_drafter(name, target)
    answers = specjax.generate_many(
        target, drafter, prompts, max_new_tokens=NEW_TOKENS, min_confidence=0
    )
    rounds = [length for answer in answers for length in answer.round_lengths]
    ours = sum(rounds) / len(rounds)
    print(f"\n{Path(name).name}: vLLM {served:.3f}, ours {ours:.3f}")
    assert ours > 1.2, "a drafter that is never right would pass in any layout"
    assert served == pytest.approx(ours, rel=0.05)
