"""What `eval` finds in our own loop."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import pydantic

from specjax.io.documents import Format, Json, as_json
from specjax.perf.timing_files import StoredTimings
from specjax.perf.verdict import Verdict, judge
from specjax.settings import Decoding
from specjax.target.card import Identity

if TYPE_CHECKING:
    from specjax.target.loading import Target

FORMAT = Format("specjax-eval", 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Provenance:
    """On what a result was measured."""

    target: Identity
    dtype: str
    versions: dict[str, str]
    hardware: dict[str, Any]
    adapter: bool = False  # Whether a LoRA adapter was merged into the target.


def provenance_of(target: "Target") -> dict[str, Any]:
    """The fields of a `Provenance`, for a record that extends it."""
    found = target.provenance() | {"target": target.identity, "adapter": bool(target.adapter)}
    return {field.name: found[field.name] for field in dataclasses.fields(Provenance)}


@dataclasses.dataclass(frozen=True)
class Percentiles:
    """Seconds, over requests."""

    median: float
    p95: float


@dataclasses.dataclass(frozen=True)
class EvaluationRow:
    """One drafter, budget and concurrency on one set of prompts."""

    drafter: str
    prompt_set: str
    budget: int | str  # A number, or "adaptive".
    concurrency: int
    prompts: int
    tokens: int
    acceptance_length: float
    tokens_per_second: float  # Prefill included, compilation excluded.
    speedup: float  # End to end, over plain decoding at the same concurrency.
    speedup_interval: list[float] | None  # 95%; None with too few prompts to tell.
    same_as_plain: int | None  # Greedy answers that equal plain decoding's, token for token.
    # Where answers first differ from plain decoding's, the widest gap between the target's logits
    # for the two tokens. Rounding makes it about the precision's step; a fault makes it large.
    largest_margin: float | None
    predicted_tokens_per_second: float  # From the rounds' sizes and a profile, not this timing.
    first_token_seconds: float  # TTFT: the mean, from when the batch had room.
    seconds_per_token: float | None  # TPOT: after the first, as one request sees it.
    # A round of a full batch, by the profile.
    draft_ms: float
    verify_ms: float
    other_ms: float
    # Drafts less likely than this were cut before verification; 0 is no cut. None if not recorded.
    min_confidence: float | None = None
    prompt_tokens: int = 0  # 0 if not recorded.
    cached_tokens: int = 0  # Of those, the ones that were found in the KV cache and not run again.
    first_token_percentiles: Percentiles | None = None
    per_token_percentiles: Percentiles | None = None
    # Tokens and seconds [laps,2], for a paired comparison with another row. It is not stored.
    laps: Annotated[Any, pydantic.Field(exclude=True)] = dataclasses.field(
        default=None, repr=False, compare=False
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalEvaluation(Provenance):
    """Drafters beside plain decoding, in our own loop."""

    results: list[EvaluationRow]  # For each drafter, prompt set, budget and concurrency.
    pooled: list[EvaluationRow]  # The same over all sets.
    timings: StoredTimings = dataclasses.field(repr=False)  # With the steps as they were here.
    settings: Decoding  # Its `min_confidence` is the highest of the rows'.
    plain: list[EvaluationRow] = dataclasses.field(default_factory=list)  # Pooled, at each load.
    as_logged: bool = False  # Then a concurrency is a limit, and speeds are of the busy time.

    def verdict(self, price_per_hour: float | None = None, training_minutes: float = 0) -> Verdict:
        return judge(self.pooled, self.results, price_per_hour, training_minutes)

    def to_json(self, price_per_hour: float | None = None, training_minutes: float = 0) -> Json:
        return FORMAT.stamp(self) | {
            "verdict": as_json(self.verdict(price_per_hour, training_minutes))
        }
