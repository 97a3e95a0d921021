"""Learns a grouping from a training window, and gives every lookup of any window its group."""

import dataclasses
import warnings

import numpy as np

from retention.compiling import compiled
from retention.groupings import Grouping
from retention.quantities import DAY, HOUR, microseconds
from retention.settings import Kind
from retention.traces.trace import Label, Trace
from specjax.io.errors import UserError, UserNotice

_FAMILIES = 8
_VALUES = 16


def learn(
    kind: Kind, window: Trace, *, label: str | None = None, forget_after: float | None = None
) -> Grouping:
    grouping = Grouping.of(kind)
    if kind in ("group", "group_depth"):
        families = commonest(_second_keys(window)[1], _FAMILIES)
        return dataclasses.replace(grouping, families=tuple(families))
    if kind == "label":
        label = label or next(iter(window.labels), "")
        codes, values = _label(window, label)
        common = tuple(values[code] for code in commonest(codes, _VALUES))
        return dataclasses.replace(grouping, label=label, values=common)
    if kind == "history":
        idle = DAY if window.horizon > DAY else HOUR
        idle = idle if forget_after is None else microseconds(forget_after, "--forget_after")
        return dataclasses.replace(grouping, forget_after=idle)
    return grouping


def assign(grouping: Grouping, window: Trace) -> np.ndarray:
    """The group [M] in which each lookup asks to write its block. History starts empty."""
    groups = np.zeros(len(window.blocks), np.uint16)
    if len(grouping) == 1:
        return groups
    values = range(grouping.edges[-1] + 1 if grouping.edges else 1)
    levels = [grouping.level(value) for value in values]
    table = [[grouping.group(row, level) for level in levels] for row in range(grouping.rows)]
    tracked = len(window.keys) if grouping.kind == "history" else 0
    _assign(
        window.times,
        window.offsets,
        window.blocks,
        _rows(grouping, window),
        np.array(table, np.uint16),
        grouping.forget_after,
        np.zeros((tracked, 2), np.int32),
        groups,
    )
    return groups


def warn_of_strangers(grouping: Grouping, window: Trace) -> None:
    """Says so if a saved grouping's families or label values never occur in `window`."""
    if grouping.rows > 1 and (_rows(grouping, window) == grouping.rows - 1).all():
        what = "families" if grouping.families else f"values of {grouping.label}"
        warnings.warn(
            f"None of the profile's {what} occurs in {window.source.name}, so every request gets "
            "the timeouts for the others.",
            UserNotice,
            stacklevel=2,
        )


@compiled
def _assign(
    times: np.ndarray,
    offsets: np.ndarray,
    blocks: np.ndarray,
    rows: np.ndarray,  # [R]
    table: np.ndarray,  # [rows, depths or counts]; the last column stands for all larger ones
    forget_after: int,
    history: np.ndarray,  # [N,2]: a block's count and its latest request. Empty to use depth.
    groups: np.ndarray,
) -> None:
    for request in range(len(times)):
        for lookup in range(offsets[request], offsets[request + 1]):
            if len(history):
                block = blocks[lookup]
                idle = times[request] - times[history[block, 1]]
                value = history[block, 0] if idle <= forget_after else 0
                history[block, 0], history[block, 1] = value + 1, request
            else:
                value = lookup - offsets[request] + 1
            groups[lookup] = table[rows[request], min(value, table.shape[1] - 1)]


def _rows(grouping: Grouping, window: Trace) -> np.ndarray:
    rows = np.full(len(window.times), grouping.rows - 1, np.int32)
    if grouping.families:
        requests, keys = _second_keys(window)
        for row, key in enumerate(grouping.families):
            rows[requests[keys == np.uint64(key)]] = row
    if grouping.values:
        codes, values = _label(window, grouping.label)
        known = {value: row for row, value in enumerate(grouping.values)}
        rows = np.array([known.get(value, len(known)) for value in values], np.int32)[codes]
    return rows


def _second_keys(window: Trace) -> tuple[np.ndarray, np.ndarray]:
    """The requests that have a second block, and that block's key."""
    requests = np.flatnonzero(np.diff(window.offsets) >= 2)
    return requests, window.keys[window.blocks[window.offsets[requests] + 1]]


def commonest(items: np.ndarray, limit: int) -> list[int]:
    """By count, descending, and then by value, ascending."""
    values, counts = np.unique(items, return_counts=True)
    return values[np.argsort(-counts, kind="stable")[:limit]].tolist()


def _label(window: Trace, name: str) -> Label:
    if name not in window.labels:
        raise UserError(
            f"{window.source.name} has no label {name or 'to group by'}. "
            "Name its column with --label."
        )
    return window.labels[name]
