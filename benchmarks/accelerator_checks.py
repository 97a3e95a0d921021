"""The checks of `make accelerator-check`, in bfloat16 on small random models. One at a time."""

import dataclasses
import json
import os
import sys
import tempfile
from pathlib import Path

import jax.numpy as jnp
from shapes import SHAPES

from specjax.checks import distribution
from specjax.checks.conformance import random_weights
from specjax.checks.equality import greedy_equality
from specjax.data.answering import write_corpus
from specjax.decode.requests import Request
from specjax.decode.scheduler import Scheduler
from specjax.drafters.lookup import Lookup
from specjax.drafters.model import ModelDrafter
from specjax.drafters.settings import Design, Training
from specjax.drafters.tree import Tree
from specjax.formats.stored import StoredDrafter
from specjax.io.documents import Json
from specjax.ops import gpu
from specjax.ops.pallas import trials
from specjax.settings import Decoding, Sampling
from specjax.target.loading import Target, synthetic_target
from specjax.train.run import train
from specjax.train.settings import Bookkeeping

INTERPRET = bool(os.environ.get("SPECJAX_INTERPRET"))
PROMPT, BUDGET, ROUNDS = [3, 1, 4, 1, 5, 9, 2, 6], 4, 5


def small_target(**changes: object) -> Target:
    shape = dataclasses.replace(SHAPES["tiny"], vocabulary=48, **changes)  # type: ignore[arg-type]
    backend = gpu.GpuKernels(interpret=True) if INTERPRET else None
    return synthetic_target(shape, random_weights, "bfloat16", backend=backend)


def kernels() -> Json:
    backend = small_target().backend
    if not isinstance(backend, gpu.GpuKernels):
        return {"skipped": "This is no NVIDIA GPU, so plain XLA does their work."}
    errors = {
        name: trials.error(name, backend, jnp.bfloat16, 64) for name in (gpu.GROUPED, gpu.CUTOFF)
    } | {
        f"{name}, heads of {dim}": trials.error(name, backend, jnp.bfloat16, dim)
        for dim in (64, 128, 256)
        for name in (gpu.CACHED, gpu.RANGES)
    }
    passed = all(error <= gpu.TOLERANCE for error in errors.values())
    return {"passed": passed, "errors": errors, "tolerance": gpu.TOLERANCE}


def exactness() -> Json:
    """With experts and a window. One drafter is the target itself, so long drafts are accepted.

    Every expert is active: a tie in a router would move the logits by more than rounding does.
    """
    experts = {"sparse_layers": (1,), "experts": 4, "active_experts": 4, "expert_width": 32}
    target, found = small_target(windows=(0, 12, 0), **experts), {}
    prompts = [PROMPT[-n:] * n for n in range(1, 9)]
    drafters = {"chain": ModelDrafter(target.decoder, 48), "tree": Tree(Lookup(), 2)}
    for name, drafter in drafters.items():
        equality = greedy_equality(target, drafter, prompts, Decoding(24))
        found[name] = {"passed": equality.passed, **dataclasses.asdict(equality)}
    sampled = Decoding(24, Sampling(1, top_k=30, top_p=0.95, draft_temperature=1.5))
    fit = distribution.fit(target, drafters["chain"], prompts, sampled, tokens=1500)
    found["sampled"] = {"passed": fit.passed, **dataclasses.asdict(fit)}
    return {"passed": all(own["passed"] for own in found.values()), **found}


def overfit(recipe: str) -> Json:
    """Having learnt one answer, the drafter must draft it whole."""
    target, decoding = small_target(), Decoding(1 + BUDGET * ROUNDS, min_confidence=0)
    design = Design(layers=1, vocabulary=0, teacher_temperature=0.01)
    training = Training(recipe, BUDGET, design, steps=300, batch_size=1, learning_rate=0.01)
    with tempfile.TemporaryDirectory() as scratch:
        corpus = write_corpus(target, [PROMPT], Path(scratch, "corpus"), decoding, taps=(0, 1))
        run = train(target, corpus, Path(scratch, "run"), training, Bookkeeping(evaluate_every=300))
        drafter = StoredDrafter(run.output, target).build()
    scheduler = Scheduler(target, drafter, decoding, longest_prompt=len(PROMPT))
    (answer,) = scheduler.answer([Request(0, PROMPT)])
    return {"passed": answer.round_lengths == [BUDGET] * ROUNDS, "rounds": answer.round_lengths}


if __name__ == "__main__":
    name, *arguments = sys.argv[1].split(":")
    checks: dict = {"kernels": kernels, "exactness": exactness, "overfit": overfit}
    print(json.dumps(checks[name](*arguments)))
