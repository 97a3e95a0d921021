"""MTP heads: against their equations over transformers' own layer, tuned, and written back."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import specjax
from specjax.drafters.kinds import build
from specjax.formats.mtp import open_head
from specjax.target.mtp import layout_of
from tests import tiny
from tests.target.test_families import write

QWEN, DEEPSEEK = "qwen3_5_moe_text", "deepseek_v3"
NAMES = {  # N_e, N_h, W, the layer and N_out, as vLLM reads them.
    "qwen": ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0.", "norm"),
    "deepseek": ("enorm", "hnorm", "eh_proj", "", "shared_head.norm"),
}


def load(folder):
    shards = map(safetensors.numpy.load_file, folder.glob("*.safetensors"))
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def with_head(folder, family):
    """A tiny model with a random head, in bfloat16's values. Returns the head's stored tensors."""
    target = specjax.load_target(write(folder, family), kernels=False)
    layout, random, head = layout_of(target), tiny.random_reader(5), {}

    def read(name, shape):
        tensor = random(name, shape).astype(ml_dtypes.bfloat16).astype(np.float32)
        head[layout.stored(name, target.config.layers)] = tensor
        return tensor

    body = load(folder)
    safetensors.numpy.save_file(
        body | {layout.stored("fc.weight", 2): np.zeros(1)}, folder / "model.safetensors"
    )
    build(open_head("mtp", target)[0], read, target)
    safetensors.numpy.save_file(body | head, folder / "model.safetensors")
    return head


def by_equations(folder, head, family, tokens, steps):
    """Each greedy step's logits. transformers runs the head's layer, as a model's last."""
    torch = pytest.importorskip("torch", reason="`make oracle` installs PyTorch")
    import transformers

    is_qwen = family.startswith("qwen")
    prefix = "mtp." if is_qwen else "model.layers.2."
    *_, layer_name, _ = names = NAMES["qwen" if is_qwen else "deepseek"]
    own = {name.removeprefix(prefix): tensor for name, tensor in head.items()}
    n_e, n_h, w, n_out = (torch.tensor(own.pop(f"{names[i]}.weight")) for i in (0, 1, 2, 4))
    swapped = shutil.copytree(folder, folder.with_name("swapped"))
    layer = {f"model.layers.1.{name.removeprefix(layer_name)}": x for name, x in own.items()}
    safetensors.numpy.save_file(load(folder) | layer, swapped / "model.safetensors")
    model, other = (
        transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        for path in (folder, swapped)
    )

    def norm(x, gain):
        mean_square = x.pow(2).mean(-1, keepdim=True)
        return x * torch.rsqrt(mean_square + model.config.rms_norm_eps) * (gain + is_qwen)

    def run_layer(x):
        found = []
        hooks = (
            other.model.layers[0].register_forward_hook(lambda *_: x[None]),
            other.model.layers[1].register_forward_hook(lambda _, __, y: found.append(y[0])),
        )
        other.model(inputs_embeds=x[None], use_cache=False)
        for hook in hooks:
            hook.remove()
        return found[0]

    with torch.no_grad():
        h = model.model(torch.tensor(tokens[:-1])[None], use_cache=False).last_hidden_state[0]
        following, logits = list(tokens[1:]), []
        for _ in range(steps):
            e = model.model.embed_tokens(torch.tensor(following))
            if not is_qwen:
                e[0] = 0
            z = norm(run_layer(torch.cat([norm(e, n_e), norm(h, n_h)], -1) @ w.T)[-1], n_out)
            logits.append(model.lm_head(z).numpy())
            h, following = torch.cat([h, z[None]]), [*following, int(logits[-1].argmax())]
    return np.stack(logits)


