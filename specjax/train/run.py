"""Trains a drafter into a folder, or resumes the run that is there."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from pathlib import Path

from specjax.data import features
from specjax.data.corpus import Corpus, as_corpus, digest
from specjax.data.extraction.opening import open_source
from specjax.data.hidden_states import FromDecoder, HiddenStateSource
from specjax.drafters.blueprint import Blueprint
from specjax.drafters.kinds import build
from specjax.drafters.learned import Learned
from specjax.drafters.settings import Recipe, Training
from specjax.formats.serving import require_servable
from specjax.formats.stored import StoredDrafter
from specjax.io.documents import Json, as_json
from specjax.io.errors import UserNotice, require
from specjax.io.files import exclusive, local_path
from specjax.io.keywords import as_keywords
from specjax.io.progress import Announce, Progress, silent, unannounced
from specjax.ops.allocator import reusing_memory
from specjax.target.loading import Target
from specjax.train import briefing, design, hosts
from specjax.train.batches import Batcher, Batches, Examples
from specjax.train.curve import LearningCurve, fit_curve
from specjax.train.folder import Keeper, RunSettings, open_run, unrolls_in_full
from specjax.train.initial import initial_weights
from specjax.train.loop import Loop
from specjax.train.metrics import MetricsLog, TrainingMetrics
from specjax.train.records import Checkpoints, Notes, Score
from specjax.train.settings import Bookkeeping, TrainOptions
from specjax.train.step import Trainer
from specjax.train.trackers import Tracker, require_library

OnMetrics = Callable[[TrainingMetrics], None]


@dataclasses.dataclass(frozen=True)
class TrainedDrafter:
    """A finished run. It is also a path, so it can be given wherever a drafter is named."""

    output: str  # The folder, which holds the best drafter.
    step: int  # After which that one was measured.
    acceptance_length: float  # Its own on the held-out answers: greedy, without lookup or trees.
    settings: RunSettings
    provenance: Json  # The target, the versions and the hardware.
    learning_curve: LearningCurve | None = None  # None if the run was measured too seldom.
    # None if this call took too few steps.
    throughput: briefing.Throughput | None = dataclasses.field(default=None, compare=False)

    def __fspath__(self) -> str:
        return self.output

    __str__ = __fspath__

    def as_json(self) -> Json:
        """What `specjax train --json` prints."""
        best = as_json(Score(self.step, self.acceptance_length))
        fitted = {"learning_curve": self.learning_curve, "throughput": self.throughput}
        curve = {name: own and as_json(own) for name, own in fitted.items()}
        return {"output": self.output, **as_json(self.settings), **self.provenance, **best, **curve}


_SETTLED = ("steps", "batch_size", "anchors", "learning_rate")


def _ignore(_: object) -> None:
    pass


def _choose(
    training: Training, target: Target, examples: Examples, folder: Path
) -> tuple[Recipe, Blueprint, StoredDrafter | None]:
    """The recipe and the drafter's shape, which --init decides if it is given."""
    recipe = design.checked_recipe(training)
    if hosts.anyone(hosts.is_chief() and unrolls_in_full(folder)):
        share = training.design.unrolled_share or Recipe.unrolled_share
        recipe = dataclasses.replace(
            recipe, unrolled_share=share, unrolled_steps=Recipe.unrolled_steps
        )
    stored = StoredDrafter(training.init, target) if training.init else None
    if stored:
        blueprint = design.with_vocabulary(stored.blueprint, training.design.vocabulary, examples)
        recipe, blueprint = design.inherited(blueprint, training, recipe)
    else:
        tuning = target.backend.tuning
        blueprint = design.new_blueprint(training, recipe, target.config, tuning, examples)
    if training.engine:
        what = f"--init={training.init}" if stored else f"--recipe={training.recipe_name} as given"
        require_servable(training.engine, blueprint, target, what)
    return recipe, blueprint, stored


def _first_drafter(
    outline: design.Outline,
    stored: StoredDrafter | None,
    target: Target,
    batcher: Batcher,
    seed: int,
) -> Learned:
    blueprint = outline.blueprint
    if stored:
        return stored.build(blueprint, trainable=True)
    read = initial_weights(blueprint, target, batcher, seed, outline.recipe.quiet_start)
    return build(blueprint, read, target, trainable=True)


def _settings(
    training: Training, outline: design.Outline, examples: Examples, corpus: Corpus, target: Target
) -> RunSettings:
    settled = {
        **{name: getattr(outline.sizes, name) for name in _SETTLED},
        "recipe": training.recipe_name,
        "budget": outline.blueprint.budget,
        "design": dataclasses.asdict(training.design) | dataclasses.asdict(outline.recipe),
        "init": training.init and Path(training.init).name,
    }
    asked = dataclasses.asdict(training)
    del asked["epochs"]  # It has become the steps.
    return RunSettings(
        **asked | settled,
        corpus_digest=digest(corpus.samples),
        longest_sequence=max(len(sample.tokens) for sample in examples.used),
        corpus_answers=len(examples.used),
        corpus_answer_tokens=sum(max(0, len(tokens) - n) for tokens, n in examples.used),
        target_fingerprint=target.identity.fingerprint,
    )


