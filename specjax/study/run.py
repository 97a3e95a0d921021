"""`specjax.run_study`: sets a study up in its folder, and runs what is missing."""

import contextlib
import dataclasses
import datetime
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from specjax.data.corpus import load_corpus
from specjax.data.features import weights_name
from specjax.data.prompts import Prompt
from specjax.drafters.kinds import default_taps
from specjax.formats.drafter import is_trained
from specjax.formats.mtp import has_head
from specjax.formats.stored import StoredDrafter
from specjax.io.documents import Format
from specjax.io.errors import UserError, require
from specjax.io.files import local_path, spare_others
from specjax.io.keywords import as_keywords
from specjax.io.progress import Announce, Progress, silent, unannounced
from specjax.ops import tuning
from specjax.ops.backend import tuning_here
from specjax.perf.results import Provenance, provenance_of
from specjax.plan import results as plans
from specjax.plan import study_results
from specjax.plan.planning import answer
from specjax.plan.settings import Question
from specjax.plan.study_results import CellName, StudyResults
from specjax.study import descriptions, estimates, protocol, report
from specjax.study.backends import OurDecoder, TargetBackend, UsersEngine
from specjax.study.cells import CellStore
from specjax.study.contenders import Contender, parse_contenders
from specjax.study.dry_run import DryRun, dry_run
from specjax.study.experiment import Experiment
from specjax.study.gathering import gather
from specjax.study.settings import CELL_KINDS, StudyOptions
from specjax.study.worker import CellWorker
from specjax.target.loading import Target

MANIFEST = Format("specjax-study-folder", 1)
_MANIFEST_FILE = "study.json"
# What our code measures is measured again when that code changes. What it made, at far greater
# cost, is kept: answers and weights are no less what they were.
_MEASUREMENTS = ("drafter", "replay", "profile", "live")
_NAMED = 8  # Stale cells in a notice. The results name all.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Manifest(Provenance):
    # For chat templates that print the date: a resumed study renders the same prompts.
    date: datetime.date = dataclasses.field(default_factory=datetime.date.today)


class CellsFailed(UserError):
    """Some cells failed. `results` has all that did not need them, and has been written."""

    def __init__(self, results: StudyResults) -> None:
        failed = [cell for cell in results.unfinished if cell.error]
        reasons = " ".join(f"{cell.kind} of {cell.label}: {cell.error}" for cell in failed[:3])
        super().__init__(
            f"{len(failed)} cells failed; the others are stored. Run again to retry them. {reasons}"
        )
        self.results = results


def _spare_users_files(folder: Path, options: StudyOptions) -> None:
    is_study = MANIFEST.wrote(folder / _MANIFEST_FILE)
    is_report = study_results.FORMAT.wrote(folder / study_results.RESULTS_FILE)
    spare_others(folder, _MANIFEST_FILE, ours=is_study)
    spare_others(folder, *report.FILES, ours=is_study or is_report)
    plans.spare_other_plans(folder)


def _open(folder: Path, target: Target | None) -> _Manifest | None:
    """Records the target and the machine. A dry run, which has no target, takes the folder's."""
    path = folder / _MANIFEST_FILE
    stored = MANIFEST.load(path, _Manifest) if path.exists() else None
    if target is None:
        return stored
    now = _Manifest(**provenance_of(target))
    if not now.target.fingerprint:  # Its layers are the engine's.
        known = dataclasses.replace(now.target, fingerprint=weights_name(target))
        now = dataclasses.replace(now, target=known)
    if stored:
        was = stored.target
        require(
            was.fingerprint == now.target.fingerprint,
            f"{folder} holds a study of {was.name} ({was.fingerprint}), not of these weights "
            f"({now.target.name}, {now.target.fingerprint}). Choose another --output, also to "
            "change between our decoder and --hidden_states.",
        )
        now = dataclasses.replace(now, date=stored.date)
    MANIFEST.write(path, now)
    return now


