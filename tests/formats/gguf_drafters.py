"""Tiny drafters with every setting that llama.cpp's layout holds."""

import dataclasses

import numpy as np

from specjax.drafters.heads import HeadConfig
from specjax.ops.rotary import Rotary
from tests import tiny

SPOKEN = np.array([40, 41, 47, 70])
PRUNED = np.array([3, *SPOKEN, 200])
DSPARK = HeadConfig("markov", 8, confidence=True, confidence_reads_token=True)
DFLASH2 = {"head": HeadConfig("selector", 8, candidates=4), "convolved": True}
YARN = Rotary(100.0, "yarn", 4.0, 16, amplitude=1.4)
LLAMA3 = Rotary(100.0, "llama3", 8.0, 32, 1.0, 4.0)


def _shaped(make, shape=None, own_embedding=False, **options):
    def blueprint(target):
        plain = dataclasses.replace(make(target, **options), own_embedding=own_embedding)
        return plain.with_network(decoder=dataclasses.replace(plain.network.decoder, **shape or {}))

    return blueprint


def eagle(shape=None, **options):
    return _shaped(tiny.eagle, shape, **{"ids": PRUNED, "taps": (0, 1, 2)} | options)


def block(shape=None, **options):
    return _shaped(tiny.block, shape, **options)


DRAFTERS = {
    "eagle3": eagle(),
    "eagle3_with_norms": eagle(joint_norm=True, normed_residual=True, taps=(1, -1, 0)),
    "eagle3_rescaled": eagle({"rotary": LLAMA3}, rescaled=True, taps=(2, 0, 1)),
    "dflash": block(),
    "dflash_pruned": block({"rotary": YARN}, ids=PRUNED, own_embedding=True, rescaled=True),
    "dflash_shifted": block(shifted=True),
    "sliding_causal": block({"windows": (9, 9)}, ids=PRUNED),
    "sliding_and_full": block({"windows": (0, 9)}, causal_windows=False),
    "image_positions": block(layers=1),
    "dspark": block(ids=PRUNED, shifted=True, head=DSPARK),
    "dspark_unshifted": block(ids=PRUNED, head=HeadConfig("markov", 8)),
    "dflash2": block(ids=PRUNED, **DFLASH2),
}
