"""Fits the three tables of specjax/drafters/lookup.py on a run's held-out answers.

    python benchmarks/fit_lookup.py CORPUS DRAFTER

For each length of match: how often lookup's candidate is the target's next token, and the boost
and odds under which the mixture with the drafter predicts that best (maximum likelihood).
"""

import sys
from collections.abc import Iterator

import jax
import numpy as np
import scipy.optimize

import specjax
from specjax.data.corpus import load_corpus
from specjax.data.features import FeatureCache
from specjax.drafters import lookup
from specjax.drafters.backbone import Backbone
from specjax.drafters.block import BlockDrafter
from specjax.formats.drafter import open_drafter
from specjax.ops.weights import Source
from specjax.settings import DEFAULT_TARGET, Training
from specjax.train.batches import Batch, Batcher, Examples, anchor_positions


@jax.jit
def candidates(tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each position of `tokens` [T]: lookup's candidate for it, and the length of its match."""
    length = jax.numpy.arange(len(tokens))
    copies = jax.numpy.tile(tokens, (len(tokens), 1))
    return lookup.candidate(lookup.match(copies, length), copies, length)


@jax.jit
def learned(drafter: BlockDrafter, batch: Batch) -> jax.Array:
    logits = drafter.teacher_forced(batch.tokens, batch.features[:, :, :-1], batch.anchors)
    return jax.nn.softmax(logits[0])


def observations(drafter: BlockDrafter, batch: Batch) -> Iterator[tuple[int, float, bool]]:
    """The match's length, q(candidate) and whether it was right, for each reachable draft."""
    tokens, length, ids = batch.tokens[0], batch.length[0], np.asarray(drafter.ids[...])
    token, matched = jax.device_get(candidates(tokens))
    for anchor, block in zip(batch.anchors[0], np.asarray(learned(drafter, batch)), strict=True):
        for place, q in zip(range(anchor + 1, length), block, strict=False):
            yield matched[place], q[ids == token[place]].sum(), token[place] == tokens[place]
            if tokens[place] not in (token[place], ids[q.argmax()]):
                break


def fit(q: np.ndarray, right: np.ndarray) -> np.ndarray:
    def surprise(logs: np.ndarray) -> float:
        weight = q * np.exp(logs[0]) + np.exp(logs[1])
        return -np.log(np.where(right, weight, 1 - q + 1e-9) / (weight + 1 - q)).mean()

    return np.exp(scipy.optimize.minimize(surprise, [0, -1], bounds=[(0, 5), (-5, 5)]).x)


def main(corpus_folder: str, drafter_folder: str) -> None:
    target, corpus = specjax.load_target(DEFAULT_TARGET), load_corpus(corpus_folder)
    blueprint, checkpoint = open_drafter(drafter_folder, target)
    backbone = Backbone(Source(checkpoint.read), blueprint.block)
    drafter = BlockDrafter(backbone, target, blueprint.ids, trainable=True)
    examples = Examples(corpus, Training.max_length, Training.held_out)
    cached = FeatureCache(corpus.folder, target, drafter.taps).index(corpus)
    batcher = Batcher(examples, target, drafter.taps, cached)
    anchors = {index: anchor_positions(examples.samples[index]) for index in examples.held_out}
    most = max(map(len, anchors.values()))
    batches = (batcher.gather([index], [positions], most) for index, positions in anchors.items())
    matched, q, right = np.array([o for b in batches for o in observations(drafter, b)]).T
    print("match  drafts  ALONE  BOOST   ODDS")
    for size in range(1, lookup.LONGEST + 1):
        here = matched == size
        boost, odds = fit(q[here], right[here] > 0)
        print(f"{size:5} {here.sum():7} {right[here].mean():6.2f} {boost:6.1f} {odds:6.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
