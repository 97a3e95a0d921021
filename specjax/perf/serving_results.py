"""What `evaluate` measures of running servers, and its stored form."""

import dataclasses
import signal

from specjax.io.documents import Format, Json, as_json
from specjax.io.errors import Terminated, UserError
from specjax.perf.costs import Step, Timings
from specjax.perf.verdict import Verdict, judge
from specjax.settings import Decoding
from specjax.target.card import Identity

FORMAT = Format("specjax-served", 1)


@dataclasses.dataclass(frozen=True)
class ServedLoad:
    """One server at one concurrency. Times are seconds, as the client saw them."""

    drafter: str
    engine: str
    prompt_set: str
    budget: int | None
    concurrency: int
    requests: int
    retries: int  # Their waits count as latency.
    tokens: int
    context: int  # The mean number of tokens in a request's KV cache.
    seconds: float
    requests_per_second: float
    tokens_per_second: float  # Prefill included.
    latency_median: float
    latency_p95: float
    first_token_median: float  # TTFT.
    first_token_p95: float
    seconds_per_token: float  # TPOT: of one request, after its first token.
    acceptance_length: float | None  # None if the server shows no counters.
    position_rates: list[float]
    speedup: float | None = None
    own_acceptance_length: float | None = None
    # Half the 95% interval of `tokens_per_second`, as a share of it.
    tokens_per_second_margin: float | None = None
    speedup_interval: tuple[float, float] | None = None
    prompt_tokens: float | None = None  # Of a request, on average.


@dataclasses.dataclass(frozen=True)
class ServedEvaluation:
    results: list[ServedLoad]
    settings: Decoding
    target: Identity
    versions: dict[str, str]
    hardware: Json  # The client's.
    prompts: int | None = None
    prefix_cache: bool = False  # Whether requests could share prefixes.

    @property
    def timings(self) -> Timings:
        """What a round took, for the cost model."""
        steps = tuple(
            Step(
                load.drafter,
                load.budget,
                load.concurrency,
                round_ms=1e3 * load.seconds_per_token * load.acceptance_length,
                context=load.context,
                acceptance_length=load.acceptance_length,
            )
            for load in self.results
            if load.budget and load.acceptance_length
        )
        engine = next((load.engine for load in self.results if load.engine != "unknown"), None)
        return Timings(steps, engine=engine, target=self.target.name)

    def verdict(self, price_per_hour: float | None = None, training_minutes: float = 0) -> Verdict:
        return judge(self.results, (), price_per_hour, training_minutes)

    def to_json(self, price_per_hour: float | None = None, training_minutes: float = 0) -> Json:
        verdict = as_json(self.verdict(price_per_hour, training_minutes))
        return FORMAT.stamp(self) | {"timings": self.timings.to_json(), "verdict": verdict}


class SweepStopped(UserError):
    """A fault ended the sweep. `measured` holds the loads that came before it."""

    def __init__(self, message: str, measured: ServedEvaluation) -> None:
        super().__init__(message)
        self.measured = measured


class SweepInterrupted(Terminated):
    """Ctrl-C ended the sweep. `measured` holds the loads that came before it."""

    def __init__(self, measured: ServedEvaluation) -> None:
        super().__init__("interrupted; what was measured is kept", signal.SIGINT)
        self.measured = measured
