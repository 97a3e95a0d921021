"""From the drafts accepted at every anchor to rounds, and from rounds to why acceptance differs.

Arrays are [N,T] for N answers, padded. Position t is an answer's token t, counted from the one
that prefill chose.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specjax.plan.study_results import Breakdown, ContextBin, OtherDefinitions

_LOOP = 24  # Tokens that must repeat before an answer is said to loop.


class ReplayedAnswers(NamedTuple):
    """A drafter's replay of N answers, with what is known of the answers themselves."""

    accepted: np.ndarray  # [N,T]: accepted drafts, of a round anchored here.
    drafted: np.ndarray  # [N,T]: drafts that the round verifies.
    entropy: np.ndarray  # [N,T]: of the distribution that the token came from.
    size: np.ndarray  # [N]: the answer's tokens.
    prompt: np.ndarray  # [N]: the prompt's.
    loops: np.ndarray  # [N]


def padded(rows: Sequence[np.ndarray], size: int) -> np.ndarray:
    return np.stack([np.pad(row, (0, size - len(row))) for row in rows])


def concatenate(parts: Sequence[ReplayedAnswers]) -> ReplayedAnswers:
    return ReplayedAnswers(*map(np.concatenate, zip(*parts, strict=True)))


def loops(answer: np.ndarray) -> bool:
    """Whether it ends in a cycle: its ending repeats what came just before."""
    spans = ((period, max(period, _LOOP)) for period in range(1, len(answer) // 2 + 1))
    return any(np.array_equal(answer[-n:], answer[-n - p : -p]) for p, n in spans)


def _reach(scores: ReplayedAnswers, budget: int) -> np.ndarray:
    """[N,T]: the tokens that a round anchored here would add."""
    left = scores.size[:, None] - 1 - np.arange(scores.accepted.shape[1])
    return np.minimum(np.minimum(scores.accepted + 1, budget), left).clip(0)


def walk(scores: ReplayedAnswers, budget: int) -> np.ndarray:
    """[N,T]: at each round's anchor the tokens that it adds, else 0.

    A chain cut short is a chain, so any budget up to the replayed one may be given.
    """
    reach = _reach(scores, budget)
    lengths, rows = np.zeros_like(reach), np.arange(len(reach))
    anchor = np.zeros_like(rows)
    while (step := reach[rows, anchor]).any():
        lengths[rows, anchor] = step
        anchor += step
    return lengths


def mean(values: np.ndarray) -> float | None:
    """None of no values, and of entropies that were not measured."""
    return float(values.mean()) if values.size and not np.isnan(values).any() else None


def demand(scores: ReplayedAnswers, budget: int) -> tuple[float, float, float]:
    """Rounds an answer, and the mean and deviation of the tokens that one verifies."""
    starts = walk(scores, budget) > 0
    widths = np.minimum(scores.drafted + 1, budget)[starts] if starts.any() else np.ones(1)
    return float(starts.sum(1).mean()), float(widths.mean()), float(widths.std())


def explain(scores: ReplayedAnswers, budget: int) -> Breakdown:
    lengths = walk(scores, budget)
    starts, position = lengths > 0, np.arange(lengths.shape[1])
    rounds, reach = starts.sum(1), _reach(scores, budget)
    inner = (position > 0) & (reach > 0)  # The last token ends its round whatever was drafted.
    context = scores.prompt[:, None] + position
    octave = np.exp2(np.ceil(np.log2(context.clip(64)))).astype(int)
    return Breakdown(
        definitions=OtherDefinitions(
            with_prefill_token=float(scores.size.sum() / max(rounds.sum(), 1)),
            mean_of_answers=mean((scores.size - 1)[rounds > 0] / rounds[rounds > 0]),
            at_every_anchor=mean(reach[reach > 0]),
        ),
        without_loops=mean(lengths[starts & ~scores.loops[:, None]]),
        survival=[mean(lengths[starts] > k) for k in range(1, budget)],
        entropy_accepted=mean(scores.entropy[inner & ~starts]),
        entropy_ending=mean(scores.entropy[inner & starts]),
        by_context=[
            ContextBin(int(edge), own.size, float(own.mean()))
            for edge in np.unique(octave[starts])
            for own in [lengths[starts & (octave == edge)]]
        ],
    )
