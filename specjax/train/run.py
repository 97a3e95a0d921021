"""Trains a drafter into a folder, or resumes the run that is there.

The folder itself holds the drafter with the best held-out acceptance so far, and `latest/` the
most recently measured one.
"""

import contextlib
import dataclasses
import math
import signal
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from specjax.data import features
from specjax.data.corpus import Corpus, digest
from specjax.drafters.kinds import build
from specjax.drafters.learned import Blueprint, Learned
from specjax.drafters.settings import Recipe, Training
from specjax.formats.engines import ENGINES, served_recipe
from specjax.formats.stored import StoredDrafter, save_drafter
from specjax.io.documents import Format, Json, as_json, differences
from specjax.io.errors import Terminated, UserError, require
from specjax.io.files import exclusive, spare_others
from specjax.io.progress import Progress, silent
from specjax.ops.platform import on_cpu
from specjax.target.loading import Target
from specjax.train import design, held_out, hosts, step
from specjax.train.batches import Batcher, Examples, in_passes
from specjax.train.initial import initial_weights
from specjax.train.metrics import MetricsLog
from specjax.train.records import Checkpoints, Notes, Score
from specjax.train.settings import Bookkeeping

FORMAT = Format("specjax-run", 1)
_SAVED = ("config.json", "*.safetensors", "latest/config.json", "latest/*.safetensors")


class Diverged(UserError):
    """The loss stopped being a number."""


def _require_same(before: Json, settings: Json, where: object, flag: str) -> None:
    changes = list(differences(before, settings))
    require(
        not changes,
        f"{where} holds a run with other settings: {'; '.join(changes)}. Restore them to resume, "
        f"or choose another {flag} (--init starts a new run from a drafter).",
    )


def _open_run(folder: Path, settings: Json) -> None:
    path = folder / "run.json"
    spare_others(
        folder, path.name, *_SAVED, "metrics.jsonl", "tensorboard/*", ours=FORMAT.wrote(path)
    )
    has_saved = any(any(folder.glob(pattern)) for pattern in (*_SAVED, "checkpoints/*"))
    if not (has_saved and path.exists()):
        FORMAT.write(path, settings)
    _require_same(FORMAT.read(path), settings, folder, "--output")


def _cached_features(
    corpus: Corpus,
    target: Target,
    taps: tuple[int, ...],
    mode: str,
    progress: Progress,
    announce: Callable[[str], None],
) -> list[features.Location] | None:
    if mode == "online":
        return None
    cache = features.FeatureCache(corpus.folder, target, taps)
    if missing := cache.missing(corpus):
        tokens = sum(len(sample.tokens) - 1 for shard in missing for sample in shard)
        size = features.cache_bytes(tokens, taps, target)
        if not features.worth_caching(mode, size, corpus.folder):
            return None
        announce(f"Caching {size / 1e9:.2f} GB of features in {corpus.folder / 'features'}.")
        cache.fill(missing, progress)
    return cache.index(corpus)


def _choose(
    training: Training, target: Target, examples: Examples
) -> tuple[Recipe, Blueprint, StoredDrafter | None]:
    """The recipe and the drafter's shape, which --init decides if it is given."""
    recipe = served_recipe(training)
    if not training.init:
        return recipe, design.new_blueprint(training, recipe, target, examples), None
    stored = StoredDrafter(training.init, target)
    recipe, blueprint = design.inherited(stored.blueprint, training, recipe)
    if training.engine:
        ENGINES[training.engine].require_served(recipe, f"--init={training.init}")
    return recipe, blueprint, stored


def _settings(
    training: Training, recipe: Recipe, sizes: design.Sizes, examples: Examples, corpus: Corpus
) -> Json:
    """All that decides the result. The mesh and the bookkeeping do not."""
    return {
        **dataclasses.asdict(training),
        **dataclasses.asdict(sizes),
        "recipe": training.recipe_name,
        "design": dataclasses.asdict(training.design) | dataclasses.asdict(recipe),
        "init": training.init and Path(training.init).name,
        "corpus_digest": digest(corpus.samples),
        "longest_sequence": max(len(sample.tokens) for sample in examples.samples),
        "corpus_answers": len(examples.samples),
        "corpus_answer_tokens": sum(max(0, len(t) - n) for t, n in examples.samples),
    }


@dataclasses.dataclass
class _Judge:
    """Measures the drafter, and stores it as the latest and, if it is, as the best."""

    folder: Path
    blueprint: Blueprint
    batcher: Batcher
    record: Json
    best: Score

    def __call__(self, number: int, drafter: Learned) -> float:
        rounds, blueprint = held_out.walk(drafter, self.batcher), self.blueprint
        if rounds.confidence is not None:
            temperatures = held_out.calibrate(rounds.confidence, rounds.accepted)
            head = dataclasses.replace(drafter.network.config.head, temperatures=temperatures)
            blueprint = blueprint.with_network(head=head)
        mark = Score(number, rounds.acceptance_length)
        homes = [self.folder / "latest"]
        if rounds.acceptance_length >= self.best.acceptance_length:
            self.best = mark
            homes.append(self.folder)
        for home in homes:
            save_drafter(home, blueprint, drafter, self.batcher.target, self.record | as_json(mark))
        return rounds.acceptance_length


