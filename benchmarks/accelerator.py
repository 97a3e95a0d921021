"""Times a step, verification, each recipe's draft and a training step, on random weights.

    python benchmarks/accelerator.py --models=qwen3_4b,qwen3_8b --output=accelerator.json

It needs no network. `--models=tiny` runs on a CPU.
"""

import dataclasses
import json
import statistics
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from shapes import SHAPES
from specjax_launch import flags

from specjax.data.hidden_states import FromDecoder
from specjax.decode.scheduler import Scheduler
from specjax.drafters.interface import Drafter
from specjax.drafters.kinds import build
from specjax.drafters.learned import Learned
from specjax.drafters.recipes import RECIPES
from specjax.drafters.settings import Design, Training
from specjax.io.documents import Format, Json
from specjax.io.options import option
from specjax.ops.backend import tuning_here
from specjax.perf.costs import Step
from specjax.perf.profiling import Profiler
from specjax.settings import Decoding
from specjax.target.loading import Target, synthetic_target
from specjax.train import design, step
from specjax.train.batches import TrainingBatch, in_microbatches

NOISE = (0.02 * np.random.default_rng(0).standard_normal(2**20 + 1)).astype(jnp.bfloat16)


@dataclasses.dataclass(frozen=True)
class Options:
    models: tuple[str, ...] = option(("qwen3_4b", "qwen3_8b"), f"Among {', '.join(SHAPES)}.")
    recipes: tuple[str, ...] = option(tuple(RECIPES), "Whose drafts are timed.")
    budgets: tuple[int, ...] = option((8, 16), "Tokens verified in a round.")
    context: int = option(1024, "Tokens in the cache.")
    length: int = option(3072, "Tokens of the sequence in a training step.")
    anchors: int = option(512, "Its blocks.")
    output: str | None = option(None, "Also write the result to this JSON file.")


def random_weights(name: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.ones(shape, NOISE.dtype) if "norm" in name else np.resize(NOISE, shape)


def median_ms(work: Callable[[], object]) -> float:
    times = []
    for _ in range(6):
        began = time.perf_counter()
        jax.block_until_ready(work())
        times.append(1e3 * (time.perf_counter() - began))
    return statistics.median(times[1:])


def bandwidth() -> float:
    """GB/s of a sum over an array much larger than any cache."""
    array, total = jnp.ones(tuning_here().record_memory // 16, jnp.float32), jax.jit(jnp.sum)
    return array.nbytes / median_ms(lambda: total(array)) / 1e6


def drafter(target: Target, recipe: str, budget: int, trainable: bool = False) -> Learned:
    training = Training(recipe, budget, Design())
    blueprint = design.new_blueprint(
        training, RECIPES[recipe], target.config, target.backend.tuning
    )
    return build(blueprint, random_weights, target, trainable)


def training_ms(target: Target, options: Options) -> float:
    """Of DCore on one sequence, with the target's pass for its features."""
    recipe, model = RECIPES["dcore"], drafter(target, "dcore", max(options.budgets), True)
    transform = step.optimizer(recipe.optimizer, step.schedule(1e-5, 100))
    shapes = step.state_shapes(model, transform, None)
    update = step.make_step(recipe, transform, shapes, rematerialize=True)
    state, frozen = step.initial_state(model, transform, shapes), step.without_parameters(model)
    forward = FromDecoder(target, model.taps).forward()
    del model
    rng, size = np.random.default_rng(0), options.length
    tokens = rng.integers(target.config.vocabulary, size=(1, size), dtype=np.int32)
    anchors = rng.integers(1, size - 1, (1, options.anchors), dtype=np.int32)
    batch = in_microbatches(
        TrainingBatch(tokens, np.array([size], np.int32), None, anchors), 1, None
    )

    def once() -> object:
        nonlocal state
        state, metrics = update(state, frozen, forward, batch, np.float32(0))
        return metrics

    return median_ms(once)


def measure(name: str, options: Options) -> Json:
    target = synthetic_target(SHAPES[name], random_weights)

    def scheduler(own: Drafter, budget: int) -> Scheduler:
        decoding = Decoding(256, min_confidence=0)
        return Scheduler(target, own, decoding, longest_prompt=options.context, budget=budget)

    plain = scheduler(Drafter(), 1)
    profiler = Profiler(plain, max(options.budgets), [options.context])

    def step(name: str, own: Scheduler) -> Step:
        return profiler.profile([(name, own)]).finish().steps[0]

    alone = step("none", plain)
    rounds = [
        step(recipe, scheduler(drafter(target, recipe, budget), budget))
        for recipe in options.recipes
        for budget in options.budgets
    ]
    weights = sum(x.nbytes for x in jax.tree.leaves((target.decoder.layers, target.decoder.head)))
    keys = ("drafter", "budget", "round_ms", "draft_ms", "verify_ms")
    return {
        "model": name,
        "plain_ms": alone.round_ms,
        "weights_gb_per_second": weights / alone.round_ms / 1e6,
        "rounds": [{key: getattr(own, key) for key in keys} for own in rounds],
        "training_step_ms": training_ms(target, options),
        **target.provenance(),
    }


def main(options: Options) -> None:
    result: Json = {"limit_gb_per_second": bandwidth(), "results": []}
    for name in options.models:
        result["results"].append(measure(name, options))
        if options.output:
            Format("specjax-accelerator", 1).write(options.output, result)
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main(flags.parse(Options, sys.argv[1:]))
