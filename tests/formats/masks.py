"""Block drafters with every kind of attention mask, in every layout that an engine takes."""

import dataclasses

import numpy as np

from specjax.drafters.heads import HeadConfig
from tests import tiny

PRUNED = np.arange(1, 260, 3)
MARKOV = {"head": HeadConfig("markov", 8), "shifted": True}
DFLASH2 = {"head": HeadConfig("selector", 8, candidates=5), "convolved": True}
AS_SPECULATORS = {"ids": PRUNED, "anchored_windows": True}


def block(windows, **options):
    def make(target):
        blueprint = tiny.block(target, **{"taps": (1, 0)} | options)
        decoder = dataclasses.replace(blueprint.network.decoder, windows=windows)
        return blueprint.with_network(decoder=decoder)

    return make


MASKED = {
    "full": block((0, 0)),
    "full_pruned": block((0, 0, 0), ids=PRUNED),
    "full_pruned_dspark": block((0, 0), ids=PRUNED, **MARKOV),
    "sliding": block((9, 9)),
    "sliding_bidirectional": block((9, 9), causal_windows=False),
    "mixed": block((9, 0)),
    "mixed_bidirectional": block((0, 9), causal_windows=False),
    "mixed_dspark": block((9, 0), **MARKOV),
    "sliding_bidirectional_dspark": block((9,), causal_windows=False, **MARKOV),
    "sliding_bidirectional_dflash2": block((9, 9), causal_windows=False, **DFLASH2),
    "speculators_sliding": block((9, 9), **AS_SPECULATORS),
    "speculators_mixed_bidirectional": block((9, 0), causal_windows=False, **AS_SPECULATORS),
    "speculators_mixed_dspark": block((9, 0), **AS_SPECULATORS, **MARKOV),
    "speculators_bidirectional_dspark": block(
        (9, 9), causal_windows=False, **AS_SPECULATORS, **MARKOV
    ),
}


def causal_layers(blueprint):
    network = blueprint.network
    return [window > 0 and network.causal_windows for window in network.decoder.windows]
