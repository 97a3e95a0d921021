"""Throughput, latency and acceptance length of a running server, at one concurrency."""

import dataclasses
import math
import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from specjax.data.endpoint import Endpoint
from specjax.data.endpoint_reply import Reply
from specjax.data.rewriting import reply_tokens
from specjax.data.turns import Turn
from specjax.io.http import Transient, concurrently
from specjax.io.progress import Progress, silent
from specjax.perf.costs import PLAIN
from specjax.perf.serving_counters import NO_DRAFTS, Acceptance, read_counters
from specjax.perf.serving_results import ServedLoad
from specjax.settings import Decoding

_REFILLS = 4  # Requests for each unit of concurrency at least, so that the load is mostly level.
_WARM_UP_TOKENS = 8


class _Exchange(NamedTuple):
    turn: Turn
    reply: Reply  # Timed from the first try.
    failed_tries: int


def _run(
    endpoint: Endpoint,
    turns: Sequence[Turn],
    decoding: Decoding,
    concurrency: int,
    progress: Progress,
    prefix_cache: bool,
) -> list[_Exchange]:
    def ask(number: int) -> _Exchange:
        starts: list[float] = []

        def attempt() -> Reply:
            starts.append(time.perf_counter())
            reply = endpoint.ask(turns[number], decoding, number, uncached=not prefix_cache)
            has_output = reply.first_token_seconds or reply.completion_tokens
            if not has_output and reply.finish != "filtered":
                raise Transient("sent an empty answer")
            return reply

        reply = endpoint.server.persist(attempt)
        lost = starts[-1] - starts[0]
        reply.first_token_seconds = (reply.first_token_seconds or reply.seconds) + lost
        reply.seconds += lost
        return _Exchange(turns[number], reply, len(starts) - 1)

    done = []
    for exchange in concurrently(ask, list(range(len(turns))), concurrency):
        done.append(exchange)
        progress(f"{endpoint.server.url}, concurrency {concurrency}", len(done), len(turns))
    return done


def _newly_salted(turns: Sequence[Turn], endpoint: Endpoint) -> list[Turn]:
    """They share prefixes as their own salts allow, and find nothing of an earlier run cached."""
    if not endpoint.dialect.takes_salt:
        endpoint.notice("takes no cache_salt, so a prompt that it has seen before seems quicker.")
        return list(turns)
    new = secrets.token_hex(8)
    return [
        turn._replace(
            settings=dataclasses.replace(turn.settings, cache_salt=new + turn.settings.cache_scope)
        )
        for turn in turns
    ]


def throughput_margin(tokens: np.ndarray, seconds: np.ndarray) -> float | None:
    """Half the 95% interval of Σ tokens / Σ seconds [requests], as a share of that ratio.

    At a fixed concurrency, throughput is in proportion to the ratio. The interval is the delta
    method's, which unlike a bootstrap can be joined with that of a run of another day.
    """
    count = len(tokens)
    if count < 3 or not tokens.sum():
        return None
    residuals = tokens / tokens.mean() - seconds / seconds.mean()
    return float(scipy.special.stdtrit(count - 1, 0.975) * residuals.std(ddof=1) / math.sqrt(count))


def _check_label(endpoint: Endpoint, drafter: str | None, seen: Acceptance | None) -> None:
    if seen is None:
        endpoint.notice(
            "shows no acceptance counters at /metrics. SGLang needs --enable-metrics, and "
            "llama.cpp a recent build and --metrics."
        )
    elif seen.budget != 1 and drafter == PLAIN:
        endpoint.notice("is drafting, although --drafters calls it none.")
    elif seen.budget == 1 and drafter not in (None, PLAIN):
        endpoint.notice(f"is not drafting, although --drafters calls it {drafter}.")


def _check_replies(
    endpoint: Endpoint, done: Sequence[_Exchange], concurrency: int, prefix_cache: bool
) -> None:
    if retries := sum(exchange.failed_tries for exchange in done):
        endpoint.notice(
            f"had {retries} faults at concurrency {concurrency}, which its times include."
        )
    for _, reply, _ in done:
        if reply.cached_tokens and not prefix_cache:
            endpoint.notice("found prompts in its prefix cache, which shortens its TTFT.")
        if reply.finish == "filtered":
            reason = endpoint.server.quote(reply.finish_reason)
            endpoint.notice(f"ended answers for the reason {reason}. Its times include them.")


def measure_load(
    endpoint: Endpoint,
    drafter: str | None,  # Its name in the results. By default "none" or "served".
    turns: Sequence[Turn],
    decoding: Decoding,
    concurrency: int,
    progress: Progress = silent,
    prefix_cache: bool = False,
) -> ServedLoad:
    """Keeps `concurrency` requests in flight until each prompt has been answered equally often.

    A prompt comes again at each load, and must not find itself in the prefix cache. With
    `prefix_cache` only those of the warm-up do, which leaves the system prompt there for the rest.
    """
    repeats = math.ceil(_REFILLS * concurrency / len(turns))
    asked = [
        turn
        for _ in range(repeats)
        for turn in (_newly_salted(turns, endpoint) if prefix_cache else turns)
    ]
    briefly = dataclasses.replace(
        decoding, max_new_tokens=min(_WARM_UP_TOKENS, decoding.max_new_tokens)
    )
    _run(endpoint, asked[:concurrency], briefly, concurrency, silent, prefix_cache)

    before, start = read_counters(endpoint.server), time.perf_counter()
    done = _run(endpoint, asked, decoding, concurrency, progress, prefix_cache)
    seconds, after = time.perf_counter() - start, read_counters(endpoint.server)

    lengths = np.array(
        [
            reply.completion_tokens or len(reply_tokens(endpoint, turn, reply))
            for turn, reply, _ in done
        ]
    )
    latency = np.array([exchange.reply.seconds for exchange in done])
    ttft = np.array([exchange.reply.first_token_seconds for exchange in done])
    prompt_tokens = float(np.mean([len(turn.prompt) for turn in turns]))
    tokens, retries = int(lengths.sum()), sum(exchange.failed_tries for exchange in done)
    decoded = max(tokens - len(done), 1)  # Prefill gives each request its first token.
    seen = after.speculation(before, decoded)
    _check_label(endpoint, drafter, seen)
    _check_replies(endpoint, done, concurrency, prefix_cache)
    if not retries and after.generated(before) > 1.05 * tokens + 16:
        endpoint.notice("is answering others too, which disturbs its times and its counters.")
    if seen is None and drafter == PLAIN:
        seen = NO_DRAFTS
    return ServedLoad(
        drafter=drafter or (PLAIN if seen and seen.budget == 1 else "served"),
        engine=after.engine,
        prompt_set="all",
        budget=seen.budget if seen else None,
        concurrency=concurrency,
        requests=len(done),
        retries=retries,
        tokens=tokens,
        context=round(prompt_tokens + lengths.mean() / 2),
        seconds=seconds,
        requests_per_second=len(done) / seconds,
        tokens_per_second=tokens / seconds,
        latency_median=float(np.median(latency)),
        latency_p95=float(np.percentile(latency, 95)),
        first_token_median=float(np.median(ttft)),
        first_token_p95=float(np.percentile(ttft, 95)),
        seconds_per_token=float((latency - ttft).sum() / decoded),
        acceptance_length=seen.acceptance_length if seen else None,
        position_rates=seen.position_rates if seen else [],
        tokens_per_second_margin=throughput_margin(lengths, latency),
        prompt_tokens=prompt_tokens,
    )
