"""What every recipe must do, ours or a researcher's own, tried on a tiny random target."""

import dataclasses
import tempfile
import zlib
from pathlib import Path

import jax
import numpy as np

from specjax.checks import distribution
from specjax.checks.equality import greedy_equality
from specjax.data.answering import write_corpus
from specjax.decode.requests import Request
from specjax.decode.runner import Runner
from specjax.decode.scheduler import Scheduler
from specjax.drafters.learned import Learned
from specjax.drafters.recorder import Recorder
from specjax.drafters.settings import Design, Training
from specjax.formats.stored import StoredDrafter
from specjax.ops.rotary import Rotary
from specjax.settings import Decoding, Sampling
from specjax.target.config import DecoderConfig
from specjax.target.loading import synthetic_target
from specjax.train.run import train
from specjax.train.settings import Bookkeeping

_SHAPE = DecoderConfig(
    48, 32, 48, 2, 1, 16, (0, 0, 0), context=64, epsilon=1e-6, rotary=Rotary(1e4)
)
_PROMPT, _BUDGET, _ROUNDS = [3, 1, 4, 1, 5, 9, 2, 6], 4, 5
_DECODING = Decoding(1 + _BUDGET * _ROUNDS, min_confidence=0)


@dataclasses.dataclass(frozen=True)
class Finding:
    test: str
    passed: bool
    detail: str


def random_weights(name: str, shape: tuple[int, ...]) -> np.ndarray:
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    if name.endswith("norm.weight"):
        return np.ones_like(values)
    return values if "embed" in name else values * np.float32(1.5 / np.sqrt(shape[-1]))


def _teacher_forcing_gap(stored: StoredDrafter, runner: Runner) -> float:
    """After rounds on a prompt that it has not learnt, so that drafts have been rejected."""
    batch = runner.place(runner.new_batch(), runner.prefill(Request(0, _PROMPT[::-1])), 0)
    batch, _ = runner.run(batch, rounds=3)
    proposal, length = jax.device_get(runner.propose(batch)), int(batch.history.length[0])
    text = np.asarray(batch.history.tokens)[0, :length].tolist()
    recorder = Recorder(runner.drafter.taps, _SHAPE.width, exact=True)
    recording = Runner(runner.target, recorder, _DECODING, longest_prompt=length)
    hidden_states = recording.prefill(Request(0, text)).drafter
    tokens = np.resize(np.array([*text, *proposal.tokens[0]], np.int32), hidden_states.shape[:2])
    forced = jax.jit(Learned.teacher_forced)(
        stored.build(trainable=True), tokens, hidden_states, np.array([[length - 1]])
    )
    return float(np.abs(forced.logits[0, 0] - proposal.logits[0]).max())


def conformance(recipe: str) -> list[Finding]:
    """Trains `recipe`, a name or package.module:name, on one answer, and then tests it."""
    target = synthetic_target(_SHAPE, random_weights, "float32")
    design = Design(layers=1, vocabulary=0, teacher_temperature=0.01)
    training = Training(recipe, _BUDGET, design, steps=300, batch_size=1, learning_rate=0.01)
    with tempfile.TemporaryDirectory() as scratch:
        corpus = write_corpus(target, [_PROMPT], Path(scratch, "corpus"), _DECODING, taps=(0, 1))
        train(target, corpus, Path(scratch, "run"), training, Bookkeeping(evaluate_every=300))
        stored = StoredDrafter(str(Path(scratch, "run")), target)
        drafter = stored.build()
        scheduler = Scheduler(
            target, drafter, _DECODING, longest_prompt=len(_PROMPT), concurrency=4
        )
        gap = _teacher_forcing_gap(stored, scheduler.runner)
    (learnt,) = scheduler.answer([Request(0, _PROMPT)])
    prompts = [_PROMPT[-n:] for n in range(1, len(_PROMPT) + 1)]
    equality = greedy_equality(target, drafter, prompts, _DECODING)
    sampled = dataclasses.replace(_DECODING, sampling=Sampling(1, draft_temperature=1))
    fit = distribution.fit(target, drafter, prompts, sampled, tokens=3000)
    return [
        Finding(
            "Having learnt one answer, it drafts it whole",
            learnt.round_lengths == [_BUDGET] * _ROUNDS,
            f"rounds of {learnt.round_lengths} at a budget of {_BUDGET}",
        ),
        Finding("Training sees what a later round sees", gap < 1e-3, f"logits within {gap:.1g}"),
        Finding(
            "Greedy answers equal plain decoding's",
            not equality.mismatches,
            f"{len(equality.mismatches)} of {len(prompts)} differ",
        ),
        Finding(
            "Sampled answers follow the target's distribution", fit.passed, f"p = {fit.p_value:.2g}"
        ),
    ]
