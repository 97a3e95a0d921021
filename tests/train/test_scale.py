"""Several devices and several hosts, each in processes of their own, against one device."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from launch.specjax_verbs import main
from specjax.data.corpus import load_corpus
from tests import engines, tiny

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
DATA = "--max_new_tokens=12 --concurrency=4 --features=online"
TRAIN = (
    "--dtype=float32 --recipe=dspark --budget=4 --layers=1 --vocabulary=100 --anchors=8 --steps=6 "
    "--batch_size=4 --learning_rate=0.003 --evaluate_every=2 --features=online"
)
ON_FOUR_DEVICES = """
import contextlib, json, sys
from pathlib import Path
import pytest, specjax
from launch import flags
from launch.specjax_verbs import main, train as verb
from specjax.data.corpus import load_corpus
from specjax.train.run import train

folder, data, settings = sys.argv[1], sys.argv[2].split(), sys.argv[3].split()
assert not main(["data", f"--target={folder}", "--mesh=2,2", "--output=corpus", *data])
options = flags.parse(verb.Options, ["--data=", "--output=", *settings])

def stop(task, done, total):
    if (task, done) == ("Training", 4):
        raise KeyboardInterrupt

target = specjax.load_target(folder, mesh=(2, 2), fully_sharded=True)
weight = target.decoder.layers[0].feed_forward.mlp.down.weight.parts[0][...]
assert weight.addressable_shards[0].data.size == weight.size // 4
given = (load_corpus("corpus"), Path("run"), options.training, options.bookkeeping)
with contextlib.suppress(KeyboardInterrupt):
    train(target, *given, progress=stop)
assert not main(["train", f"--target={folder}", "--data=corpus", "--output=run", *settings])

prompts = [tokens[:n] for tokens, n in load_corpus("corpus").samples[:4]]
drafter = specjax.load_drafter("run+ngram+tree", target)
answers = specjax.generate_many(target, drafter, prompts, max_new_tokens=12)
Path("answers.json").write_text(json.dumps([answer.token_ids for answer in answers]))
for mesh, message in (((1, 4), "num_key_value_heads"), ((3, 2), "6 devices, but there are 4")):
    with pytest.raises(specjax.UserError, match=message):
        specjax.load_target(folder, mesh=mesh)
"""


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """A target, prompts, and what one device makes of them."""
    home = tmp_path_factory.mktemp("single")
    tiny.write_target(home / "target", num_key_value_heads=2)
    for file in (home / "target").glob("tokenizer*"):  # Each process would take seconds to load it.
        file.unlink()
    rows = (json.dumps({"input_ids": [n, *range(n % 5)]}) for n in range(12))
    (home / "prompts.jsonl").write_text("\n".join(rows))
    target = f"--target={home / 'target'}"
    assert not main(
        [
            "data",
            target,
            f"--prompts={home / 'prompts.jsonl'}",
            f"--output={home / 'corpus'}",
            *DATA.split(),
        ]
    )
    assert not main(
        ["train", target, f"--data={home / 'corpus'}", f"--output={home / 'run'}", *TRAIN.split()]
    )
    return home


def run(command, cwd, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{variables.pop('PATH', os.environ['PATH'])}"
    imports = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PATH": path, "PYTHONPATH": imports, "JAX_PLATFORMS": "cpu"}
    environment |= {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def assert_same(single, corpus, trained):
    ours, theirs = (load_corpus(folder).samples for folder in (corpus, single / "corpus"))
    assert [s.tokens.tolist() for s in ours] == [s.tokens.tolist() for s in theirs]
    rows = [(f / "metrics.jsonl").read_text().splitlines() for f in (trained, single / "run")]
    for row, expected in zip(*rows, strict=True):
        assert json.loads(row) == pytest.approx(json.loads(expected), rel=1e-3)


def test_four_devices_match_one_and_resume_on_another_mesh(single, tmp_path):
    """With validation on: github.com/vllm-project/speculators/pull/411 crashed on such a resume."""
    arguments = [single / "target", f"{DATA} --prompts={single / 'prompts.jsonl'}", TRAIN]
    done = run([sys.executable, "-c", ON_FOUR_DEVICES, *arguments], tmp_path, JAX_NUM_CPU_DEVICES=4)
    assert "Resuming after step 4 of 6" in done.stderr
    assert_same(single, tmp_path / "corpus", tmp_path / "run")
    expected = [tokens[n:].tolist() for tokens, n in load_corpus(single / "corpus").samples[:4]]
    assert json.loads((tmp_path / "answers.json").read_text()) == expected


def job_variables(single, work, train_flags):
    return {
        "TARGET": single / "target",
        "PROMPTS": single / "prompts.jsonl",
        "WORK": work,
        "PORT": engines.free_port(),
        "DATA_FLAGS": DATA,
        "TRAIN_FLAGS": f"{train_flags} {TRAIN} --checkpoints={work / 'checkpoints'}",
    }


def test_the_slurm_job_on_two_loopback_processes_matches_one_device(single, tmp_path):
    stand_ins = {
        "scontrol": "echo 127.0.0.1; echo 127.0.0.1",
        "srun": 'SLURM_PROCID=1 "$@" & SLURM_PROCID=0 "$@" && wait $!',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    variables = job_variables(single, tmp_path, "--flagfile=qwen3_8b_budget16")
    variables |= {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
    run(
        ["bash", "launch/cloud/slurm.sbatch"],
        ROOT,
        SLURM_JOB_NODELIST="n",
        SLURM_NTASKS=2,
        **variables,
    )
    assert_same(single, tmp_path / "corpus", tmp_path / "drafter")
    assert len(list((tmp_path / "checkpoints" / "6" / "state").glob("ocdbt.process_*"))) == 2


@pytest.mark.parametrize("kind", ["gpu", "tpu"])
def test_a_skypilot_jobs_commands_run(single, tmp_path, kind):
    job = yaml.safe_load((ROOT / f"launch/cloud/skypilot_{kind}.yaml").read_text())
    variables = job["envs"] | job_variables(single, tmp_path, job["envs"]["TRAIN_FLAGS"])
    variables["TRAIN_FLAGS"] += " --mesh=1,1 --norematerialize"
    node = {"SKYPILOT_NODE_IPS": "127.0.0.1", "SKYPILOT_NUM_NODES": 1, "SKYPILOT_NODE_RANK": 0}
    run(["bash", "-c", job["run"]], ROOT, GLOO_SOCKET_IFNAME="lo", **variables, **node)
    assert_same(single, tmp_path / "corpus", tmp_path / "drafter")
