"""Time to first token (TTFT) under a replay's hits, from a measured prefill curve.

The curve is T(n) = a + b n + c n², the last term being attention's. A request of n tokens, of which
h are cached, takes T(n) - T(h) + a. It waits for no other request.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from retention.simulate.outcome import Outcome
from retention.traces.trace import Trace
from specjax.io.errors import UserError, require
from specjax.io.files import PathLike, open_packed
from specjax.io.rows import column_name, to_float
from specjax.io.tables import Reader, RowStream

_TOKENS = ("prompt_tokens", "input_tokens", "input_length", "tokens")
_SECONDS = {"ttft_s": 1.0, "ttft_ms": 1e-3}  # A column, and the seconds in its unit.
_SHAPE = "Give rows of prompt_tokens and ttft_ms (or ttft_s), measured with an empty cache."
_NOISE = 0.2  # The share by which a longer prompt may be measured faster than a shorter one.


class Ttft(NamedTuple):
    """In seconds."""

    mean: float
    p50: float
    p90: float
    p99: float


@dataclasses.dataclass(frozen=True)
class PrefillCurve:
    coefficients: tuple[float, ...]  # a, b and c
    longest: float  # The most tokens that were measured.
    misfit: float  # The largest error in a measured time, as a share of it.

    @classmethod
    def read(cls, path: PathLike) -> "PrefillCurve":
        """Fits a table of measurements by least squares in the relative error."""
        from scipy.optimize import nnls

        tokens, seconds = np.reshape(list(_measurements(path)), (-1, 2)).T
        require(len(set(tokens)) >= 3, f"{path} needs three or more lengths of prompt. {_SHAPE}")
        _require_rising(path, tokens, seconds)
        powers, longest = np.arange(3), float(tokens.max())
        terms = (tokens[:, None] / longest) ** powers / seconds[:, None]
        scaled, _ = nnls(terms, np.ones(len(tokens)))
        misfit = float(np.abs(terms @ scaled - 1).max())
        return cls(tuple((scaled / longest**powers).tolist()), longest, misfit)

    def ttft(self, window: Trace, outcome: Outcome | None, worth: np.ndarray | float = 1) -> Ttft:
        """With no `outcome`, with no cache. Each request's hits save `worth` of their prefill."""
        fixed, linear, quadratic = self.coefficients
        prompts = prompt_tokens(window).astype(float)
        cached = cached_tokens(window, outcome).astype(float) if outcome else np.zeros_like(prompts)
        whole, saved = (linear * tokens + quadratic * tokens**2 for tokens in (prompts, cached))
        seconds = fixed + whole - worth * saved
        return Ttft(float(seconds.mean()), *np.percentile(seconds, [50, 90, 99]).tolist())

    def assumptions(self, window: Trace) -> list[str]:
        found = [
            "TTFT is prefill alone, with no queueing, on a curve within "
            f"{max(self.misfit, 0.01):.0%} of your measurements."
        ]
        if longer := (prompt_tokens(window) > self.longest).mean():
            found.append(
                f"The curve is extrapolated for the {longer:.1%} of prompts that have over "
                f"{self.longest:,.0f} tokens."
            )
        return found


def curve_for(path: PathLike | None, trace: Trace) -> PrefillCurve | None:
    """What --prefill_curve names, if anything."""
    if path is None:
        return None
    require(
        counts_tokens(trace),
        "--prefill_curve needs blocks that all hold a known number of tokens. Give --block_size.",
    )
    return PrefillCurve.read(path)


def counts_tokens(trace: Trace) -> bool:
    """Whether hits can be put in tokens. RAGPulse's blocks differ in size."""
    is_even = trace.source.format != "ragpulse" and not len(trace.sizes.per_block)
    return trace.source.block_size is not None and is_even


def prompt_tokens(window: Trace) -> np.ndarray:
    """Of each request that counts. Where the log does not say, its blocks and one token more."""
    logged = window.tokens("prompt_tokens")
    blocks = np.diff(window.offsets) * (window.source.block_size or 0)
    return np.where(logged > 0, logged, blocks + 1)[window.first :]


def cached_tokens(window: Trace, outcome: Outcome) -> np.ndarray:
    """An engine computes at least a prompt's last token, and so the block that holds it."""
    size = window.source.block_size or 1
    return size * np.minimum(outcome.request_hits, (prompt_tokens(window) - 1) // size)


def token_hit_rate(window: Trace, outcome: Outcome) -> float:
    """Cached tokens over prompt tokens, which is what engines' own counters give."""
    return float(cached_tokens(window, outcome).sum() / prompt_tokens(window).sum())


def _require_rising(path: PathLike, tokens: np.ndarray, seconds: np.ndarray) -> None:
    """The fit cannot fall, so it would turn such a table into a curve on which hits save little."""
    lengths = np.unique(tokens)
    times = np.array([np.median(seconds[tokens == length]) for length in lengths])
    falls = times < (1 - _NOISE) * np.maximum.accumulate(times)
    falls[-1] |= times[-1] <= times[0]
    if falls.any():
        longer = falls.argmax()
        shorter = times[:longer].argmax()
        raise UserError(
            f"In {path}, TTFT does not rise with the prompt: {1e3 * times[shorter]:g} ms for "
            f"{lengths[shorter]:,.0f} tokens, and {1e3 * times[longer]:g} ms for "
            f"{lengths[longer]:,.0f}. Measure a warmed-up engine, with no cache hits."
        )


def _measurements(path: PathLike) -> Iterator[tuple[float, float]]:
    def refuse(line: int, problem: str, unfinished: bool = False) -> None:
        raise UserError(f"{path}, line {line}: {problem}. {_SHAPE}")

    reader = Reader(
        is_main=lambda column: column in _TOKENS,
        is_many=lambda *_: True,
        no_header=f"no header names the prompts' tokens. {_SHAPE}",
        on_bad=refuse,
    )
    with open_packed(path) as file:
        for line, row in RowStream(file.decompressed(), reader):
            try:
                yield _measurement({column_name(key): value for key, value in row.items()})
            except (TypeError, ValueError, ArithmeticError) as error:
                refuse(line, str(error))


def _measurement(row: dict[str, Any]) -> tuple[float, float]:
    def positive(column: str) -> float:
        if not 0 < (value := to_float(row[column])) < math.inf:
            raise ValueError(f"{column} should be more than zero; got {value}")
        return value

    if row.keys() >= {"total_input_tokens", "completed", "mean_ttft_ms"}:  # An engine's benchmark.
        mean_tokens = positive("total_input_tokens") / positive("completed")
        return mean_tokens, positive("mean_ttft_ms") / 1e3
    for tokens, time in itertools.product(_TOKENS, _SECONDS):
        if tokens in row and time in row:
            return positive(tokens), positive(time) * _SECONDS[time]
    raise ValueError("the tokens or the time is missing")
