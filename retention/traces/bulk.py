"""The fast way through a long log: Arrow parses thousands of rows at a time into arrays.

It takes only stretches in which every row is plain and valid. Any other stretch is read row by
row, which gives the same requests and knows what to say about a bad one.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.json

from retention.traces.formats import COUNT_COLUMNS, LogLayout
from specjax.io import limits


class PlainRequests(NamedTuple):
    times: np.ndarray  # [R] float64, in the log's unit
    counts: np.ndarray  # [R] full blocks
    ids: np.ndarray  # [M] uint64
    labels: dict[str, tuple[np.ndarray, list[str]]]  # Codes [R], and the values that they index.


class _NotPlainError(Exception):
    pass


def parse(
    stretch: Any, layout: LogLayout, block_size: int | None, absent: Collection[str]
) -> PlainRequests | None:
    """The requests in whole JSON lines (as text) or in an Arrow table, if they are all plain.

    A plain row has no value in the `absent` columns.
    """
    try:
        table = _from_json(stretch, layout, absent) if isinstance(stretch, str) else stretch
        present = set(absent).intersection(table.schema.names)
        _expect(all(table[column].null_count == len(table) for column in present))
        return _batch(table, layout, block_size)
    except (_NotPlainError, pyarrow.ArrowException, UnicodeError, KeyError):
        return None


def _expect(condition: Any) -> None:
    if not condition:
        raise _NotPlainError


def _from_json(text: str, layout: LogLayout, absent: Collection[str]) -> pyarrow.Table:
    types = dict.fromkeys([*absent, *layout.labels], pyarrow.string())
    whole = (layout.length, layout.size, *COUNT_COLUMNS)
    types |= {column: pyarrow.int64() for column in whole if column}
    types |= {layout.time: pyarrow.float64(), layout.ids: pyarrow.list_(pyarrow.uint64())}
    options = pyarrow.json.ParseOptions(pyarrow.schema(types), unexpected_field_behavior="ignore")
    table = pyarrow.json.read_json(pyarrow.BufferReader(text.encode()), parse_options=options)
    _expect(len(table) == text.count("\n") + (not text.endswith("\n")))  # Row n is line n.
    return table


def _numbers(column: Any, kinds: str = "iu") -> np.ndarray:
    _expect(pyarrow.types.is_integer(column.type) or pyarrow.types.is_floating(column.type))
    _expect(not column.null_count)
    values = np.from_dlpack(_whole(column))  # Unlike `to_numpy`, this does not import pandas.
    _expect(values.dtype.kind in kinds)
    return values


def _whole(column: Any) -> pyarrow.Array:
    return column.combine_chunks() if isinstance(column, pyarrow.ChunkedArray) else column


def _batch(table: Any, layout: LogLayout, block_size: int | None) -> PlainRequests:
    times = _numbers(table[layout.time], "iuf").astype(np.float64)
    _expect(np.isfinite(times).all() and (times >= 0).all())
    if layout.size:
        _expect((_numbers(table[layout.size]) == block_size).all())

    lists = _whole(table[layout.ids])
    _expect(isinstance(lists, pyarrow.ListArray | pyarrow.LargeListArray) and not lists.null_count)
    ids = _numbers(lists.flatten()).astype(np.uint64)
    counts = np.diff(_numbers(lists.offsets)).astype(np.int64)
    _expect((counts <= limits.REQUEST_IDS).all())
    if layout.length and block_size:
        lengths = _numbers(table[layout.length]).astype(np.int64)
        _expect((lengths >= 0).all() and layout.fits(counts, lengths, block_size).all())
        partial = counts > lengths // block_size
        ids, counts = np.delete(ids, np.cumsum(counts)[partial] - 1), counts - partial

    labels = {}
    for label in layout.labels:
        column = _whole(table[label])
        is_text = isinstance(column, pyarrow.StringArray | pyarrow.LargeStringArray)
        _expect(is_text or pyarrow.types.is_integer(column.type))
        coded = column.dictionary_encode(null_encoding="encode")
        values = ["" if value is None else str(value) for value in coded.dictionary.to_pylist()]
        labels[label] = _numbers(coded.indices), values
    return PlainRequests(times, counts, ids, labels)
