"""Assembles a `Trace` from requests in any order."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from retention.quantities import Number, microseconds
from retention.settings import Reading
from retention.traces.cells import given_ids
from retention.traces.ids import key_of
from retention.traces.trace import Label, Source, Trace, Weights
from retention.traces.trie import number_blocks
from specjax.io.errors import UserError, require
from specjax.io.keywords import checked


def assemble(
    times: np.ndarray,  # [R] microseconds
    offsets: np.ndarray,  # [R+1]
    ids: np.ndarray,  # [M] uint64; overwritten
    *,
    salts: np.ndarray,  # [R] uint64
    content: bool,
    labels: Mapping[str, Label],
    tokens: np.ndarray | None = None,  # [M], where blocks differ in size
    place: Callable[[int], str],
    source: Source,
) -> Trace:
    require(len(times) > 0, f"{source.name} is empty: it holds no requests.")
    blocks, keys = number_blocks(ids, offsets, salts, content, place)
    sizes = Weights()
    if tokens is not None:
        sizes = Weights(np.empty(len(keys), np.int32), source.block_size or int(tokens.max()))
        sizes.per_block[blocks] = tokens
    if (times[1:] < times[:-1]).any():
        order = np.argsort(times, kind="stable")
        blocks = _gather(blocks, offsets, order)
        times, offsets = times[order], np.append(0, np.cumsum(np.diff(offsets)[order]))
        labels = {name: Label(codes[order], values) for name, (codes, values) in labels.items()}
    return Trace(times, offsets, blocks, keys, int(times[-1]), labels, sizes, sizes, source)


def _gather(blocks: np.ndarray, offsets: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The blocks of the requests in `order`, copied a run of consecutive requests at a time."""
    breaks = np.flatnonzero(np.diff(order) != 1) + 1
    starts = offsets[order[np.append(0, breaks)]]
    ends = offsets[order[np.append(breaks, len(order)) - 1] + 1]
    gathered, filled = np.empty_like(blocks), 0
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        gathered[filled : filled + end - start] = blocks[start:end]
        filled += end - start
    return gathered


def depths(trace: Trace) -> np.ndarray:
    """Each block's position in its requests [N], from 0."""
    positions = np.arange(len(trace.blocks), dtype=np.int32)
    positions -= np.repeat(trace.offsets[:-1].astype(np.int32), np.diff(trace.offsets))
    found = np.zeros(len(trace.keys), np.int32)
    found[trace.blocks] = positions
    return found


def in_users_units(trace: Trace, reading: Reading) -> Trace:
    """Adds the bytes in a block and the reward for depth, where `reading` asks for them."""
    from retention.memory import token_bytes

    def block_size(flag: str) -> int:
        if trace.source.block_size is None:
            raise UserError(
                f"{flag} needs the tokens in a block, which the log does not give. "
                "Give --block_size."
            )
        return trace.source.block_size

    block_bytes = reading.block_bytes or trace.source.block_bytes
    if reading.model is not None and reading.block_bytes is None:
        block_bytes = block_size("--model") * token_bytes(reading.model, reading.kv_bits or 16)
    if reading.reward == "depth":  # Attention's share of prefill grows linearly with position.
        unit = max(1, round(reading.reward_doubling / block_size("--reward=depth")))
        trace = dataclasses.replace(trace, rewards=Weights(depths(trace) + unit, unit))
    source = dataclasses.replace(trace.source, block_bytes=block_bytes)
    return dataclasses.replace(trace, source=source)


def _times_and_keys(requests: Any) -> tuple[list[int], list[list[int]]]:
    times, keys = [], []
    try:
        for time, ids in requests:
            times.append(microseconds(time, "An arrival time"))
            keys.append([*map(key_of, given_ids(ids))])
    except UserError:
        raise
    except (TypeError, ValueError) as error:
        raise UserError(
            f"Request {len(keys) + 1} should be a pair of a time and a list of block ids ({error})."
        ) from None
    return times, keys


def _label(name: str, values: Any, count: int) -> Label:
    is_list = isinstance(values, Iterable) and not isinstance(values, str)
    column = list(values) if is_list else [values]
    require(len(column) == count, f"The label {name} needs one value for each request.")
    distinct, codes = np.unique(np.array(column, str), return_inverse=True)
    return Label(codes.astype(np.int32), tuple(distinct.tolist()))


@checked
def make_trace(
    requests: "Iterable[tuple[Number, Iterable[Any]]]",
    *,
    horizon: "Number | None" = None,
    content: bool = False,
    labels: Mapping[str, Iterable[str]] | None = None,
    block_size: int | None = None,
) -> Trace:
    """A trace from pairs of an arrival time, in seconds, and the ids of the request's full blocks.

    Args:
        horizon: When storage stops being charged. By default, at the last arrival.
        content: Whether ids hash their block alone, rather than the whole prefix.
        labels: For each label, such as "tenant", its value in every request.
        block_size: Tokens in a block.
    """
    require(block_size is None or block_size > 0, "block_size should be more than zero.")
    times, keys = _times_and_keys(requests)
    trace = assemble(
        np.array(times, np.int64),
        np.cumsum([0, *map(len, keys)]),
        np.fromiter(itertools.chain.from_iterable(keys), np.uint64),
        salts=np.zeros(len(times), np.uint64),
        content=content,
        labels={name: _label(name, own, len(times)) for name, own in (labels or {}).items()},
        place=lambda request: f"request {request + 1}",
        source=Source(block_size=block_size),
    )
    end = trace.horizon if horizon is None else microseconds(horizon, "horizon")
    require(end >= trace.horizon, "The horizon lies before the last arrival.")
    return dataclasses.replace(trace, horizon=end)