def train(
    target: Target,
    corpus: Corpus,
    folder: Path,
    training: Training,
    bookkeeping: Bookkeeping = Bookkeeping(),
    *,
    progress: Progress = silent,
    announce: Callable[[str], None] = lambda message: None,
) -> Json:
    """Returns the run's settings, and the step and acceptance length of its best drafter."""
    corpus.check_target(target)
    examples = Examples(corpus, min(training.max_length, target.config.context), training.held_out)
    if examples.cut:
        announce(f"--max_length cuts {examples.cut} of {len(examples.samples)} sequences.")
    recipe, blueprint, start_from = _choose(training, target, examples)
    sizes = design.choose_sizes(training, target, examples)
    passes = design.choose_passes(sizes.batch_size, bookkeeping, target)
    settings = _settings(training, recipe, sizes, examples, corpus)
    settings |= {"budget": blueprint.budget, "target_fingerprint": target.identity.fingerprint}

    with contextlib.ExitStack() as stack:
        if hosts.is_chief():
            stack.enter_context(exclusive(folder))
            _open_run(folder, settings)
        where = bookkeeping.checkpoints or str(folder / "checkpoints")
        checkpoints = stack.enter_context(contextlib.closing(Checkpoints(where)))
        notes = checkpoints.notes() or Notes(0, {}, Score())
        _require_same(notes.settings, settings, where, "--checkpoints")
        taps, done = blueprint.network.taps, notes.step
        cached = _cached_features(corpus, target, taps, bookkeeping.features, progress, announce)
        batcher = Batcher(examples, target, taps, cached)
        drafter = (
            start_from.build(blueprint, trainable=True)
            if start_from
            else build(blueprint, initial_weights(blueprint, batcher, training.seed), target, True)
        )
        rate = step.schedule(sizes.learning_rate, sizes.steps)
        transform = step.optimizer(recipe.optimizer, rate)
        shapes = step.state_shapes(drafter, transform, target.mesh)
        lean = not on_cpu() if bookkeeping.rematerialize is None else bookkeeping.rematerialize
        update = step.make_step(recipe, transform, shapes, lean)
        state = (
            checkpoints.state(shapes) if done else step.initial_state(drafter, transform, shapes)
        )
        drafter = step.without_parameters(drafter)
        if done:
            announce(f"Resuming after step {done} of {sizes.steps}.")

        metrics = stack.enter_context(contextlib.closing(MetricsLog(folder, done + bool(done))))
        # The checkpoints may have outlived --output, and the best drafter in it.
        is_lost = hosts.anyone(hosts.is_chief() and not (folder / "config.json").exists())
        best = Score() if is_lost else notes.best
        judge = _Judge(folder, blueprint, batcher, settings | target.provenance(), best)

        def measure(number: int) -> dict[str, float]:
            length = judge(number, drafter.with_tensors(state.parameters))
            announce(f"Step {number}: held-out acceptance length {length:.3f}")
            return {"acceptance_length": length}

        if not done and (start_from or not sizes.steps):  # Training may only make it worse.
            metrics.write(0, measure(0))
        elif is_lost and notes.best != Score():
            measure(done)
        interval = bookkeeping.evaluate_every or max(10, math.ceil(sizes.steps / 10))
        saved, signals = time.monotonic(), stack.enter_context(hosts.deferred_signals())
        for number in range(done + 1, sizes.steps + 1):
            progress("Training", number - 1, sizes.steps)
            batch = batcher.draw(training.seed, number - 1, sizes.batch_size, sizes.anchors)
            given = (in_passes(batch, passes, target.mesh), np.float32(number / sizes.steps))
            state, outputs = update(state, drafter, target.decoder, *given)
            values = {name: float(value) for name, value in outputs.items()}
            if not all(map(math.isfinite, values.values())):
                raise Diverged(
                    f"The loss or its gradient is not finite at step {number}. What was saved "
                    "before is intact. Train again with a lower --learning_rate."
                )
            measuring = number % interval == 0 or number == sizes.steps
            values["learning_rate"] = float(rate(number - 1))
            metrics.write(number, values | (measure(number) if measuring else {}))
            stopping = hosts.anyone(bool(signals))
            is_due = hosts.anyone(time.monotonic() - saved >= bookkeeping.save_seconds)
            if measuring or stopping or is_due:
                metrics.commit()
                checkpoints.save(state, Notes(number, settings, judge.best))
                saved = time.monotonic()
            if stopping and number < sizes.steps:
                message = f"Stopped: step {number} is saved. The same command resumes."
                raise Terminated(message, min(signals, default=signal.SIGTERM))
    return judge.record | as_json(judge.best)
