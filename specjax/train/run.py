"""Trains a drafter into a folder, or resumes the run that is there.

The folder itself holds the drafter with the best held-out acceptance so far, and `latest/` the
most recently measured one.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable
from pathlib import Path

from specjax.data import features
from specjax.data.corpus import Corpus, digest
from specjax.drafters.backbone import Backbone
from specjax.drafters.block import BlockDrafter
from specjax.drafters.recipes import find_recipe
from specjax.formats.drafter import open_drafter, save_drafter
from specjax.io.documents import Format, Json, differences
from specjax.io.errors import require
from specjax.io.files import exclusive
from specjax.io.progress import Progress, silent
from specjax.ops.weights import Source
from specjax.settings import Bookkeeping, Training
from specjax.target.loading import Target
from specjax.train import design, held_out, step
from specjax.train.batches import Batcher, Examples
from specjax.train.records import Checkpoints, Metrics

FORMAT = Format("specjax-run", 1)


def _open_run(folder: Path, settings: Json) -> None:
    path = folder / "run.json"
    if not any(any(folder.glob(p)) for p in ("config.json", "*.safetensors", "checkpoints/*")):
        FORMAT.write(path, settings)  # An earlier attempt, if any, saved nothing.
    require(
        path.exists(),
        f"{folder} holds a model that this run would overwrite. Choose another --output.",
    )
    changes = list(differences(FORMAT.read(path), settings))
    require(
        not changes,
        f"{folder} holds a run with other settings: {'; '.join(changes)}. Restore them to resume, "
        f"or choose another --output (--init={folder} starts from this drafter).",
    )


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
    recipe = find_recipe(training.recipe, training.design)
    examples = Examples(corpus, min(training.max_length, target.config.context), training.held_out)
    start_from = None
    if training.init:
        blueprint, start_from = open_drafter(training.init, target)
        blueprint = design.inherited_blueprint(blueprint, training)
    else:
        blueprint = design.new_blueprint(training, recipe, target, examples)
    sizes = design.choose_sizes(training, blueprint, examples)
    settings = dataclasses.asdict(training) | dataclasses.asdict(sizes)
    settings |= {
        "design": dataclasses.asdict(training.design) | dataclasses.asdict(recipe),
        "budget": blueprint.budget,
        "init": training.init and Path(training.init).name,
        "target_fingerprint": target.identity.fingerprint,
        "corpus_digest": digest(corpus.samples),
        "corpus_answers": len(examples.samples),
        "corpus_answer_tokens": sum(max(0, len(t) - n) for t, n in examples.samples),
    }

    with exclusive(folder), contextlib.ExitStack() as stack:
        _open_run(folder, settings)
        taps = blueprint.block.taps
        cached = _cached_features(corpus, target, taps, bookkeeping.features, progress, announce)
        batcher = Batcher(examples, target, taps, cached)
        read = (
            start_from.read
            if start_from
            else design.initial_weights(blueprint.block, batcher, training.seed)
        )
        drafter = BlockDrafter(Backbone(Source(read), blueprint.block), target, blueprint.ids, True)
        if start_from:
            start_from.require_all_read()
        rate = step.schedule(sizes.learning_rate, sizes.steps)
        transform = step.optimizer(recipe.optimizer, rate)
        update = step.make_step(recipe, transform)
        state = step.initial_state(drafter, transform)

        checkpoints = stack.enter_context(contextlib.closing(Checkpoints(folder / "checkpoints")))
        restored = checkpoints.restore(state)
        done, state, best = restored or (0, state, {"acceptance_length": 0.0})
        if restored:
            announce(f"Resuming after step {done} of {sizes.steps}.")
        metrics = stack.enter_context(contextlib.closing(Metrics(folder, done + bool(restored))))
        record = settings | target.provenance()

        def measure(number: int) -> float:
            """Stores the current drafter as the latest and, if it is, as the best."""
            nonlocal best
            current = step.with_parameters(drafter, state.parameters)
            length = held_out.acceptance_length(current, batcher)
            announce(f"Step {number}: held-out acceptance length {length:.3f}")
            mark = {"step": number, "acceptance_length": length}
            homes = [folder / "latest"]
            if length >= best["acceptance_length"]:
                best = mark
                homes.append(folder)
            for home in homes:
                save_drafter(home, blueprint, current.backbone, target.identity, record | mark)
            return length

        if not restored and (start_from or not sizes.steps):  # Training may only make it worse.
            metrics.write(0, {"acceptance_length": measure(0)})
        interval = bookkeeping.evaluate_every or max(10, math.ceil(sizes.steps / 10))
        saved = time.monotonic()
        for number in range(done + 1, sizes.steps + 1):
            progress("Training", number - 1, sizes.steps)
            batch = batcher.draw(training.seed, number - 1, sizes.batch_size, sizes.anchors)
            state, outputs = update(state, drafter, batch)
            values = {name: float(value) for name, value in outputs.items()}
            require(
                all(map(math.isfinite, values.values())),
                f"The loss or its gradient is not finite at step {number}. What was saved before "
                "is intact. Train again with a lower --learning_rate.",
            )
            values["learning_rate"] = float(rate(number - 1))
            measuring = number % interval == 0 or number == sizes.steps
            if measuring:
                values["acceptance_length"] = measure(number)
            metrics.write(number, values)
            if measuring or time.monotonic() - saved >= bookkeeping.save_seconds:
                checkpoints.save(number, state, best)
                saved = time.monotonic()
    return record | best
