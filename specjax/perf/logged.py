"""A log's requests as they came: each at its own time, and with its own sampling settings."""

import collections
import dataclasses
import datetime
import itertools
import time
import warnings
from collections.abc import Sequence

from specjax.chat.records import RequestSettings
from specjax.data.prompts import Prompt
from specjax.decode.requests import Request
from specjax.decode.scheduler import Scheduler
from specjax.io.errors import UserError, UserNotice, require
from specjax.perf.timing import Steps, TimedAnswer
from specjax.settings import PENALTY_RANGES, Decoding
from specjax.target.card import ModelCard

_SAMPLING = ("temperature", "top_p", "top_k", "min_p")
APPLIED = (
    *(*_SAMPLING, *PENALTY_RANGES, "logit_bias"),
    *("seed", "max_tokens", "stop", "stop_token_ids", "ignore_eos"),
)
_STRETCHES, _SHORTEST_STRETCH = 12, 4  # Laps; and requests in one, for each row of the batch.
_ROUNDS = 2  # Between looks at the clock.


@dataclasses.dataclass(frozen=True, eq=False)
class LoggedRequest(Request):
    arrival: float | None = None  # Seconds. Without one, it comes as soon as a row is free.


def _decoding(own: RequestSettings, flags: Decoding) -> Decoding:
    """The flags fill in what the request leaves open, and --max_new_tokens is its limit."""
    given = {name: value for name, value in vars(own).items() if value is not None}
    sampling = {name: given[name] for name in _SAMPLING if name in given}
    if sampling.get("top_k", 0) < 0:  # vLLM's −1 is all tokens.
        sampling["top_k"] = 0
    penalties = {name: given[name] for name in PENALTY_RANGES if name in given}
    if own.logit_bias:
        penalties["logit_bias"] = (own.logit_bias,)
    return dataclasses.replace(
        flags,
        max_new_tokens=min(flags.max_new_tokens, given.get("max_tokens", flags.max_new_tokens)),
        sampling=dataclasses.replace(flags.sampling, **sampling),
        penalties=dataclasses.replace(flags.penalties, **penalties),
        seed=given.get("seed", flags.seed) % 2**32,
        stop=own.stop or flags.stop,
    )


def _arrivals(prompts: Sequence[Prompt], rate: float) -> Sequence[float | None]:
    times = [
        own.arrival.timestamp() if isinstance(own.arrival, datetime.datetime) else own.arrival
        for own in prompts
    ]
    if known := [own for own in times if own is not None]:
        for prompt, own in zip(prompts, times, strict=True):
            require(own is not None, f"{prompt.where} has no time, as the log's other requests do.")
        return [own / rate for own in known]
    message = "The log has no times, so each request comes as soon as there is room for it."
    warnings.warn(message, UserNotice, stacklevel=2)
    return times


def as_logged(
    requests: Sequence[Request],
    prompts: Sequence[Prompt],
    target: ModelCard,
    flags: Decoding,
    rate: float,  # Times the log's own.
) -> list[LoggedRequest]:
    """In the order of their arrival."""
    logged = []
    for request, prompt, arrival in zip(requests, prompts, _arrivals(prompts, rate), strict=True):
        own = prompt.settings
        try:
            decoding = _decoding(own, flags)
        except UserError as mistake:
            raise UserError(
                f"{prompt.where} has a setting that cannot be replayed: {mistake}"
            ) from None
        ends = (*(() if own.ignore_eos else target.end_tokens), *(own.stop_token_ids or ()))
        changed = dataclasses.replace(request, decoding=decoding, end_tokens=ends)
        logged.append(LoggedRequest(**vars(changed), arrival=arrival))
    return sorted(logged, key=lambda own: own.arrival or 0)


def stretches(requests: Sequence[Request], concurrency: int) -> list[list[Request]]:
    """Laps of consecutive requests. Each starts on an idle server."""
    count = max(1, min(_STRETCHES, len(requests) // (_SHORTEST_STRETCH * concurrency)))
    edges = [len(requests) * part // count for part in range(count + 1)]
    return [list(requests[low:high]) for low, high in itertools.pairwise(edges)]


def answer_on_arrival(
    scheduler: Scheduler, requests: Sequence[LoggedRequest]
) -> Steps[list[TimedAnswer]]:
    """As `answer_in_steps`, but a request's waits count from its arrival. Idle time is skipped."""
    coming, answers = collections.deque(requests), list[TimedAnswer]()
    arrived: dict[Request, float] = {}
    first_tokens: dict[Request, float] = {}
    clock = requests[0].arrival or 0.0

    def is_due(request: LoggedRequest) -> bool:
        if request.arrival is None:
            return scheduler.unfinished < scheduler.concurrency
        return request.arrival <= clock

    while coming or scheduler.unfinished:
        resumed = time.perf_counter()
        if not scheduler.unfinished:
            clock = max(clock, coming[0].arrival or 0.0)
        while coming and is_due(coming[0]):
            request = coming.popleft()
            arrived[request] = clock if request.arrival is None else request.arrival
            scheduler.add(request)
        updates = scheduler.step(_ROUNDS)
        clock += time.perf_counter() - resumed
        for update in updates:
            since = arrived[update.request]
            ttft = first_tokens.setdefault(update.request, clock) - since
            if answer := update.answer:
                whole = clock - since
                answers.append(TimedAnswer(**vars(answer), first_token_seconds=ttft, seconds=whole))
        yield len(answers) / len(requests)
    return sorted(answers, key=lambda answer: answer.request.number)
