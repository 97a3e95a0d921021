"""What `tune` would reach, from the target's entropy on the traffic and the size of the corpus.

The rounds that a token takes, which is 1 over the acceptance length, rise in a line with the
entropy, and fall as a power of the corpus's tokens. Where answers resemble each other, a drafter
gains by that as suffix lookup does over prompt lookup. `benchmarks/forecasts.py` fits the
constants, on SmolLM2-135M.
"""

from collections.abc import Mapping

from specjax.autotune.free import ready_made
from specjax.autotune.pace import Allotment, usual_outline
from specjax.autotune.prediction import Predictor
from specjax.autotune.results import FreeOption, TrainingForecast
from specjax.drafters.blueprint import Blueprint
from specjax.drafters.settings import Training
from specjax.target.loading import Target
from specjax.train.flops import head_parameters, layer_parameters, model_parameters

# For the default recipe, with lookup and trees.
INTERCEPT, PER_NAT, TOKENS, EXPONENT = 0.17, 0.24, 740_000, 0.14
_MARGIN = 1.25  # The factor by which the acceptance length may be off.
_DEPTH = 4  # The drafter's forward passes in a round.


def acceptance_length(
    entropy: float, corpus_tokens: float, resemblance: float, start: float
) -> float:
    """A drafter to `start` from counts as the corpus that would give its acceptance length."""
    afresh = resemblance * (corpus_tokens / TOKENS) ** EXPONENT / (INTERCEPT + PER_NAT * entropy)
    return (afresh ** (1 / EXPONENT) + start ** (1 / EXPONENT)) ** EXPONENT


def _drafting(blueprint: Blueprint, target: Target) -> float:
    """A round's drafting over a plain step, by the weights that each reads."""
    own = layer_parameters(blueprint.network.decoder) + head_parameters(blueprint)
    return _DEPTH * own / model_parameters(target.config)


def forecast(
    target: Target,
    predictor: Predictor,
    share: Allotment,
    entropy: float,
    free: Mapping[str, FreeOption],
    seconds_aside: float,  # Of the budget, which `share` leaves out.
) -> TrainingForecast:
    blueprint = usual_outline(Training(), target).blueprint
    budget, drafting = blueprint.budget, _drafting(blueprint, target)
    is_cut = bool(target.backend.tuning.min_confidence)
    lookup = free["suffix"].acceptance_length  # The drafter has that too, so it is a floor.
    ready = next((free[f"{name}+suffix"] for name in ready_made(target, None)), None)
    start = ready.acceptance_length if ready else 0.0
    tokens, resemblance = (
        share.answers * predictor.answers.mean(),
        lookup / free["ngram"].acceptance_length,
    )
    middle = acceptance_length(entropy, tokens, resemblance, start)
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
