"""Prometheus metrics, under vLLM's names so that its dashboards read them."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram

from specjax.decode.requests import Answer, Update
from specjax.decode.scheduler import Scheduler

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_GAUGES = {
    "num_requests_running": "Answers in the batch.",
    "num_requests_waiting": "Answers that wait for a row.",
    "kv_cache_usage_perc": "The share of pages that running answers hold, from 0 to 1.",
}
_COUNTERS = {
    "prompt_tokens": "Tokens of prompts, cached or not.",
    "prefix_cache_queries": "Tokens of prompts that were looked up.",
    "prefix_cache_hits": "Tokens of prompts that were found cached.",
    "num_preemptions": "Answers that went back to the queue for lack of pages.",
    "generation_tokens": "Tokens of answers.",
    "spec_decode_num_drafts": "Rounds that verified a draft.",
    "spec_decode_num_draft_tokens": "Drafts that were verified.",
    "spec_decode_num_accepted_tokens": "Drafts that were accepted and sent.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": ("TTFT, with the time in the queue.", _SECONDS),
    "inter_token_latency_seconds": ("Time between pieces of an answer.", _SECONDS),
    "request_time_per_output_token_seconds": ("TPOT of each answer.", _SECONDS),
    "request_decode_time_seconds": ("From the first token to the last.", _SECONDS),
    "e2e_request_latency_seconds": ("From arrival to the last token.", _SECONDS),
    "request_prompt_tokens": ("Lengths of prompts.", _TOKENS),
    "request_generation_tokens": ("Lengths of answers.", _TOKENS),
}


@dataclasses.dataclass
class Timer:
    """When one request's tokens came."""

    arrival: float = dataclasses.field(default_factory=time.monotonic)
    first: float = 0.0
    latest: float = 0.0
    tokens: int = 0


class Metrics:
    def __init__(self, model: str) -> None:
        self._registry, self._model = prometheus_client.CollectorRegistry(), model
        prometheus_client.ProcessCollector(registry=self._registry)
        self._gauges = {n: self._new(Gauge, n, about) for n, about in _GAUGES.items()}
        self._counters = {n: self._new(Counter, n, about) for n, about in _COUNTERS.items()}
        self._histograms = {
            name: self._new(Histogram, name, about, buckets=buckets)
            for name, (about, buckets) in _HISTOGRAMS.items()
        }
        self._finished = self._family(Counter, "request_success", "Answers.", "finished_reason")
        self._by_position = self._family(
            Counter, "spec_decode_num_accepted_tokens_per_pos", "Accepted drafts.", "position"
        )

    def _family(self, kind: Any, name: str, about: str, *labels: str, **options: Any) -> Any:
        labels = ("model_name", "engine", *labels)
        return kind(f"vllm:{name}", about, labels, registry=self._registry, **options)

    def _new(self, kind: Any, name: str, about: str, **options: Any) -> Any:
        return self._family(kind, name, about, **options).labels(self._model, 0)

    def page(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def show_budget(self, budget: int) -> None:
        """Readers tell the budget from the positions that are listed."""
        for position in range(budget - 1):
            self._by_position.labels(self._model, 0, position)

    def show_load(self, schedulers: Sequence[Scheduler]) -> None:
        waiting = sum(scheduler.waiting for scheduler in schedulers)
        unfinished = sum(scheduler.unfinished for scheduler in schedulers)
        self._gauges["num_requests_running"].set(unfinished - waiting)
        self._gauges["num_requests_waiting"].set(waiting)
        self._gauges["kv_cache_usage_perc"].set(schedulers[-1].rows.usage)

    def count(self, update: Update, timer: Timer) -> None:
        now, new = time.monotonic(), len(update.token_ids) - timer.tokens
        if new > 0:
            if timer.tokens:
                self._histograms["inter_token_latency_seconds"].observe(now - timer.latest)
            else:
                timer.first = now
                self._histograms["time_to_first_token_seconds"].observe(now - timer.arrival)
                self._counters["prompt_tokens"].inc(len(update.request.prompt))
            timer.latest, timer.tokens = now, len(update.token_ids)
            self._counters["generation_tokens"].inc(new)
        if update.answer:
            self._finished.labels(self._model, 0, update.answer.finish_reason).inc()
            if update.token_ids:
                self._count_answer(update.answer, timer)
                self._count_drafts(update.answer)

    def _count_answer(self, answer: Answer, timer: Timer) -> None:
        self._counters["prefix_cache_queries"].inc(len(answer.request.prompt))
        self._counters["prefix_cache_hits"].inc(answer.cached_tokens)
        self._counters["num_preemptions"].inc(answer.preemptions)
        decoding = timer.latest - timer.first
        observed = {
            "e2e_request_latency_seconds": timer.latest - timer.arrival,
            "request_decode_time_seconds": decoding,
            "request_prompt_tokens": len(answer.request.prompt),
            "request_generation_tokens": timer.tokens,
        }
        if timer.tokens > 1:
            observed["request_time_per_output_token_seconds"] = decoding / (timer.tokens - 1)
        for name, value in observed.items():
            self._histograms[name].observe(value)

    def _count_drafts(self, answer: Answer) -> None:
        drafted = [width - 1 for width in answer.round_widths if width > 1]
        accepted = [length - 1 for length in answer.round_lengths]
        self._counters["spec_decode_num_drafts"].inc(len(drafted))
        self._counters["spec_decode_num_draft_tokens"].inc(sum(drafted))
        self._counters["spec_decode_num_accepted_tokens"].inc(sum(accepted))
        for position in range(max(accepted, default=0)):
            reached = sum(count > position for count in accepted)
            self._by_position.labels(self._model, 0, position).inc(reached)
