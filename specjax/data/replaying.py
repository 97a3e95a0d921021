"""A corpus as records for replay, so that drafters are scored with none of the target's layers."""

import collections
import dataclasses
import itertools
import warnings
from collections.abc import Iterator

import numpy as np

from specjax.data.corpus import Corpus
from specjax.data.hidden_states import HiddenStateSource, Passage, with_final
from specjax.data.layout import FORMAT, MANIFEST
from specjax.decode.replay import Record, recorded
from specjax.io.errors import UserNotice, require
from specjax.settings import Decoding, Sampling
from specjax.target.loading import Target


@dataclasses.dataclass(frozen=True)
class _Writing:
    decoding: Decoding | None = None  # A log does not say.


def replay_settings(corpus: Corpus, target: Target, given: Decoding) -> Decoding:
    """How the answers were sampled, with `given`'s way to draft. Like engines, it cuts no draft."""
    corpus.check_target(target)
    if corpus.unfinished:
        warnings.warn(corpus.unfinished, UserNotice, stacklevel=2)
    longest = max(len(tokens) - start for tokens, start in corpus.samples)
    require(longest > 1, f"{corpus.folder} has no answer of two or more tokens.")
    written, sampling = FORMAT.load(corpus.folder / MANIFEST, _Writing).decoding, given.sampling
    if written:
        for name in ("temperature", "top_k", "top_p", "min_p"):
            own, asked = getattr(written.sampling, name), getattr(sampling, name)
            require(
                asked in (own, getattr(Sampling(), name)),
                f"--{name} is {asked}, but {corpus.folder} was answered with {own}. Drop the flag, "
                "or run `specjax data` with it.",
            )
            sampling = dataclasses.replace(sampling, **{name: own})
    return dataclasses.replace(
        given,
        max_new_tokens=longest,
        sampling=sampling,
        thinking=(written or given).thinking,
        min_confidence=given.min_confidence or 0.0,
    )


def records_of(
    corpus: Corpus,
    target: Target,
    source: HiddenStateSource | None,  # None if no drafter reads hidden states.
    decoding: Decoding,
    limit: int | None = None,  # Of each task.
) -> Iterator[Record]:
    """Of the answers that have a round, numbered by their place in the corpus."""
    samples, passages = corpus.samples, []
    taken: collections.Counter[str] = collections.Counter()
    for number, (tokens, start) in enumerate(samples):
        task = corpus.tasks[number]
        if len(tokens) - start > 1 and (not limit or taken[task] < limit):
            taken[task] += 1
            passages.append(Passage(number, tokens[:-1]))
    needs_final = not decoding.sampling.for_drafts().greedy
    require(
        not needs_final or bool(source and source.has_final),
        "--draft_temperature needs the target's final hidden state, which SGLang does not give.",
    )
    states = source.read(passages) if source else itertools.repeat(np.zeros(0))
    layers = with_final(source.taps, target.config) if source else ()
    for (number, _), own in zip(passages, states, strict=False):
        yield recorded(target, number, *samples[number], layers, own, decoding, needs_final)