def _training_prompts(options: StudyOptions, announce: Announce) -> list[Prompt]:
    """Up to --train_limit are drawn evenly, since training sets are often sorted by source."""
    study, source = options.study, options.study.train_prompts
    require(bool(study.data or source), "--recipes needs --train_prompts or --data.")
    if not source:
        return []
    if options.dry_run and study.train_limit and not Path(source).exists():
        announce(f"Assuming {study.train_limit:,} training prompts, rather than fetch {source}.")
        return []
    prompts = dataclasses.replace(options.source, prompts=source, limit=None).read()
    size = min(study.train_limit or len(prompts), len(prompts))
    return [prompts[n * len(prompts) // size] for n in range(size)]


def _estimator(options: StudyOptions, target: Target | None) -> estimates.Estimator:
    config = target.config if target else estimates.find_config(options.model)
    if options.on_cpu is None:
        return estimates.Estimator(config, tuning_here())
    return estimates.Estimator(config, tuning.CPU if options.on_cpu else tuning.ACCELERATOR)


def _store(options: StudyOptions, folder: Path) -> CellStore:
    """A stale cell is set aside only if this run will compute its kind."""
    computed = {*(options.only or CELL_KINDS)}
    return CellStore(folder, computed & {*_MEASUREMENTS}, computed & {*options.refresh})


def _wanted_taps(contenders: Sequence[Contender], target: Target) -> list[int]:
    """The layers whose hidden states the contenders read."""
    taps: set[int] = set()
    for own in contenders:
        training, recipe = own.training, own.trained_as
        if training and recipe and not training.init:
            taps.update(training.design.taps or default_taps(recipe, target.config.layers))
        elif is_trained(name := (training and training.init) or own.source):
            taps.update(StoredDrafter(name, target).blueprint.network.taps)
    return sorted(taps)


def _backend(
    options: StudyOptions, contenders: Sequence[Contender], target: Target
) -> TargetBackend:
    caching, extraction = options.bookkeeping.features, options.extraction
    if extraction.needs_layers:
        return OurDecoder(target, caching)
    return UsersEngine(target, caching, extraction, _wanted_taps(contenders, target))


def _baseline(options: StudyOptions, backend: TargetBackend, announce: Announce) -> list[Contender]:
    if not has_head(backend.target):
        return []
    if not backend.has_final:
        announce("The target's MTP head is left out: SGLang does not give the state that it reads.")
        return []
    announce("The target has an MTP head, which joins the study as the drafter to beat.")
    study = dataclasses.replace(options.study, live=())
    return parse_contenders((), ["mtp"], study, options.training)


def _require_engine(experiment: Experiment, kinds: Collection[str]) -> None:
    """Says once how to start the engine, rather than fail every cell that has it answer."""
    backend, store = experiment.worker.backend, experiment.worker.store
    answering = {"record"} if experiment.study.data else {"record", "corpus"}
    pending = {cell.kind for cell in experiment.cells if not store.is_done(cell)}
    if isinstance(backend, UsersEngine) and pending & answering & {*kinds}:
        backend.engine.choose(backend.wanted)


def _set_up(options: StudyOptions, progress: Progress, announce: Announce) -> Experiment:
    folder, study = local_path(options.output), options.study
    contenders = parse_contenders(options.recipes, options.drafters, study, options.training)
    tests = dataclasses.replace(options.source, limit=None).read()  # None may be trained on.
    trains = any(contender.training for contender in contenders)
    training = _training_prompts(options, announce) if trains else []
    _spare_users_files(folder, options)
    has_layers = options.extraction.needs_layers
    target = None if options.dry_run else options.model.load(layers=has_layers)
    study, contenders = descriptions.restrict(study, contenders, target)
    manifest = _open(folder, target)
    backend = _backend(options, contenders, target) if target else None
    if backend and not any(own.name == "mtp" for own in contenders):
        contenders += _baseline(options, backend, announce)

    texts = [protocol.last_turn(prompt) for prompt in training]
    if study.data and target and any(contender.training for contender in contenders):
        corpus = load_corpus(study.data)
        corpus.check_target(target)
        texts = [target.chat.decode(s.tokens[: s.prompt_length].tolist()) for s in corpus.samples]
    dropped = np.flatnonzero(list(map(protocol.Overlap(tests), texts))).tolist()
    if dropped:
        announce(f"Dropped {len(dropped)} training prompts that overlap a test prompt.")
    worker = CellWorker(
        study=study,
        store=_store(options, folder),
        tasks=protocol.by_task(tests, options.source.limit),
        training=[training[index] for index in np.setdiff1d(range(len(training)), dropped)],
        overlapping=dropped,
        date=manifest.date if manifest else datetime.date.today(),
        opened=backend,
        progress=progress,
        bookkeeping=options.bookkeeping,
    )
    return Experiment(worker, contenders, manifest, _estimator(options, target), has_layers)


def _stale_notice(stale: Sequence[CellName]) -> str:
    names = [f"{cell.kind} of {cell.label}" for cell in stale[:_NAMED]]
    more = f"; and {len(stale) - _NAMED} more, in results.json" if len(stale) > _NAMED else ""
    kinds = ",".join(dict.fromkeys(cell.kind for cell in stale))
    return (
        f"{len(stale)} cells are stale, as an earlier specjax computed them, and were used as they "
        f"are: {'; '.join(names)}{more}. --refresh={kinds} computes them again."
    )


def _with_plan(results: StudyResults, announce: Announce) -> StudyResults:
    try:
        return dataclasses.replace(results, plan=answer(Question(study=results)))
    except UserError as error:
        announce(f"There is no plan or page yet. {error}")
        return results


@as_keywords("options")
def run_study(
    options: StudyOptions,
    *,
    progress: Progress = silent,
    announce: Announce = unannounced,
) -> StudyResults | DryRun:
    """Compares drafters under one protocol, and plans which to serve. Call it again to resume.

    It writes results.json, results.csv and the plan's files to `output`, as far as the finished
    cells allow. `specjax report` draws the page. With `dry_run` it writes and computes nothing.
    A contender in `recipes` or `drafters` is a name, then any number of :FLAG=VALUE.
    """
    experiment, folder = _set_up(options, progress, announce), local_path(options.output)
    store = experiment.worker.store
    if options.dry_run:
        return dry_run(experiment.cells, store, options.teraflops)
    with contextlib.closing(experiment.worker.backend):
        _require_engine(experiment, options.only or CELL_KINDS)
        failures = store.run(experiment.cells, options.only or CELL_KINDS, announce)
    results = gather(experiment, failures, folder)
    if options.extraction.needs_layers:
        results = _with_plan(results, announce)
    else:
        announce(
            "Nothing was timed. For a plan and a page, time your engine with `specjax eval "
            "--endpoint`, and give that to `specjax report` as --timings."
        )
    report.write_data(results, folder)
    for task, summary in results.tasks.items():
        if summary.skipped:
            announce(f"Skipped {len(summary.skipped)} prompts of {task}. {summary.skipped[0]}")
    if results.stale:
        announce(_stale_notice(results.stale))
    if failures:
        raise CellsFailed(results)
    return results