def train(
    target: Target,
    corpus: Corpus,
    folder: Path,
    training: Training,
    bookkeeping: Bookkeeping = Bookkeeping(),
    *,
    hidden_states: Callable[[tuple[int, ...]], HiddenStateSource] | None = None,
    progress: Progress = silent,
    announce: Announce = unannounced,
    on_metrics: OnMetrics = _ignore,
) -> TrainedDrafter:
    """`hidden_states` opens a source for the drafter's taps. By default our decoder is that."""
    corpus.check_target(target)
    if corpus.unfinished:
        warnings.warn(corpus.unfinished, UserNotice, stacklevel=2)
    longest = min(training.max_length, target.context)
    examples = Examples(corpus, longest, training.held_out, training.answers)
    if examples.cut:
        announce(f"--max_length cuts {examples.cut} of {len(examples.samples)} sequences.")
    recipe, blueprint, start_from = _choose(training, target, examples, folder)
    sizes = design.sizes_for(training, recipe, target, examples)
    design.require_divisible(sizes.batch_size, bookkeeping, target)

    with contextlib.ExitStack() as stack:
        source = (hidden_states or functools.partial(FromDecoder, target))(blueprint.network.taps)
        stack.callback(source.close)
        if not source.has_final:
            recipe = design.without_teacher(recipe, training)
            announce("SGLang gives no final hidden state, so the loss is cross-entropy.")
        outline = design.Outline(recipe, blueprint, sizes)
        settings = _settings(training, outline, examples, corpus, target)
        if hosts.is_chief():
            stack.enter_context(exclusive(folder))
            open_run(folder, settings)
        where = bookkeeping.checkpoints or str(folder / "checkpoints")
        checkpoints = stack.enter_context(contextlib.closing(Checkpoints(where)))
        notes = checkpoints.notes() or Notes(0, {}, Score())
        settings.require_same(notes.settings, where, "--checkpoints")
        source = features.cached(source, corpus, target, bookkeeping.features, progress, announce)
        batcher = Batcher(examples, target, source)
        tuning = target.backend.tuning
        batches = Batches(batcher, sizes, training.seed, bookkeeping.accumulate, tuning)
        trainer = Trainer(
            _first_drafter(outline, start_from, target, batcher, training.seed),
            recipe,
            sizes.learning_rate,
            sizes.steps,
            rematerialize=design.rematerializes(bookkeeping, target),
            restore=checkpoints.state if notes.step else None,
        )
        if notes.step:
            announce(f"Resuming after step {notes.step} of {sizes.steps}.")
        announce(briefing.sizes(settings, blueprint, examples, trainer.size))
        announce(briefing.packing(batches))
        announce(briefing.servers(blueprint, target))

        first_logged = notes.step + 1 if notes.step else 0
        tracker = None
        if bookkeeping.track and hosts.is_chief():
            tracker = Tracker(bookkeeping.track, folder, as_json(settings))
            stack.callback(tracker.close)
        log = stack.enter_context(contextlib.closing(MetricsLog(folder, first_logged, tracker)))
        # The checkpoints may have outlived --output, and the best drafter in it.
        is_lost = hosts.anyone(hosts.is_chief() and not (folder / "config.json").exists())
        provenance = target.provenance()
        best = Score() if is_lost else notes.best
        keeper = Keeper(folder, blueprint, target, batcher, as_json(settings) | provenance, best)
        run = Loop(
            settings, bookkeeping, batches, trainer, keeper, checkpoints, log, announce, on_metrics
        )
        if not notes.step and (start_from or not sizes.steps):  # Training may only make it worse.
            run.report(TrainingMetrics(0, acceptance_length=run.measure(0)))
        elif is_lost and notes.best != Score():
            run.measure(notes.step)
        with hosts.deferred_signals() as signals, reusing_memory():
            run.go_on(notes.step, progress, signals)
    best, throughput = keeper.best, run.stopwatch.throughput(batches, blueprint, target)
    if throughput:
        announce(str(throughput))
    epochs_a_step = sizes.batch_size / len(examples.training)
    curve = fit_curve(log.measured, epochs_a_step, blueprint.network.drafts + 1)
    return TrainedDrafter(
        str(folder), best.step, best.acceptance_length, settings, provenance, curve, throughput
    )


@as_keywords("options")
def train_drafter(
    options: TrainOptions,
    *,
    on_metrics: OnMetrics = _ignore,
    progress: Progress = silent,
    announce: Announce = unannounced,
) -> TrainedDrafter:
    """Trains a drafter on a corpus, or resumes the run in `output`, as `specjax train` does.

    `target` may be a loaded one, and `data` what `build_corpus` returned. `on_metrics` is called
    after each step with its `TrainingMetrics`, `progress` with a task's name, its work done and
    its total, and `announce` with each message that the command prints.
    """
    require(callable(on_metrics), "on_metrics must be a function of one `TrainingMetrics`.")
    require("://" not in options.output, "--output must be a folder. --checkpoints takes a bucket.")
    design.checked_recipe(options.training)  # Before anything loads.
    if options.bookkeeping.track:
        require_library(options.bookkeeping.track)
    corpus = as_corpus(options.data)
    target = options.model.load(every_device=True, layers=options.extraction.needs_layers)
    with_cache = None if options.bookkeeping.features == "online" else corpus
    trained = train(
        target,
        corpus,
        local_path(options.output),
        options.training,
        options.bookkeeping,
        hidden_states=functools.partial(open_source, options.extraction, target, with_cache),
        progress=progress,
        announce=announce,
        on_metrics=on_metrics,
    )
    return dataclasses.replace(trained, output=options.output)
