"""The real libraries, offline and with their reporting off."""

import json
import sys

import pytest

import specjax
from specjax.train import trackers

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    environment = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(tmp_path)),
        "MLFLOW_TRACKING_URI": (tmp_path / "mlflow").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def train(target, tmp_path_factory):
    corpus = specjax.build_corpus(
        target=target,
        prompts=[f"Question {n}" for n in range(6)],
        max_new_tokens=8,
        output=tmp_path_factory.mktemp("corpus"),
    )
    sizes = {"recipe": "dflash", "budget": 3, "steps": 4, "evaluate_every": 2}
    return lambda output, **more: specjax.train_drafter(
        target=target, data=corpus, output=output, **sizes, **more
    )


def test_tune_tracks_its_training_and_not_its_pilot(target, tmp_path, monkeypatch):
    runs = []

    def connect(library, key, folder, settings):
        runs.append([])
        return trackers.Connection(lambda step, values: runs[-1].append(step), lambda: None)

    monkeypatch.setitem(trackers.TRACKERS, "mlflow", connect)
    prompts = [f"Order {n}?" for n in range(64)]
    tuned = specjax.tune(
        target=target, prompts=prompts, max_new_tokens=12, output=tmp_path / "run", track="mlflow"
    )
    (steps,) = runs
    assert tuned.training.steps in steps


def test_a_resumed_run_is_one_run_in_mlflow(train, tmp_path):
    def stop(metrics):
        if metrics.step == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "run", track="mlflow", on_metrics=stop)
    train(tmp_path / "run", track="mlflow")

    import mlflow

    (run,) = mlflow.search_runs(experiment_names=["specjax"], output_format="list")
    assert (run.info.status, run.data.params["recipe"]) == ("FINISHED", "dflash")
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")
    rows = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert {own.step: own.value for own in history} == {row["step"]: row["loss"] for row in rows}


def test_wandb_gets_the_settings_and_the_metrics(train, tmp_path):
    import wandb

    runs = []
    trained = train(tmp_path / "run", track="wandb", on_metrics=lambda _: runs.append(wandb.run))
    wandb.teardown()
    (stored,) = (tmp_path / "run/wandb").glob("offline-run-*/*.wandb")
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert runs[0].project == "specjax"
    for value in (trained.settings.corpus_digest, repr(last["loss"])[:12]):
        assert value.encode() in stored.read_bytes()


def test_a_tracker_that_fails_is_named_once_and_training_ends(train, tmp_path, monkeypatch):
    def fail(*_):
        raise ConnectionError("it went away")

    monkeypatch.setitem(trackers.TRACKERS, "mlflow", lambda *_: trackers.Connection(fail, fail))
    with pytest.warns(specjax.UserNotice, match="no more metrics: it went away") as notices:
        train(tmp_path / "run", track="mlflow")
    assert len(notices) == 1 and (tmp_path / "run/metrics.jsonl").read_text().count("\n") == 4


def test_a_missing_library_is_named_before_anything_is_written(train, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(specjax.UserError, match=r"pip install '.\[wandb\]'"):
        train(tmp_path / "run", track="wandb")
    assert not (tmp_path / "run").exists()
