"""Evaluations whose speeds are given, not timed."""

import numpy as np

from specjax.perf.results import EvaluationRow, Percentiles
from specjax.perf.timing import speedup


def row(drafter, speedups, concurrency=1, prompt_set="all"):
    """`speedups` has one for each lap, whose 100 tokens take plain decoding a second."""
    laps, plain = (
        np.array([(100, 1 / own) for own in each]) for each in (speedups, [1] * len(speedups))
    )
    ratio, interval = speedup(laps, plain)
    return EvaluationRow(
        drafter=drafter,
        prompt_set=prompt_set,
        budget=1 if drafter == "none" else 8,
        concurrency=concurrency,
        prompts=len(laps),
        tokens=100 * len(laps),
        acceptance_length=ratio,
        tokens_per_second=100 * ratio,
        speedup=ratio,
        speedup_interval=interval,
        first_token_percentiles=Percentiles(0.05, 0.09),
        per_token_percentiles=Percentiles(0.01 / ratio, 0.02 / ratio),
        laps=laps,
        same_as_plain=len(laps),
        largest_margin=None,
        predicted_tokens_per_second=100 * ratio,
        first_token_seconds=0.05,
        seconds_per_token=0.01 / ratio,
        draft_ms=1,
        verify_ms=9,
        other_ms=0,
    )
