"""What `advise` and `tune` return."""

import dataclasses

from specjax.io.documents import Format, Json, as_json
from specjax.perf.results import LocalEvaluation
from specjax.perf.verdict import Verdict
from specjax.target.card import Identity

ADVICE = Format("specjax-advice", 1)


@dataclasses.dataclass(frozen=True)
class FreeOption:
    drafter: str  # As --drafter takes it.
    budget: int
    acceptance_length: float  # By replay of the target's answers.
    predicted_speedup: float  # End to end, from timed rounds.
    speedup_interval: list[float] | None  # 95%, over prompts. It leaves out the timings' error.


@dataclasses.dataclass(frozen=True)
class TrainingForecast:
    """Of `specjax tune` for `specjax serve`, on this machine. Nothing was trained to make it."""

    minutes: float
    answers: int
    steps: int
    acceptance_length: float
    predicted_speedup: float
    speedup_range: list[float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Advice:
    recommendation: str
    prefill_share: float  # Of plain decoding's time, without a prefix cache.
    shared_prefix_share: float  # Of the prompts' tokens: what a cache that never evicts would hold.
    cached_prefill_share: float  # Of plain decoding's time with that cache, as all that follows is.
    ceiling: float  # The speed-up of a drafter that is always right and takes no time.
    options: list[FreeOption]  # The fastest first.
    training: TrainingForecast | None
    notes: list[str]
    concurrency: int
    requests: int  # In the log.
    answered: int  # Of those, for this advice.
    prompt_tokens: float  # Of a request, on average...
    answer_tokens: float  # ...and of its answer.
    target: Identity
    versions: dict[str, str]
    hardware: Json

    def to_json(self) -> Json:
        return ADVICE.stamp(self)


@dataclasses.dataclass(frozen=True)
class TrainingDone:
    answers: int
    answer_tokens: int
    steps: int  # After which the best drafter was measured.
    init: str | None
    acceptance_length: float  # Of the network alone, on answers that it was not trained on.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuned:
    """It is also the drafter's name, so it can be given wherever one is taken."""

    drafter: str  # As --drafter takes it: a folder, a free option, or none.
    speedup: float  # End to end, in our loop, on held-out conversations.
    speedup_interval: list[float] | None
    command: list[str]  # The arguments that serve it.
    engine: str | None
    is_new: bool  # Whether it is the drafter that this run trained.
    verdict: Verdict
    minutes: float  # That the run took.
    training: TrainingDone
    evaluation: LocalEvaluation = dataclasses.field(repr=False)

    def __fspath__(self) -> str:
        return self.drafter

    __str__ = __fspath__

    def to_json(self) -> Json:
        return as_json(self)
