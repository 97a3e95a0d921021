"""The timings of `make accelerator-check`, on random weights. One is run at a time."""

import dataclasses
import importlib.util
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from shapes import SHAPES

from specjax.data.hidden_states import FromDecoder
from specjax.decode.scheduler import Scheduler
from specjax.drafters.interface import Drafter
from specjax.drafters.kinds import build
from specjax.drafters.recipes import RECIPES
from specjax.drafters.settings import Training
from specjax.io.documents import Json
from specjax.ops.gpu import GpuKernels
from specjax.perf.costs import Step
from specjax.perf.profiling import Profiler
from specjax.settings import Decoding
from specjax.target.config import DecoderConfig
from specjax.target.loading import Target, synthetic_target
from specjax.train import design, flops
from specjax.train.batches import TrainingBatch, in_microbatches
from specjax.train.step import Trainer

NOISE = (0.02 * np.random.default_rng(0).standard_normal(2**20 + 1)).astype(jnp.bfloat16)
BUDGET = 16


@dataclasses.dataclass(frozen=True)
class Sizes:
    context: int = 1024  # Tokens in the cache.
    row: int = 4096  # Tokens in a row of training, in four sequences.
    anchors: int = 1024  # In that row.
    matrix: int = 8192  # The side of the product that finds the card's limit.


SIZES = Sizes() if jax.default_backend() != "cpu" else Sizes(64, 128, 16, 512)


def random_weights(name: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.ones(shape, NOISE.dtype) if "norm" in name else np.resize(NOISE, shape)


def median_ms(work: Callable[[], object]) -> float:
    times = []
    for _ in range(6):
        began = time.perf_counter()
        jax.block_until_ready(work())
        times.append(1e3 * (time.perf_counter() - began))
    return statistics.median(times[1:])


def limits(_: DecoderConfig | None = None) -> Json:
    """Of a sum over an array much larger than any cache, and of a large product."""
    side, total, product = SIZES.matrix, jax.jit(jnp.sum), jax.jit(jnp.matmul)
    array, matrix = jnp.ones(16 * side**2), jnp.asarray(random_weights("", (side, side)))
    return {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "gb_per_second": array.nbytes / median_ms(lambda: total(array)) / 1e6,
        "tflops": 2 * side**3 / median_ms(lambda: product(matrix, matrix)) / 1e9,
    }


def _target(shape: DecoderConfig) -> Target:
    backend = GpuKernels(interpret=True) if os.environ.get("SPECJAX_INTERPRET") else None
    return synthetic_target(shape, random_weights, "bfloat16", backend=backend)


def _blueprint(target: Target, recipe: str) -> Any:
    tuning = target.backend.tuning
    return design.new_blueprint(Training(recipe, BUDGET), RECIPES[recipe], target.config, tuning)


def decoding(shape: DecoderConfig) -> Json:
    bandwidth, target = limits()["gb_per_second"], _target(shape)

    def scheduler(own: Drafter, budget: int) -> Scheduler:
        settings = Decoding(256, min_confidence=0)
        return Scheduler(target, own, settings, longest_prompt=SIZES.context, budget=budget)

    plain = scheduler(Drafter(), 1)
    profiler = Profiler(plain, BUDGET, [SIZES.context])

    def timed(name: str) -> Step:
        if name == "none":
            return profiler.profile([(name, plain)]).finish().steps[0]
        drafter = build(_blueprint(target, name), random_weights, target)
        return profiler.profile([(name, scheduler(drafter, BUDGET))]).finish().steps[0]

    alone, *rounds = map(timed, ("none", "dcore", "eagle3"))
    weights = sum(x.nbytes for x in jax.tree.leaves((target.decoder.layers, target.decoder.head)))
    return {
        "plain_ms": alone.round_ms,
        "share_of_bandwidth": weights / alone.round_ms / 1e6 / bandwidth,
        "verify_16_in_steps": (rounds[0].verify_ms or math.nan) / alone.round_ms,
        "draft_ms": {own.drafter: own.draft_ms for own in rounds},
        "round_ms": {own.drafter: own.round_ms for own in rounds},
        **target.backend.hardware(),
    }


def training(shape: DecoderConfig) -> Json:
    """DCore on eight packed rows, one at a time, with the target's forward pass."""
    target, rng, rows = _target(shape), np.random.default_rng(0), 8
    blueprint = _blueprint(target, "dcore")
    drafter = build(blueprint, random_weights, target, trainable=True)
    forward = FromDecoder(target, drafter.taps).forward()
    trainer = Trainer(drafter, RECIPES["dcore"], 1e-5, 100, rematerialize=True)
    del drafter
    each, size = SIZES.row // 4, (rows, SIZES.row)
    anchors = np.sort(rng.integers(SIZES.row, size=(rows, SIZES.anchors), dtype=np.int32)) | 1
    batch = TrainingBatch(
        tokens=rng.integers(shape.vocabulary, size=size, dtype=np.int32),
        positions=np.resize(np.arange(each, dtype=np.int32), size),
        length=np.full(rows, SIZES.row, np.int32),
        hidden_states=None,
        anchors=anchors,
        ends=anchors // each * each + each - 1,
    )
    batch = in_microbatches(batch, rows, None)
    seconds = median_ms(lambda: trainer.update(forward, batch, 1)) / 1e3 / rows
    rate = flops.training_flops(blueprint, shape, SIZES.anchors, SIZES.row, True) / seconds
    peak = flops.peak_flops(jax.devices()[0].device_kind)
    return {
        "tokens_per_second": SIZES.row / seconds,
        "tflops": rate / 1e12,
        "share_of_peak": peak and rate / peak,
    }


def transformers(shape: DecoderConfig) -> Json:
    """Its plain step, on the same shapes and with the same cache."""
    if not importlib.util.find_spec("torch"):
        return {"skipped": "PyTorch is not installed."}
    import torch
    from transformers import AutoModelForCausalLM, Qwen3Config

    config = Qwen3Config(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.device(device), torch.inference_mode():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        tokens = torch.zeros((1, SIZES.context), dtype=torch.long)
        cache = model(tokens, logits_to_keep=1).past_key_values

        def step() -> int:
            return int(model(tokens[:, :1], past_key_values=cache).logits.argmax())

        return {"plain_ms": median_ms(step), "device": device}


if __name__ == "__main__":
    parts = {own.__name__: own for own in (limits, decoding, training, transformers)}
    print(json.dumps(parts[sys.argv[1]](SHAPES[sys.argv[2]])))
