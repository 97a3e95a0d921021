"""Weka's format, in which a row is a session with a clock of its own, and perhaps ids of its own.

A subagent's requests are timed from its own start in older files, and from the session's in newer
ones. No key says which.
"""

import array
import enum
from collections.abc import Iterator, Sequence

import numpy as np

from retention.quantities import LONGEST, SECOND, duration
from retention.traces.ids import salt_of
from retention.traces.rows import Row
from specjax.io.errors import require

_ROUNDING_SECONDS = 1e-3
_ENDINGS = {"stop_reason": "stop", "prompt_tokens": "in", "output_tokens": "out"}


class Clock(enum.IntEnum):
    """What a session shows of how its subagents are timed."""

    NO_MATTER = 0  # It has none, or they start at zero.
    RESTARTS = 1  # A request would otherwise come before its subagent.
    SHARED = 2  # Every subagent's first request has the subagent's own time.
    UNCLEAR = 3


def salts_of(scopes: Sequence[str]) -> np.ndarray:
    return np.array([salt_of(scope) for scope in scopes], np.uint64)


def requests_of(session: Row) -> list[Row]:
    """Each keeps its own `t`. Where clocks restart, `subagent_start` is to be added."""
    leads: list[float] = []  # For each subagent, from its own time to that of its first request.

    def walk(entries: list[Row], start: float, kind: str) -> Iterator[Row]:
        for entry in entries:
            if entry.get("type") != "subagent":
                timed = {"t": float(entry["t"]), "subagent_start": start, "type": kind}
                ending = {ours: entry.get(theirs) for ours, theirs in _ENDINGS.items()}
                yield ending | entry | timed
                continue
            began = float(entry["t"])
            if entry["requests"] and began > _ROUNDING_SECONDS:
                leads.append(min(float(inner["t"]) for inner in entry["requests"]) - began)
            yield from walk(entry["requests"], start + began, "subagent")

    requests = list(walk(session["requests"], 0.0, "main"))
    if not leads:
        clock = Clock.NO_MATTER
    elif min(leads) < -_ROUNDING_SECONDS:
        clock = Clock.RESTARTS
    else:
        clock = Clock.SHARED if max(leads) <= _ROUNDING_SECONDS else Clock.UNCLEAR
    shared = {key: session.get(key) for key in ("block_size", "hash_id_scope")}
    return [request | shared | {"subagent_clock": clock} for request in requests]


class Sessions:
    """For each request [R], what its session says of its time and its ids."""

    def __init__(self) -> None:
        self._rows, self._starts = array.array("q"), array.array("d")
        self._clocks, self._global = array.array("b"), array.array("b")

    def add(self, request: Row, row: int) -> None:
        self._rows.append(row)
        self._starts.append(request["subagent_start"])
        self._clocks.append(request["subagent_clock"])
        self._global.append(request["hash_id_scope"] == "global")

    def _unclear_restarts(self) -> bool:
        """A session that could be read both ways is read as the others of its log must be."""
        return Clock.RESTARTS in self._clocks and Clock.SHARED not in self._clocks

    def subagent_starts(self) -> np.ndarray:
        """What to add to the requests' own times [R], to have them on their session's clock."""
        restarting = [Clock.RESTARTS, *([Clock.UNCLEAR] if self._unclear_restarts() else [])]
        return np.where(np.isin(self._clocks, restarting), self._starts, 0.0)

    def on_one_clock(
        self, times: np.ndarray, gap: float | None
    ) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """The times [R] on the log's clock, the salts [R] of the ids, and what was assumed."""
        sessions = np.unique(self._rows, return_inverse=True)[1]
        count = sessions.max() + 1
        salts = salts_of([f"session {number}" for number in range(count)])[sessions]
        salts[np.asarray(self._global, bool)] = 0
        starts, how = _starts(times, sessions, gap)
        notes = []
        if count > 1:
            notes.append(
                f"The {count} sessions share no clock, so their start times are invented: they "
                f"{how}. Memory and every comparison with LRU rest on that, so try other values "
                "of --session_gap."
            )
        if Clock.UNCLEAR in self._clocks:
            origin = "their own" if self._unclear_restarts() else "the session's"
            notes.append(f"Where a session does not show it, subagents count from {origin} start.")
        return times + starts[sessions], salts, notes


def _starts(times: np.ndarray, sessions: np.ndarray, gap: float | None) -> tuple[np.ndarray, str]:
    """When each session starts, and that in words.

    By default the starts are spread so that every session ends within the longest one's time:
    nothing is cut, and each window gets its share of the traffic.
    """
    lengths = np.zeros(sessions.max() + 1, np.int64)
    np.maximum.at(lengths, sessions, times)
    order = np.arange(len(lengths))
    if gap is None:
        starts = order / len(lengths) * (lengths.max() - lengths)
        how = f"are spread over the longest one's {duration(lengths.max() / SECOND)}"
    else:
        starts, how = order * gap * SECOND, f"start {duration(gap)} apart"
    require((starts + lengths).max() <= LONGEST, "--session_gap spreads the log over eight years.")
    return starts.astype(np.int64), how
