"""What a run keeps beside its drafter, in folders that hold other people's work too."""

import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import pytest
from orbax.checkpoint._src.path import atomicity, atomicity_defaults

import specjax
from specjax.train import records
from specjax.train.metrics import MetricsLog, TrainingMetrics
from specjax.train.records import Checkpoints, Notes, Score
from specjax.train.step import TrainState


@pytest.fixture(params=["disk", "bucket"])
def unfinished(request, monkeypatch):
    """The name of a step that is being saved. Orbax's rule for buckets runs on a local folder."""
    if request.param == "disk":
        return "{}.orbax-checkpoint-tmp".format
    for name in ("get_default_temporary_path_class", "get_item_default_temporary_path_class"):
        monkeypatch.setattr(
            atomicity_defaults, name, lambda *_, **__: atomicity.CommitFileTemporaryPath
        )
    return str


def save(folder, *steps):
    checkpoints = Checkpoints(str(folder))
    for step in steps:
        checkpoints.save(TrainState({"w": jnp.full(2, step)}, ()), Notes(step, {}, Score()))
    checkpoints.close()


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("a week of work")


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_only_our_own_checkpoints_are_ever_deleted(tmp_path, unfinished):
    save(tmp_path, 5, 6)
    theirs = ("data/a.bin", "1/notes/b.txt", "007/c", "5/README", "x.orbax-checkpoint-tmp/d", "2")
    plant(tmp_path, *theirs)
    save(tmp_path, 8, 9)
    assert all((tmp_path / name).read_text() == "a week of work" for name in theirs)
    assert names(tmp_path) == {"8", "9", *(name.split("/")[0] for name in theirs)}
    assert names(tmp_path / "5") == {"README"}
    assert Checkpoints(str(tmp_path)).notes().step == 9


def test_a_save_that_was_killed_is_passed_over_and_then_cleared(tmp_path, unfinished):
    save(tmp_path, 3)
    for step in (4, 7):
        shutil.copytree(tmp_path / "3", tmp_path / unfinished(step))
        (tmp_path / unfinished(step) / "commit_success.txt").unlink()
    assert Checkpoints(str(tmp_path)).notes().step == 3
    save(tmp_path, 4)
    assert names(tmp_path) == {"3", "4"}
    assert Checkpoints(str(tmp_path)).notes().step == 4


@pytest.mark.parametrize(
    "theirs",
    [
        ["2026/results.csv"],
        ["10/state/w", "10/_CHECKPOINT_METADATA", "10/commit_success.txt"],  # Another trainer's.
        ["10"],
    ],
)
def test_what_has_the_name_of_a_coming_step_is_refused(tmp_path, unfinished, theirs):
    opened_before = Checkpoints(str(tmp_path))
    plant(tmp_path, *theirs)
    step = int(theirs[0].split("/")[0])
    with pytest.raises(specjax.UserError, match=f"{step} is not a checkpoint of this run"):
        Checkpoints(str(tmp_path))
    with pytest.raises(specjax.UserError, match=f"{step} is not a checkpoint of this run"):
        opened_before.save(TrainState({"w": jnp.zeros(2)}, ()), Notes(step, {}, Score()))
    assert all((tmp_path / name).exists() for name in theirs)


def test_a_bucket_path_is_not_taken_for_a_local_one(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(records.epath, "Path", lambda where: opened.append(where) or tmp_path)
    Checkpoints("gs://bucket/run")
    assert opened == ["gs://bucket/run"]


def test_the_log_is_opened_once_for_each_checkpoint_and_can_be_followed(tmp_path, monkeypatch):
    """A mounted bucket moves the whole file for each opening."""
    log, openings, real = MetricsLog(tmp_path, 0), [], Path.open
    monkeypatch.setattr(
        Path,
        "open",
        lambda path, mode="r", *a, **k: openings.append(mode) or real(path, mode, *a, **k),
    )
    for step in range(1, 41):
        log.write(TrainingMetrics(step, loss=1 / step))
        assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == step
        if step % 20 == 0:
            log.commit()
    log.close()
    assert openings.count("a") == 2


@pytest.mark.parametrize("damage", [b'{"step": 2, "lo', b"\0\xff\0", b"[2]", b'{"step": null}'])
def test_a_damaged_line_is_named_and_the_others_stay(tmp_path, damage):
    lines = [b'{"step": 1}', damage, b'{"step": 3}', b'{"step": 4}', b'{"step": 5, "lo']
    (tmp_path / "metrics.jsonl").write_bytes(b"\n".join(lines))
    with pytest.warns(specjax.UserNotice, match="1 line.*from line 2"):
        log = MetricsLog(tmp_path, first_step=4)
    log.write(TrainingMetrics(4, loss=0.5))
    log.close()
    *earlier, last = (tmp_path / "metrics.jsonl").read_bytes().splitlines()
    assert (earlier, json.loads(last)) == (lines[:3], {"step": 4, "loss": 0.5})


def test_a_requeued_slurm_job_keeps_its_log():
    job = (Path(__file__).parents[2] / "launch/cloud/slurm.sbatch").read_text()
    directives = job.partition("\nset ")[0].splitlines()  # Slurm reads none after a command.
    assert {"#SBATCH --requeue", "#SBATCH --open-mode=append"} <= set(directives)
