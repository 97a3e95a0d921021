"""Throughput, latency and acceptance of a running server, at a fixed number of requests at once."""

import dataclasses
import itertools
import secrets
import time
import warnings
from collections.abc import Sequence

import numpy as np

from specjax.data.endpoint import Endpoint, Reply
from specjax.data.rewriting import reply_tokens
from specjax.data.turns import Turn
from specjax.decode.generation import acceptance_length, generate_many
from specjax.drafters.lookup import Lookup
from specjax.formats.drafter import load_drafter
from specjax.io.documents import Format, Json, understanding
from specjax.io.errors import UserNotice, require
from specjax.io.http import Transient, concurrently
from specjax.io.progress import Progress, silent
from specjax.perf.costs import Step, Timings
from specjax.perf.serving_counters import read_counters
from specjax.settings import Decoding
from specjax.target.card import ModelCard
from specjax.target.loading import Target

FORMAT = Format("specjax-served", 1)
_REFILLS = 4  # Requests for each slot at least, so that the load is mostly at its level.


@dataclasses.dataclass(frozen=True)
class Load:
    """One server at one concurrency. Times are seconds, as the client saw them."""

    drafter: str
    engine: str
    prompt_set: str
    budget: int | None
    concurrency: int
    requests: int
    retries: int  # Their waits count as latency.
    tokens: int
    context: int  # The mean number of tokens in a request's cache.
    seconds: float
    requests_per_second: float
    tokens_per_second: float  # Prefill included.
    latency_median: float
    latency_p95: float
    first_token_median: float
    first_token_p95: float
    seconds_per_token: float  # Of one request, after its first token.
    acceptance_length: float | None  # None if the server shows no counters.
    position_rates: list[float]
    speedup: float | None = None
    own_acceptance_length: float | None = None


def _run(
    endpoint: Endpoint,
    turns: Sequence[Turn],
    decoding: Decoding,
    concurrency: int,
    progress: Progress,
) -> list[tuple[Turn, Reply, int]]:
    """Each reply, timed from its first try, with the tries that failed."""

    def ask(number: int) -> tuple[Turn, Reply, int]:
        starts: list[float] = []

        def attempt() -> Reply:
            starts.append(time.perf_counter())
            # A prompt comes again at each load, and must not find itself in the prefix cache.
            salt = {"cache_salt": secrets.token_hex(8)} if endpoint.takes_tokens else {}
            reply = endpoint.ask(turns[number], decoding, number, **salt)
            if not (reply.first_seconds or reply.count):
                raise Transient("sent an empty answer")
            return reply

        reply = endpoint.server.persist(attempt)
        reply.first_seconds = (reply.first_seconds or reply.seconds) + starts[-1] - starts[0]
        reply.seconds += starts[-1] - starts[0]
        return turns[number], reply, len(starts) - 1

    replies = []
    for reply in concurrently(ask, list(range(len(turns))), concurrency):
        replies.append(reply)
        progress(f"{endpoint.server.url}, {concurrency} at once", len(replies), len(turns))
    return replies


