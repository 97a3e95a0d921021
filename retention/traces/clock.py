"""Turns a log's times into microseconds from its start, and refuses to guess their unit."""

import contextlib
import datetime
import math
import re
from typing import Any

import numpy as np

from retention.quantities import LONGEST, SECOND
from retention.settings import Reading, TimeUnit
from specjax.io.errors import UserError, require
from specjax.io.rows import to_float

_PER_SECOND: dict[TimeUnit, int] = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_SUFFIXES: dict[TimeUnit, str] = {
    "s": "s|secs?|seconds",
    "ms": "ms|millis|milliseconds",
    "us": "us|µs|micros|microseconds",
    "ns": "ns|nanos|nanoseconds",
}
_UNIX = (9.4e8, 4.2e9)  # The years 2000 to 2100, in seconds.
_ASK = "Give --time_unit=s, ms, us or ns."


def unit_in_name(column: str) -> TimeUnit | None:
    return next((u for u, ends in _SUFFIXES.items() if re.search(f"_({ends})$", column)), None)


def arrival(value: Any) -> tuple[float, bool]:
    """A time as a number, and whether it was a date (then it is in Unix seconds)."""
    if isinstance(value, str):
        text = value.strip()
        try:
            value = to_float(text)
        except ValueError:
            with contextlib.suppress(ValueError):  # The year comes first, so the order is sure.
                value = datetime.datetime.fromisoformat(text.removesuffix(" UTC").replace("/", "-"))
    if isinstance(value, datetime.datetime):
        return value.replace(tzinfo=value.tzinfo or datetime.UTC).timestamp(), True
    if isinstance(value, bool) or not hasattr(value, "__float__") or not math.isfinite(value):
        raise ValueError(f"the time should be a finite number or an ISO date; got {value!r:.40}")
    return float(value), False


def choose_unit(
    name: str, times: np.ndarray, stated: TimeUnit | None, whole: bool, reading: Reading
) -> TimeUnit:
    """`stated` is what the format or the column's name says; `whole`, that it has no fractions."""
    if reading.time_unit:
        return reading.time_unit
    first = times.min()
    unix = next((u for u, n in _PER_SECOND.items() if _UNIX[0] <= first / n <= _UNIX[1]), None)
    if unix and stated and unix != stated:
        raise UserError(
            f"{name}: the time unit is ambiguous. The format's is {stated}, but {first:.0f} looks "
            f"like Unix time in {unix}. {_ASK}"
        )
    if whole and not unix and (times % 1).any():
        raise UserError(
            f"{name}: the time unit is ambiguous. The format counts whole {stated}, but these "
            f"times have fractions, as seconds would. {_ASK}"
        )
    if unit := unix or stated:
        return unit
    raise UserError(
        f"{name}: the time unit is ambiguous. Times run from {first:g} to {times.max():g}, which "
        f"may be seconds or milliseconds. {_ASK}"
    )


def from_origin(
    name: str, times: np.ndarray, unit: TimeUnit, reading: Reading
) -> tuple[np.ndarray, str]:
    """Microseconds [R] from the origin, and the origin in words."""
    scaled = np.rint(times / 1000 if unit == "ns" else times * (SECOND // _PER_SECOND[unit]))
    first = scaled.min()
    unix = _UNIX[0] <= first / SECOND <= _UNIX[1]
    origin = "time zero"
    if reading.origin == "first" or (unix and reading.origin is None):
        scaled -= first
        origin = "the first arrival"
        if unix:
            start = datetime.datetime.fromtimestamp(first / SECOND, datetime.UTC)
            origin += f", {start:%Y-%m-%d %H:%M:%S} UTC"
    require(
        scaled.max() <= LONGEST,
        f"{name} runs from {times.min():.0f} to {times.max():.0f} {unit}, over eight years from "
        "its origin. Check for a stray time, or give --time_unit or --origin=first.",
    )
    return scaled.astype(np.int64), origin
