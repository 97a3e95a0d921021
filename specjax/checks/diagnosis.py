"""Tries the conventions next to a drafter's own. A wrong one leaves the text right, and slow."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats

from specjax.decode.replay import Record, record, replay
from specjax.decode.requests import acceptance_length, numbered
from specjax.drafters.blueprint import Blueprint
from specjax.formats.stored import StoredDrafter
from specjax.io.progress import Progress, silent
from specjax.settings import Decoding
from specjax.target.loading import Target

_USUAL_BASES = (1e4, 1e6)  # What transformers falls back on, and Qwen3's.
_MIN_GAIN = 1.03
_LEVEL = 0.001


class Neighbour(NamedTuple):
    convention: str
    change: str  # What to do to the drafter's files.
    blueprint: Blueprint


@dataclasses.dataclass(frozen=True)
class Trial:
    convention: str  # taps, alignment, vocabulary_map or rope_base.
    change: str
    acceptance_length: float
    is_better: bool  # By a margin that chance does not explain.


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    acceptance_length: float  # Of the network as it is stored: greedy, without lookup or trees.
    trials: list[Trial]  # The best first.

    @property
    def remedy(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.is_better), None)

    @property
    def wrong_convention(self) -> str | None:
        return self.remedy.convention if self.remedy else None


def _maps(stored: StoredDrafter, vocabulary: int) -> Iterator[tuple[str, np.ndarray]]:
    ids = stored.blueprint.ids
    if ids is None:
        return
    index = np.arange(len(ids))
    readings = {
        "the vocabulary map holds ids where offsets belong: subtract i from entry i": ids - index,
        "the vocabulary map holds offsets where ids belong: add i to entry i": ids + index,
        "the vocabulary map should be the one that t2d marks: rebuild d2t": stored.marked_ids,
    }
    seen = [ids]
    for change, other in readings.items():
        if other is None or len(other) != len(ids) or other.min() < 0 or other.max() >= vocabulary:
            continue
        if not any(np.array_equal(other, known) for known in seen):
            seen.append(other)
            yield change, other


def neighbours(stored: StoredDrafter, target: Target) -> Iterator[Neighbour]:
    blueprint, network, config = stored.blueprint, stored.blueprint.network, target.config
    for shift, verb in ((1, "add 1 to"), (-1, "subtract 1 from")):
        taps = tuple(tap + shift for tap in network.taps)
        if min(taps) >= -1 and max(taps) <= config.layers:
            change = f"the taps are off by one: {verb} each layer id, to read blocks {list(taps)}"
            yield Neighbour("taps", change, blueprint.with_network(taps=taps))
    if realigned := network.realigned():
        shifted = realigned.shifted
        change = (
            f"the block has the other alignment, {'shifted' if shifted else 'unshifted'}: set "
            f"sample_from_anchor to {str(shifted).lower()}"
        )
        yield Neighbour("alignment", change, dataclasses.replace(blueprint, network=realigned))
    for change, ids in _maps(stored, config.vocabulary):
        yield Neighbour("vocabulary_map", change, dataclasses.replace(blueprint, ids=ids))
    own = network.decoder.rotary
    usual = (dataclasses.replace(own, base=base) for base in _USUAL_BASES)
    for rotary in dict.fromkeys([config.rotary, *usual]):
        if rotary != own:
            change = f"the RoPE base is not {own.base:.0f}: set rope_theta to {rotary.base:.0f}"
            if rotary != dataclasses.replace(own, base=rotary.base):
                change += ", and the target's rope_scaling"
            decoder = dataclasses.replace(network.decoder, rotary=rotary)
            yield Neighbour("rope_base", change, blueprint.with_network(decoder=decoder))


def _score(
    stored: StoredDrafter,
    blueprint: Blueprint,
    target: Target,
    records: list[Record],
    decoding: Decoding,
) -> tuple[float, np.ndarray]:
    """The acceptance length, and the drafts accepted from every anchor."""
    replays = list(replay(target, stored.build(blueprint), records, decoding))
    scores = [np.minimum(own.accepted, np.arange(len(own.accepted))[::-1]) for own in replays]
    rounds = [length for own in replays for length in own.round_lengths()]
    return acceptance_length(rounds), np.concatenate(scores)


def diagnose(
    stored: StoredDrafter,
    target: Target,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    progress: Progress = silent,
) -> Diagnosis:
    """Replays each neighbour on the same greedy answers."""
    decoding = Decoding(max_new_tokens, min_confidence=0)
    records = list(record(target, numbered(prompts), decoding, taps_to_try(stored, target)))
    return diagnose_records(stored, target, records, decoding, progress)


def taps_to_try(stored: StoredDrafter, target: Target) -> tuple[int, ...]:
    theirs = (own.blueprint.network.taps for own in neighbours(stored, target))
    return tuple(sorted(set(stored.blueprint.network.taps).union(*theirs)))


def diagnose_records(
    stored: StoredDrafter,
    target: Target,
    records: list[Record],
    decoding: Decoding,
    progress: Progress = silent,
) -> Diagnosis:
    """Tries the neighbours whose hidden states the records have."""
    known = set(records[0].taps)
    others = [own for own in neighbours(stored, target) if set(own.blueprint.network.taps) <= known]
    length, accepted = _score(stored, stored.blueprint, target, records, decoding)
    trials = []
    for done, (convention, change, blueprint) in enumerate(others):
        progress("Trying conventions", done, len(others))
        theirs, their_accepted = _score(stored, blueprint, target, records, decoding)
        wins, losses = (their_accepted > accepted).sum(), (their_accepted < accepted).sum()
        by_chance = scipy.stats.binom.sf(wins - 1, wins + losses, 0.5)  # A sign test over anchors.
        is_better = bool(theirs > _MIN_GAIN * length and by_chance < _LEVEL)
        trials.append(Trial(convention, change, theirs, is_better))
    return Diagnosis(length, sorted(trials, key=lambda trial: -trial.acceptance_length))