def measure(
    endpoint: Endpoint,
    drafter: str | None,  # Its name in the results. By default "none" or "served".
    turns: Sequence[Turn],
    decoding: Decoding,
    concurrency: int,
    progress: Progress = silent,
) -> Load:
    """Keeps `concurrency` requests in flight until each prompt has been answered equally often."""
    url, passes = endpoint.server.url, -(-_REFILLS * concurrency // len(turns))
    warm_up = dataclasses.replace(decoding, max_new_tokens=min(8, decoding.max_new_tokens))
    _run(
        endpoint,
        [*itertools.islice(itertools.cycle(turns), concurrency)],
        warm_up,
        concurrency,
        silent,
    )
    before, start = read_counters(endpoint.server), time.perf_counter()
    done = _run(endpoint, [*turns] * passes, decoding, concurrency, progress)
    seconds, after = time.perf_counter() - start, read_counters(endpoint.server)

    counts = [reply.count or len(reply_tokens(endpoint, turn, reply)) for turn, reply, _ in done]
    latency, first = np.array([(reply.seconds, reply.first_seconds) for _, reply, _ in done]).T
    tokens, retries = sum(counts), sum(failed for *_, failed in done)
    decoded = max(tokens - len(done), 1)
    seen = after.speculation(before, decoded)
    drafts = seen is not None and seen.budget != 1
    notices = {
        f"{url} shows no acceptance counters at /metrics. SGLang needs --enable-metrics.": not seen,
        f"{url} is drafting, although --drafters calls it none.": drafts and drafter == "none",
        f"{url} is not drafting, although --drafters calls it {drafter}.": (
            seen and not drafts and drafter not in (None, "none")
        ),
        f"{url} had {retries} faults at {concurrency} at once, which its times include.": retries,
        f"{url} is answering others too, which disturbs its times and its counters.": (
            not retries and after.since(before, "generation_tokens_total") > 1.05 * tokens + 16
        ),
    }
    for message in (message for message, applies in notices.items() if applies):
        warnings.warn(message, UserNotice, stacklevel=2)
    return Load(
        drafter=drafter or ("none" if seen and not drafts else "served"),
        engine=after.engine,
        prompt_set="all",
        budget=seen.budget if seen else 1 if drafter == "none" else None,
        concurrency=concurrency,
        requests=len(done),
        retries=retries,
        tokens=tokens,
        context=round((sum(len(turn.prompt) for turn, *_ in done) + tokens / 2) / len(done)),
        seconds=seconds,
        requests_per_second=len(done) / seconds,
        tokens_per_second=tokens / seconds,
        latency_median=float(np.median(latency)),
        latency_p95=float(np.percentile(latency, 95)),
        first_token_median=float(np.median(first)),
        first_token_p95=float(np.percentile(first, 95)),
        seconds_per_token=float((latency - first).sum() / decoded),
        acceptance_length=seen.acceptance_length if seen else 1.0 if drafter == "none" else None,
        position_rates=seen.position_rates if seen else [],
    )


def with_speedups(loads: Sequence[Load], earlier: Sequence[Load] = ()) -> list[Load]:
    """Over the plain server at the same concurrency, which may have been measured `earlier`."""
    plain = {x.concurrency: x.tokens_per_second for x in [*earlier, *loads] if x.drafter == "none"}
    return [
        dataclasses.replace(x, speedup=x.tokens_per_second / plain[x.concurrency])
        if x.concurrency in plain
        else x
        for x in loads
    ]


def falls_short(load: Load) -> bool:
    """Whether the server accepts clearly fewer drafts than our loop does.

    In another precision its text parts from ours, so a tenth fewer is no sign of a fault.
    """
    served, own = load.acceptance_length, load.own_acceptance_length
    return served is not None and own is not None and served - 1 < 0.9 * (own - 1) - 0.02


def own_acceptance(
    target: Target, name: str, budget: int | None, turns: Sequence[Turn], decoding: Decoding
) -> float:
    """Of a drafter as an engine runs it: without lookup, and with every greedy draft verified."""
    drafter = load_drafter(name, target)
    drafter = (drafter.learned or drafter) if isinstance(drafter, Lookup) else drafter
    settings = vars(decoding) | {"min_confidence": 0, "draft_temperature": 0}
    prompts = [turn.prompt.tolist() for turn in turns]
    answers = generate_many(target, drafter, prompts, budget=budget, concurrency=8, **settings)
    return acceptance_length([length for answer in answers for length in answer.round_lengths])


def document(loads: Sequence[Load], target: ModelCard, decoding: Decoding) -> Json:
    """The results, and under "timings" what `specjax plan` reads of them."""
    steps = tuple(
        Step(
            x.drafter,
            x.budget,
            x.concurrency,
            round_ms=1e3 * x.seconds_per_token * x.acceptance_length,
            context=x.context,
            acceptance_length=x.acceptance_length,
        )
        for x in loads
        if x.budget and x.acceptance_length
    )
    engine = next((load.engine for load in loads if load.engine != "unknown"), None)
    return {
        "results": [dataclasses.asdict(load) for load in loads],
        "timings": Timings(steps, engine=engine, target=target.identity.name).to_json(),
        "settings": dataclasses.asdict(decoding),
        **target.provenance(),  # The client's machine.
    }


def read_loads(path: str) -> list[Load]:
    with understanding(path):
        loads = [Load(**row) for row in FORMAT.read(path)["results"]]
    require(any(x.drafter == "none" for x in loads), f"{path} has no row for the drafter none.")
    return loads
