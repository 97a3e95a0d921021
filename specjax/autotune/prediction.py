"""Whole requests' times, from their replayed rounds and a cost model."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specjax.decode.replay import Replay
from specjax.perf.costs import PLAIN, CostModel, Work
from specjax.perf.timing import speedup

_WIDEST = 16  # No drafter has paid at a larger budget.


class Rounds(NamedTuple):
    """Of one answer."""

    number: float
    width: float  # The mean of the tokens that a round verifies...
    spread: float = 0  # ...and their standard deviation.

    @classmethod
    def of(cls, replay: Replay) -> "Rounds":
        lengths = np.array(replay.round_lengths(), int)
        widths = 1 + replay.drafted[lengths.cumsum() - lengths]
        return cls(len(lengths), widths.mean(), widths.std()) if len(lengths) else cls(0, 1)


@dataclasses.dataclass(frozen=True)
class Predictor:
    """For N requests on a server that always has `concurrency` of them. Times are milliseconds."""

    model: CostModel
    concurrency: int
    prompts: np.ndarray  # [N]: tokens...
    cached: np.ndarray  # [N]: ...of which a prefix cache has so many.
    answers: np.ndarray  # [N]

    def prefill(self, with_cache: bool = True) -> np.ndarray:
        return np.array([*map(self.model.prefill_ms, self.prompts, self.cached * with_cache)])

    def decoding(self, drafter: str, budget: int, rounds: Sequence[Rounds]) -> np.ndarray:
        """Each request's share of the rounds that it is in."""
        works = (
            Work(prompt, answer, *own, context=prompt + answer / 2)
            for prompt, answer, own in zip(self.prompts, self.answers, rounds, strict=True)
        )
        round_ms = [self.model.mean_round_ms(drafter, budget, self.concurrency, w) for w in works]
        return np.multiply(round_ms, [own.number for own in rounds]) / self.concurrency

    def plain(self) -> np.ndarray:
        return self.decoding(PLAIN, 1, [Rounds(answer - 1, 1) for answer in self.answers])

    def prefill_share(self, with_cache: bool) -> float:
        prefill = self.prefill(with_cache).sum()
        return float(prefill / (prefill + self.plain().sum()))

    def speedup(
        self, decoding: np.ndarray, prefill_factor: float = 1
    ) -> tuple[float, list[float] | None]:
        """Of requests whose rounds take `decoding`, and whose prefill is so many times as long."""
        prefill = self.prefill()
        ours, plain = prefill_factor * prefill + decoding, prefill + self.plain()
        return speedup(np.stack([self.answers, ours], 1), np.stack([self.answers, plain], 1))

    def at_acceptance(self, length: float, width: float, drafting: float = 0) -> float:
        """The speed-up of a drafter that takes `drafting` times a plain step for each round."""
        rounds = [Rounds((answer - 1) / length, width) for answer in self.answers]
        verifying = self.decoding(PLAIN, round(width), rounds)
        return self.speedup(verifying + drafting * self.plain() / length)[0]

    def ceiling(self) -> float:
        return max(self.at_acceptance(width, width) for width in range(1, _WIDEST + 1))
