"""The GPU's kernels, interpreted on a CPU, against plain XLA."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax.decode.pool import Paging
from specjax.decode.requests import numbered
from specjax.decode.scheduler import Scheduler
from specjax.drafters.tree import Tree
from specjax.ops import gpu, platform
from specjax.ops.matrices import Fused, Grouped
from specjax.ops.pallas import cached, trials
from specjax.settings import Decoding, Sampling
from tests import tiny

INTERPRETED = gpu.GpuKernels(interpret=True)
EXPERTS = {
    "model_type": "qwen3_moe",
    "architectures": [],
    "head_dim": 16,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "mlp_only_layers": [0],
    "num_hidden_layers": 2,
}


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, gpu.TOLERANCE)]
)
@pytest.mark.parametrize("name", trials.TRIALS)
def test_each_kernel_equals_xla(name, dtype, tolerance):
    assert trials.error(name, INTERPRETED, dtype, 32) <= tolerance


def test_one_program_may_take_all_of_a_rows_keys(monkeypatch):
    monkeypatch.setattr(cached, "_PROGRAMS", 1)
    assert trials.error(gpu.CACHED, INTERPRETED, jnp.float32, 16) <= 1e-5


def test_a_kernel_that_fails_or_differs_is_refused_and_named_once(monkeypatch):
    wrong = gpu.grouped.multiply
    monkeypatch.setattr(gpu.grouped, "multiply", lambda *given: 1.1 * wrong(*given))
    monkeypatch.setattr(gpu.cutoff, "leading", lambda *_, **__: 1 / 0)
    message = r"width 48 .*grouped products \(it differs from XLA by 10%\); top-k and top-p \(Zero"
    with pytest.warns(specjax.UserNotice, match=message) as caught:
        refused = {gpu.refusals(INTERPRETED, 48) for _ in range(2)}
    assert refused == {frozenset(trials.TRIALS)} and len(caught) == 1


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tiny.write_target(tmp_path_factory.mktemp("experts"), **EXPERTS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(platform.BACKENDS, "cpu", lambda *_: INTERPRETED)
        return specjax.load_target(folder), specjax.load_target(folder, kernels=False)


def test_packed_sequences_get_the_hidden_states_that_each_has_alone(pair, target, xla_target):
    tokens = np.random.default_rng(0).integers(260, size=(1, 208))
    positions = np.r_[:150, :40, [0] * 18][None]
    read = jax.jit(lambda decoder, *given: decoder.read(*given[:2], (0, 2), given[2]))
    for own, oracle in ((pair[0], pair[1]), (target, xla_target), (xla_target, xla_target)):
        packed = read(own.decoder, tokens, np.int32([190]), positions)[0]
        for part in (np.s_[:150], np.s_[150:190]):
            alone = tiny.forward(oracle, tokens[0, part], (0, 2))[1]
            np.testing.assert_allclose(packed[part], alone, rtol=1e-3, atol=1e-4)
    layer = pair[0].decoder.layers[1]
    assert isinstance(layer.mixer.qkv.weight, Fused)
    assert isinstance(layer.feed_forward.experts.stack.down.weight, Grouped)


@pytest.mark.parametrize("paging", [None, Paging()], ids=["dense", "paged"])
def test_decoding_with_batched_prefill_gives_xlas_tokens(pair, paging, monkeypatch):
    monkeypatch.setattr(
        gpu, "GPU", dataclasses.replace(gpu.GPU, prefill_chunk=32, capacity_step=64)
    )
    rng = np.random.default_rng(1)
    requests = numbered(rng.integers(250, size=n).tolist() for n in (5, 70, 33, 64, 1, 40, 9))
    decoding, answers = Decoding(8, Sampling(0.8, top_k=70, top_p=0.9), min_confidence=0), []
    for target in pair:
        drafter = Tree(tiny.drafter(target, tiny.eagle(target)), 2)
        scheduler = Scheduler(
            target, drafter, decoding, longest_prompt=70, concurrency=3, paging=paging
        )
        answers.append([answer.token_ids for answer in scheduler.answer(requests)])
        assert scheduler.runner.prefill_rows == (3 if target.kernels else 1)
    assert answers[0] == answers[1]


ON_A_MESH = """
import sys, specjax
from specjax.ops import gpu, platform

platform.BACKENDS["cpu"] = lambda dtype, dim, mesh: gpu.GpuKernels(mesh, interpret=True)
prompts, found = [[1, 2, 3, 1, 2], [7] * 40, [9, 8], [5, 5, 6]], []
ways = {"one": {"kernels": False}, "four": {"mesh": (2, 2), "fully_sharded": True}}
for name, how in ways.items():
    target = specjax.load_target(sys.argv[1], **how)
    sampling = {"temperature": 0.7, "top_p": 0.9, "max_new_tokens": 6}
    answers = specjax.generate_many(target, "ngram+tree", prompts, **sampling)
    corpus = specjax.build_corpus(
        target=target, prompts=prompts * 2, max_new_tokens=6, output=f"corpus_{name}"
    )
    seen, sizes = [], {"steps": 2, "batch_size": 4, "layers": 1, "budget": 3, "features": "online"}
    specjax.train_drafter(
        target=target, data=corpus, recipe="dflash", output=name, on_metrics=seen.append, **sizes
    )
    found.append(([a.token_ids for a in answers], [own.gradient_norm for own in seen]))
(tokens, norms), (mesh_tokens, mesh_norms) = found
assert tokens == mesh_tokens, found
assert all(abs(a / b - 1) < 0.01 for a, b in zip(norms, mesh_norms)), found
"""


@pytest.mark.slow
def test_four_devices_with_the_kernels_equal_one_without(tmp_path):
    folder = tiny.write_target(tmp_path / "target", **EXPERTS, num_key_value_heads=2)
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-c", ON_A_MESH, folder]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.slow
def test_the_accelerator_check_runs_and_saves_each_result(tmp_path):
    flags = f"--model=tiny --interpret --parts=overfit:dcore,training --output={tmp_path / 'out'}"
    command = ["make", "-s", "accelerator-check", f"PYTHON={sys.executable}", f"FLAGS={flags}"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    learnt, timed = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert learnt["rounds"] == [4] * 5 and timed["tokens_per_second"] > 0


@pytest.mark.slow
def test_the_accelerator_check_stops_where_there_is_no_card(tmp_path):
    flags = f"FLAGS=--model=tiny --parts=limits --output={tmp_path / 'out'}"
    command = ["make", "-s", "accelerator-check", f"PYTHON={sys.executable}", flags]
    command += ["JAX_PLATFORMS=cpu"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode and "finds no accelerator" in done.stderr
