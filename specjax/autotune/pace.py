"""How fast this machine answers and trains, and how a budget of time is shared between the two."""

import dataclasses
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specjax.data.turns import Turn
from specjax.decode.requests import Request
from specjax.decode.rows import paging_for
from specjax.decode.scheduler import Scheduler
from specjax.drafters.interface import Drafter
from specjax.drafters.settings import Training
from specjax.perf.comparison import fewest_prompts
from specjax.settings import Decoding
from specjax.study.estimates import Estimator, TextSize
from specjax.target.loading import Target
from specjax.train.design import Outline, outline
from specjax.train.flops import model_parameters

FEWEST_ANSWERS, FEWEST_STEPS, FEWEST_TEST_PROMPTS = 32, 16, 5
PILOT_STEPS = 6
MEASUREMENTS, MEASURED_ANSWERS = 6, 16  # Of held-out acceptance, in a run.
_MEASUREMENT_STEPS = 3  # One of them takes about as long as this many steps.
_EPOCHS, _MOST_EPOCHS = 2, 6  # While the log lasts, a third epoch teaches less than new answers.
# Of the budget, for the final comparison. Halving it would add about 2% to the drafter's
# acceptance length, and 40% to the error of its speed-up.
_TEST_SHARE = 0.2
_COMPILING_SECONDS = 15  # For training, until that has been timed.
_CONTENDERS_COMPILED = 3  # In as long as training takes to start.
_BATCHING_GAIN = 3  # A corpus is answered in batches, so a token costs this many times less.
_TRAINING_EFFICIENCY = 0.25  # Training's rate of arithmetic, over prefill's.
_PROBED_PROMPT, _PROBED_TOKENS = 128, 16


@dataclasses.dataclass(frozen=True)
class Pace:
    """Seconds."""

    request: float  # Answered alone, and plainly.
    answer: float  # Added to a corpus.
    step: float
    start: float  # Of a run: compiling, and the first weights.
    batch_size: int


class Allotment(NamedTuple):
    answers: int  # In the corpus, with those that it has.
    steps: int
    seconds: float  # For the rest of both.


def usual_outline(training: Training, target: Target) -> Outline:
    """A new drafter's shape and learning rate, which do not depend on its corpus."""
    return outline(training, target.config, target.backend.tuning, answers=1, answer_tokens=2)


def estimate_pace(
    target: Target,
    turns: Sequence[Turn],
    decoding: Decoding,
    training: Training,
    answer_tokens: float,
) -> Pace:
    """From a few seconds of plain decoding, and the arithmetic in a step."""
    by_length = sorted((turn.prompt.tolist() for turn in turns), key=len)
    typical = by_length[len(by_length) // 2 - 1 :][:2] or by_length
    size = min(_PROBED_PROMPT, target.context - 1)
    longest = max(size, *map(len, typical))
    scheduler = Scheduler(
        target, Drafter(), decoding, longest_prompt=longest, paging=paging_for(by_length, target)
    )
    rng = np.random.default_rng(0)

    def seconds(prompt: list[int], new_tokens: int) -> float:
        request = Request(0, prompt, Decoding(new_tokens), end_tokens=())
        began = time.perf_counter()
        scheduler.answer([request])
        return time.perf_counter() - began

    def unseen(length: int) -> list[int]:
        return rng.integers(target.identity.vocabulary, size=length).tolist()

    probed = min(_PROBED_TOKENS, decoding.max_new_tokens)
    # Of each pair the first compiles, or leaves the prefix that the traffic shares in the cache.
    token = min(seconds(unseen(1), probed) for _ in range(2)) / probed
    full_chunk = min(seconds(unseen(size), 1) for _ in range(2))
    prefill = min(seconds(prompt, 1) for prompt in typical)

    tuning = target.backend.tuning
    text = TextSize(len(turns), float(np.mean([*map(len, by_length)])), round(answer_tokens))
    step = Estimator(target.config, tuning).train(dataclasses.replace(training, steps=1), text)
    flops_per_second = 2 * model_parameters(target.config) * size / full_chunk
    return Pace(
        request=prefill + answer_tokens * token,
        answer=prefill + answer_tokens * token / _BATCHING_GAIN,
        step=step.flops / (_TRAINING_EFFICIENCY * flops_per_second),
        start=_COMPILING_SECONDS,
        batch_size=tuning.batch_size,
    )


def fewest_test_prompts(concurrency: int) -> int:
    return max(FEWEST_TEST_PROMPTS, fewest_prompts(concurrency))


def testing_seconds(
    budget: float, pace: Pace, contenders: int, prompts: int, concurrency: int
) -> float:
    """What is set aside to compare `contenders`, plain decoding among them."""
    each = contenders * max(pace.request / concurrency, pace.answer)
    least, most = fewest_test_prompts(concurrency) * each, prompts * each
    compiling = contenders * pace.start / _CONTENDERS_COMPILED
    return min(max(compiling + least, _TEST_SHARE * budget), compiling + most)


def training_seconds(pace: Pace, steps: float) -> float:
    return pace.start + (steps + MEASUREMENTS * _MEASUREMENT_STEPS) * pace.step


def pilot_seconds(pace: Pace) -> float:
    """What passes before the pace is known, but for the answers, which are kept."""
    return 2 * pace.start + PILOT_STEPS * pace.step  # The corpus's loop is compiled too.


def least_seconds(pace: Pace) -> float:
    """For a corpus and a run that teach anything."""
    return FEWEST_ANSWERS * pace.answer + training_seconds(pace, FEWEST_STEPS)


def allot(seconds: float, pace: Pace, available: int, answered: int = 0) -> Allotment:
    """Answers for two epochs if the log has so many, and then steps for the time that is left."""
    spendable = seconds - training_seconds(pace, 0) + answered * pace.answer
    wanted = spendable / (pace.answer + _EPOCHS * pace.step / pace.batch_size)
    answers = max(answered, min(int(wanted), available))
    steps = (spendable - answers * pace.answer) / pace.step
    steps = max(FEWEST_STEPS, int(min(steps, _MOST_EPOCHS * answers / pace.batch_size)))
    return Allotment(
        answers, steps, (answers - answered) * pace.answer + training_seconds(pace, steps)
    )
