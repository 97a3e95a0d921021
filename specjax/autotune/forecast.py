"""What `tune` would reach, from how alike the traffic's answers are and the size of the corpus.

The drafts that a round accepts rise with the logarithm of the corpus's tokens, as in
train/curve.py. The slope is in proportion to −ln of the traffic's novelty: the share of an answer's
pairs of tokens that are neither in its own text so far nor in a few other answers.
`benchmarks/forecasts.py` fits the two constants, on SmolLM2-135M.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from specjax.autotune.free import ready_made
from specjax.autotune.pace import Allotment, usual_outline
from specjax.autotune.prediction import Predictor
from specjax.autotune.results import FreeOption, TrainingForecast
from specjax.data.corpus import Sample
from specjax.drafters.blueprint import Blueprint
from specjax.drafters.settings import Training
from specjax.target.loading import Target
from specjax.train.flops import head_parameters, layer_parameters, model_parameters

GAIN, TOKENS = 0.54, 1060  # For the default recipe, with lookup and trees.
_OTHER_TOKENS = 1000  # Fixed, so that a faster machine's larger sample has the same novelty.
_LEAST_NOVELTY = 0.01
_MARGIN = 1.25  # The factor by which the acceptance length may be off.
_DEPTH = 4  # The drafter's forward passes in a round.


def novelty(samples: Sequence[Sample]) -> float:
    prompts = [itertools.pairwise(tokens[:start].tolist()) for tokens, start in samples]
    answers = [[*itertools.pairwise(tokens[start - 1 :].tolist())] for tokens, start in samples]
    new = 0
    for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        others = itertools.chain(*answers[index + 1 :], *answers[:index])
        new += len(set(answer).difference(prompt, itertools.islice(others, _OTHER_TOKENS)))
    return max(new / sum(map(len, answers)), _LEAST_NOVELTY)


def acceptance_length(
    novel: float, corpus_tokens: float, start: float = 1, gain: float = GAIN, tokens: float = TOKENS
) -> float:
    """A drafter to `start` from counts as the corpus that would give its acceptance length."""
    if not (slope := -gain * math.log(novel)):
        return start
    return 1 + slope * float(np.logaddexp((start - 1) / slope, math.log(corpus_tokens / tokens)))


def _drafting(blueprint: Blueprint, target: Target) -> float:
    """A round's drafting over a plain step, by the weights that each reads."""
    own = layer_parameters(blueprint.network.decoder) + head_parameters(blueprint)
    return _DEPTH * own / model_parameters(target.config)


def forecast(
    target: Target,
    predictor: Predictor,
    share: Allotment,
    samples: Sequence[Sample],
    free: Mapping[str, FreeOption],
    seconds_aside: float,  # Of the budget, which `share` leaves out.
) -> TrainingForecast:
    blueprint = usual_outline(Training(), target).blueprint
    budget, drafting = blueprint.budget, _drafting(blueprint, target)
    is_cut = bool(target.backend.tuning.min_confidence)
    lookup = free["suffix"].acceptance_length  # The drafter has that too, so it is a floor.
    ready = next((free[f"{name}+suffix"] for name in ready_made(target, None)), None)
    start = ready.acceptance_length if ready else 1.0
    middle = acceptance_length(novelty(samples), share.answers * predictor.answers.mean(), start)
    lengths = [
        min(max(own, lookup, start), budget) for own in (middle / _MARGIN, middle, middle * _MARGIN)
    ]

    def by_sizes(length: float) -> float:
        """Where unlikely drafts are cut, about half the rest are accepted."""
        width = min(2 * length - 1, budget) if is_cut else budget
        return predictor.at_acceptance(length, width, drafting)

    # A drafter to start from has been timed, and `tune` keeps a free option that is faster.
    correction = ready.predicted_speedup / by_sizes(start) if ready else 1.0
    today = max(own.predicted_speedup for own in free.values())
    slowest, speedup, fastest = sorted(max(correction * by_sizes(own), today) for own in lengths)
    minutes = (share.seconds + seconds_aside) / 60
    return TrainingForecast(
        minutes, share.answers, share.steps, lengths[1], speedup, [slowest, fastest]
    )