@pytest.mark.parametrize("family", [QWEN, pytest.param(DEEPSEEK, marks=pytest.mark.slow)])
def test_logits_follow_the_equations(tmp_path, family):
    head, tokens = with_head(tmp_path / "model", family), [5, 9, 200, 31, 7, 7, 120]
    target = specjax.load_target(tmp_path / "model", "float32")
    expected = by_equations(tmp_path / "model", head, family, tokens, 3)
    np.testing.assert_allclose(
        specjax.first_proposal(target, "mtp", tokens).logits, expected, atol=3e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", [QWEN, DEEPSEEK])
def test_a_head_learns_and_is_written_back_with_every_other_tensor_unchanged(tmp_path, family):
    head, prompt = with_head(tmp_path / "model", family), [3, 1, 4, 1, 5]
    target = specjax.load_target(tmp_path / "model", "float32")
    settings = {"max_new_tokens": 21, "min_confidence": 0}
    before = specjax.generate(target, "mtp", prompt, **settings)
    corpus = specjax.build_corpus(
        target=target, prompts=[prompt], max_new_tokens=21, output=tmp_path / "corpus"
    )
    tuned = specjax.train_drafter(
        target=target, data=corpus, init="mtp", output=tmp_path / "run", engine="vllm", steps=120,
        batch_size=1, learning_rate=0.01, evaluate_every=120,
    )  # fmt: skip
    export = specjax.export_drafter(drafter=tuned, format="vllm", output=tmp_path / "tuned")
    assert export.command[:3] == ["vllm", "serve", str(tmp_path / "tuned")]
    assert json.loads(export.command[-1]) == {"method": "mtp", "num_speculative_tokens": 3}

    old, new = load(tmp_path / "model"), load(tmp_path / "tuned")
    changed = {name for name in old if old[name].tobytes() != new[name].tobytes()}
    assert old.keys() == new.keys()
    assert changed and changed <= {name for name in head if ".experts." not in name}
    again = specjax.load_target(tmp_path / "tuned", "float32")
    assert again.identity.fingerprint == target.identity.fingerprint
    for drafter in ("mtp", "mtp+tree2"):
        after = specjax.generate(again, drafter, prompt, **settings)
        assert after.token_ids == before.token_ids
        assert before.acceptance_length < 1.3 < 3 < after.acceptance_length


def test_a_head_that_fine_tuning_dropped_is_named_and_restored(tmp_path):
    head, tuned = with_head(tmp_path / "base", QWEN), write(tmp_path / "tuned", QWEN)
    with pytest.raises(specjax.UserError, match=r"no MTP head.*mtp:BASE"):
        specjax.load_drafter("mtp", specjax.load_target(tuned, layers=False))
    export = specjax.export_drafter(
        target=tuned, drafter=f"mtp:{tmp_path / 'base'}", format="sglang", output=tmp_path / "whole"
    )
    assert {"NEXTN", str(tmp_path / "whole")} <= set(export.command)
    restored, expected = load(tmp_path / "whole"), load(tuned) | head
    assert restored.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(restored[name].astype(np.float32), tensor)
    assert json.loads((tmp_path / "whole/config.json").read_text())["mtp_num_hidden_layers"] == 1


@pytest.mark.slow
def test_a_study_takes_the_head_as_its_baseline(tmp_path):
    with_head(tmp_path / "model", QWEN)
    results = specjax.run_study(
        target=tmp_path / "model", drafters="ngram", prompts=[[3, 1, 4], [1, 5, 9]], budgets=4,
        temperatures="0/0", max_new_tokens=8, only="drafter,record,replay",
        output=tmp_path / "study",
    )  # fmt: skip
    assert {row.drafter for row in results.acceptance} == {"ngram", "mtp"}
    assert (results.drafters["mtp"].method, results.drafters["mtp"].engines) == (
        "mtp",
        ["vllm", "sglang", "llama_cpp"],
    )


def test_a_head_for_another_model_is_refused(tmp_path, target):
    with_head(tmp_path / "base", QWEN)
    wider = specjax.load_target(write(tmp_path / "wider", QWEN, hidden_size=64), layers=False)
    for other in (wider, target):
        with pytest.raises(specjax.UserError, match="is for another model"):
            specjax.load_drafter(f"mtp:{tmp_path / 'base'}", other)
    with pytest.raises(specjax.UserError, match="no MTP head for the family"):
        specjax.load_drafter("mtp", target)
