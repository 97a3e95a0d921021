"""Sets a study up in its folder, and runs what is missing."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np

from specjax.data.corpus import load_corpus
from specjax.data.prompts import Prompt
from specjax.io.documents import Format, Json
from specjax.io.errors import require
from specjax.io.progress import Progress, silent
from specjax.plan.advice import RESULTS
from specjax.study import protocol
from specjax.study.cells import Store
from specjax.study.estimates import Estimator
from specjax.study.experiment import Experiment
from specjax.study.lab import Lab
from specjax.study.results import gather
from specjax.study.settings import Entry, Study
from specjax.target.loading import Target
from specjax.train.settings import Bookkeeping

MANIFEST = Format("specjax-study-folder", 1)


def _open(folder: Path, target: Target | None) -> tuple[Json, Json]:
    """What the cells' keys say of the target and of the machine. A dry run takes the folder's."""
    path = folder / "study.json"
    stored = MANIFEST.read(path) if path.exists() else None
    now = target.provenance() if target else stored
    if now is None:
        return {}, {}
    was = (stored or now)["target"]
    require(
        was["fingerprint"] == now["target"]["fingerprint"],
        f"{folder} holds a study of {was['name']} ({was['fingerprint']}), not of these weights "
        f"({now['target']['name']}, {now['target']['fingerprint']}). Choose another --output.",
    )
    if target:
        MANIFEST.write(path, now)
    return {"target": was["fingerprint"], "dtype": now["dtype"]}, {"hardware": now["hardware"]}


def _spread(prompts: Sequence[Prompt], count: int | None) -> list[Prompt]:
    """Evenly, since training sets are often sorted by source."""
    size = min(count or len(prompts), len(prompts))
    return [prompts[n * len(prompts) // size] for n in range(size)]


def set_up(
    study: Study,
    entries: Sequence[Entry],
    folder: Path,
    tests: Sequence[Prompt],
    limit: int | None,
    training: Sequence[Prompt],
    estimator: Estimator,
    target: Target | None,  # None for a dry run.
    progress: Progress = silent,
    bookkeeping: Bookkeeping = Bookkeeping(),
) -> Experiment:
    subject, machine = _open(folder, target)
    training = _spread(training, study.train_limit)
    texts = [protocol.last_turn(prompt) for prompt in training]
    if study.data and target and any(entry.training for entry in entries):
        (corpus := load_corpus(study.data)).check_target(target)
        texts = [target.chat.decode(s.tokens[: s.prompt_length].tolist()) for s in corpus.samples]
    dropped = np.flatnonzero(list(map(protocol.Overlap(tests), texts))).tolist()
    kept = [training[index] for index in np.setdiff1d(range(len(training)), dropped)]
    tasks = protocol.by_task(tests, limit)
    lab = Lab(study, Store(folder), tasks, kept, dropped, target, progress, bookkeeping)
    return Experiment(lab, entries, subject, machine, estimator)


def run_study(
    experiment: Experiment, folder: Path, kinds: Collection[str], announce: Callable[[str], None]
) -> Json:
    """Computes the missing cells of `kinds`, then writes and returns the results so far."""
    failures = experiment.lab.store.run(experiment.cells, kinds, announce)
    results = gather(experiment, failures)
    RESULTS.write(folder / "results.json", results)
    return results


def dry_run(experiment: Experiment, teraflops: float) -> list[Json]:
    """For each kind of cell, how many there are and what those not yet done will take."""
    kinds: dict[str, Json] = {}
    for cell in experiment.cells:
        row = kinds.setdefault(cell.kind, dict.fromkeys(("cells", "done", "hours", "gigabytes"), 0))
        is_done = experiment.lab.store.is_done(cell)
        row["cells"] += 1
        row["done"] += is_done
        row["hours"] += (not is_done) * cell.flops / (3600e12 * teraflops)
        row["gigabytes"] += (not is_done) * cell.disk / 1e9
    return [{"kind": kind, **row} for kind, row in kinds.items()]
