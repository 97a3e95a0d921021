"""What `tune` would reach, from the target's entropy on the traffic and the size of the corpus.

The rounds that a token takes, which is 1 over the acceptance length, rise in a line with the
entropy, and fall as a power of the corpus's tokens. `benchmarks/forecasts.py` fits both, on
SmolLM2-135M.
"""

from specjax.autotune.pace import Allotment, usual_outline
from specjax.autotune.prediction import Predictor
from specjax.autotune.results import TrainingForecast
from specjax.drafters.blueprint import Blueprint
from specjax.drafters.settings import Training
from specjax.target.loading import Target
from specjax.train.flops import head_parameters, layer_parameters, model_parameters

# For the default recipe, with lookup and trees.
INTERCEPT, PER_NAT, TOKENS, EXPONENT = 0.17, 0.24, 270_000, 0.14
_MARGIN = 1.25  # The factor by which the acceptance length may be off.
_DEPTH = 4  # The drafter's forward passes in a round.


def acceptance_length(entropy: float, corpus_tokens: float, start: float = 0) -> float:
    """A drafter to `start` from counts as the corpus that would give its acceptance length."""
    afresh = (corpus_tokens / TOKENS) ** EXPONENT / (INTERCEPT + PER_NAT * entropy)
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
    lookup: float,  # Its acceptance length. The drafter has lookup too, so that is a floor.
    start: float,  # That of the trained drafter which `tune` would start from, or 0.
    testing_seconds: float,
) -> TrainingForecast:
    blueprint = usual_outline(Training(), target).blueprint
    budget, drafting = blueprint.budget, _drafting(blueprint, target)
    is_cut = bool(target.backend.tuning.min_confidence)
    middle = acceptance_length(entropy, share.answers * predictor.answers.mean(), start)
    low, length, high = (
        min(max(own, lookup, start), budget) for own in (middle / _MARGIN, middle, middle * _MARGIN)
    )
    # Where unlikely drafts are cut, about half the rest are accepted.
    slowest, speedup, fastest = (
        predictor.at_acceptance(own, min(2 * own - 1, budget) if is_cut else budget, drafting)
        for own in (low, length, high)
    )
    minutes = (share.seconds + testing_seconds) / 60
    return TrainingForecast(
        minutes, share.answers, share.steps, length, speedup, [slowest, fastest]
    )
