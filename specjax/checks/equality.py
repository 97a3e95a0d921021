"""Whether speculation leaves the user's own model's output as it is."""

import dataclasses
from collections.abc import Sequence

from specjax.checks.ties import first_difference
from specjax.decode.requests import acceptance_length, numbered
from specjax.decode.scheduler import Scheduler
from specjax.drafters.interface import Drafter
from specjax.settings import Decoding, Sampling
from specjax.target.loading import Target


@dataclasses.dataclass(frozen=True)
class Mismatch:
    prompt: int  # Its number, from 0.
    position: int  # In the answer.
    margin: float  # Between the target's best logit and the worse of the two tokens'.
    kind: str  # "tie" or "fault".


@dataclasses.dataclass(frozen=True)
class Equality:
    prompts: int
    acceptance_length: float
    mismatches: list[Mismatch]

    @property
    def passed(self) -> bool:
        return all(mismatch.kind == "tie" for mismatch in self.mismatches)


def greedy_equality(
    target: Target,
    drafter: Drafter,
    prompts: Sequence[Sequence[int]],
    decoding: Decoding,
    budget: int | None = None,
) -> Equality:
    """Compares the greedy answers with and without the drafter, token for token."""
    greedy = dataclasses.replace(decoding, sampling=Sampling())
    requests = numbered(prompts)
    sizes: dict = {"longest_prompt": max(map(len, prompts)), "concurrency": min(4, len(prompts))}
    plain = Scheduler(target, Drafter(), greedy, **sizes).answer(requests)
    drafted = Scheduler(target, drafter, greedy, budget=budget, **sizes).answer(requests)
    mismatches = []
    for number, (prompt, ours, theirs) in enumerate(zip(prompts, drafted, plain, strict=True)):
        if ours.token_ids != theirs.token_ids:
            place, margin, is_tie = first_difference(
                target, prompt, ours.token_ids, theirs.token_ids
            )
            mismatches.append(Mismatch(number, place, margin, "tie" if is_tie else "fault"))
    rounds = [length for answer in drafted for length in answer.round_lengths]
    return Equality(len(prompts), acceptance_length(rounds), mismatches)
