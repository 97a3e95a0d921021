"""Fits the constants of specjax/drafters/lookup.py on a run's held-out answers.

    python benchmarks/fit_lookup.py CORPUS DRAFTER

For each length of match: how often lookup's candidate is the target's next token, and the odds
under which, with one boost, the mixture with the drafter predicts that best (maximum likelihood).
"""

import sys
from collections.abc import Iterator

import jax
import numpy as np
import scipy.optimize

import specjax
from specjax.data.corpus import load_corpus
from specjax.data.features import FeatureCache, FromCache
from specjax.drafters import lookup
from specjax.drafters.interface import History
from specjax.drafters.learned import Learned
from specjax.drafters.settings import Training
from specjax.drafters.suffixes import last_tokens
from specjax.formats.stored import StoredDrafter
from specjax.io.documents import read_json
from specjax.settings import DEFAULT_TARGET
from specjax.train.batches import Batcher, Examples, TrainingBatch, anchor_positions


@jax.jit
def candidates(tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each position of `tokens` [T]: lookup's candidate for it, and the length of its match."""
    length = jax.numpy.arange(len(tokens))
    copies = jax.numpy.tile(tokens, (len(tokens), 1))
    recent = last_tokens(copies, length, lookup.LONGEST + 1)[:, None]
    token, matched = lookup.candidate(History(copies, length, length > 0), recent, 0)
    return token[:, 0], matched[:, 0]


@jax.jit
def learned(drafter: Learned, batch: TrainingBatch) -> jax.Array:
    forecast = drafter.teacher_forced(batch.tokens, batch.taps, batch.anchors)
    return jax.nn.softmax(forecast.logits[0])


def observations(drafter: Learned, batch: TrainingBatch) -> Iterator[tuple[int, float, bool]]:
    """The match's length, q(candidate) and whether it was right, for each reachable draft."""
    tokens, length, ids = batch.tokens[0], batch.length[0], np.asarray(drafter.ids[...])
    token, matched = jax.device_get(candidates(tokens))
    for anchor, block in zip(batch.anchors[0], np.asarray(learned(drafter, batch)), strict=True):
        for place, q in zip(range(anchor + 1, length), block, strict=False):
            yield matched[place], q[ids == token[place]].sum(), token[place] == tokens[place]
            if tokens[place] not in (token[place], ids[q.argmax()]):
                break


def fit(matched: np.ndarray, q: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The boost, then the odds for each length of match from 1."""

    def surprise(logs: np.ndarray) -> float:
        weight = q * np.exp(logs[0]) + np.exp(logs[matched])
        return -np.log(np.where(right, weight, 1 - q + 1e-9) / (weight + 1 - q)).mean()

    return np.exp(scipy.optimize.minimize(surprise, np.zeros(lookup.LONGEST + 1)).x)


def main(corpus_folder: str, drafter_folder: str) -> None:
    target, corpus = specjax.load_target(DEFAULT_TARGET), load_corpus(corpus_folder)
    drafter = StoredDrafter(drafter_folder, target).build(trainable=True)
    stored = read_json(f"{drafter_folder}/config.json")
    examples = Examples(corpus, Training.max_length, stored["training"]["held_out"])
    cached = FeatureCache(corpus.folder, target, drafter.taps).index(corpus)
    batcher = Batcher(examples, target, FromCache(cached, drafter.taps))
    anchors = {index: anchor_positions(examples.samples[index]) for index in examples.held_out}
    layout = batcher.unpacked(examples.held_out)
    batches = (batcher.gather([index], [positions], layout) for index, positions in anchors.items())
    seen = [row for batch in batches for row in observations(drafter, batch) if row[0]]
    matched, q, right = map(np.array, zip(*seen, strict=True))
    boost, *odds = fit(matched, q.astype(float), right)
    alone = [right[matched == size].mean() for size in range(1, lookup.LONGEST + 1)]
    for name, table in (("ALONE", alone), ("ODDS", odds)):
        print(f"{name} = (0.0, {', '.join(f'{value:.2f}' for value in table)})")
    print(f"BOOST = {boost:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
