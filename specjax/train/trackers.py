"""Weights & Biases and MLflow. Each takes its address, account and project from the environment."""

import hashlib
import importlib
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from specjax.io.documents import Json
from specjax.io.errors import UserError, UserNotice

_PROJECT = "specjax"


class Connection(NamedTuple):
    log: Callable[[int, Mapping[str, float]], object]
    finish: Callable[[], object]


def _wandb(wandb: ModuleType, key: str, folder: Path, settings: Json) -> Connection:
    project = os.environ.get("WANDB_PROJECT", _PROJECT)
    run = wandb.init(
        project=project, id=key, name=folder.name, config=settings, resume="allow", dir=folder
    )
    run.define_metric("*", step_metric="step")  # Its own count cannot go back to a checkpoint.
    return Connection(lambda step, values: run.log({"step": step, **values}), run.finish)


def _mlflow(mlflow: ModuleType, key: str, folder: Path, settings: Json) -> Connection:
    if not {"MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"} & {*os.environ}:
        mlflow.set_experiment(_PROJECT)
    earlier = mlflow.search_runs(filter_string=f"tags.specjax_run = '{key}'", output_format="list")
    run_id = earlier[0].info.run_id if earlier else None
    mlflow.start_run(run_id, run_name=folder.name, tags={"specjax_run": key})
    mlflow.log_params(settings)
    return Connection(
        lambda step, values: mlflow.log_metrics(values, step, synchronous=False), mlflow.end_run
    )


TRACKERS = {"wandb": _wandb, "mlflow": _mlflow}  # By the name of its library, and of our extra.


def require_library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as missing:
        raise UserError(f"--track={name} needs it installed: pip install '.[{name}]'.") from missing


class Tracker:
    """One run there, which a resumed run goes on with. Its later faults do not stop training."""

    def __init__(self, name: str, folder: Path, settings: Json) -> None:
        library, folder = require_library(name), folder.resolve()
        key = hashlib.sha256(repr((str(folder), settings)).encode()).hexdigest()[:16]
        self._name = name
        try:
            self._connection: Connection | None = TRACKERS[name](library, key, folder, settings)
        except Exception as fault:
            raise UserError(f"--track={name} could not start its run: {fault}") from fault

    def _try(self, action: Callable[[Connection], object]) -> None:
        try:
            if self._connection:
                action(self._connection)
        except Exception as fault:
            self._connection = None
            message = f"{self._name} gets no more metrics: {fault}. metrics.jsonl has them all."
            warnings.warn(message, UserNotice, stacklevel=2)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self._try(lambda connection: connection.log(step, values))

    def close(self) -> None:
        self._try(lambda connection: connection.finish())
