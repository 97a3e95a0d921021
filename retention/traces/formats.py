"""The log formats, as rows of one table: how to know each, and which columns hold what.

A format whose requests are nested has a function that flattens them. All else is shared.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Literal

from retention.settings import FormatName, Reading, TimeUnit
from retention.traces.cells import items, whole_number
from retention.traces.clock import unit_in_name
from retention.traces.prompts import PROMPT_COLUMNS, Hasher, unwrapped
from retention.traces.rows import Row
from retention.traces.sessions import requests_of
from specjax.io.errors import UserError, require
from specjax.io.rows import column_name

Role = Literal["label", "size", "unused"]

_TIME = re.compile(r"(timestamp|time|ts|t|arrival(_time)?|arrived_at|created(_at)?|datetime)")
_IDS = ("hash_ids", "block_ids", "block_hashes", "chunk_hashes", "hashes", "blocks", "ids")
_LENGTHS = ("input_length", "input_tokens", "prompt_tokens", "num_tokens", "seq_len")
_SIZES = ("block_size", "chunk_size")
_LABELS = ("tenant", "tenant_id", "model", "model_name", "type", "request_type")
_COUNTS = {
    "prompt_tokens": _LENGTHS,
    "cached_tokens": ("cached_tokens",),
    "output_tokens": ("output_length", "output_tokens", "completion_tokens"),
}
COUNT_COLUMNS = tuple(column for columns in _COUNTS.values() for column in columns)
# How a request ended. These columns are read as labels are, but no timeout may depend on them.
ENDINGS = {"stop": ("finish_reason", "stop_reason"), **_COUNTS}
_TEXTS = (*_LABELS, *ENDINGS["stop"], *COUNT_COLUMNS)
_RAGPULSE_PARTS = ("sys_prompt", "passages_ids", "history", "web_search", "user_input")


@dataclasses.dataclass(frozen=True)
class LogLayout:
    """Where a log keeps each fact, in its flattened rows."""

    name: FormatName
    marks: tuple[str, ...] = ()  # Keys that identify the format.
    time: str = "timestamp"
    ids: str = "hash_ids"
    length: str | None = None  # Tokens in the prompt. With it, a partial last block is dropped.
    size: str | None = None  # The column of tokens in a block.
    labels: tuple[str, ...] = ()
    time_unit: TimeUnit | None = None
    block_size: int | None = None
    content: bool = False  # Whether ids hash their block alone, and must be chained.
    strict: bool = False  # Whether times are whole and a partial last block always has an id.
    sessions: bool = False  # Whether each row is a session, with a clock and ids of its own.
    flatten: Callable[[Row], Iterable[Row]] | None = None

    def fits(self, count: Any, length: Any, size: int) -> Any:
        """Whether a prompt of `length` tokens can have `count` ids. Works on arrays too."""
        full, with_partial = length // size, -(-length // size)
        return (count == with_partial) | ((count == full) & (not self.strict))


def _dynamo(row: Row) -> Iterator[Row]:
    event = row.get("event", row)
    if event["event_type"] == "request_end":
        request = event["request"]
        yield request | request["replay"] | {"block_size": request["replay"]["trace_block_size"]}


def _ragpulse(row: Row) -> Iterator[Row]:
    parts = row["hash_ids"]
    yield row | {"hash_ids": [block for part in _RAGPULSE_PARTS for block in parts[part]]}


# The first that matches wins. Anything else with a time and ids is "blocks"; with a prompt,
# "requests".
_KNOWN = (
    LogLayout(
        "dynamo",
        ("request_received_ms", "input_sequence_hashes"),
        time="request_received_ms",
        ids="input_sequence_hashes",
        length="input_length",
        time_unit="ms",
        flatten=_dynamo,
    ),
    LogLayout(
        "weka", ("t", "hash_ids"), time="t", time_unit="s", sessions=True, flatten=requests_of
    ),
    LogLayout("prefixsim", ("lcp_arrival",), time="lcp_arrival", ids="block_ids", time_unit="us"),
    LogLayout(
        "plugin", ("ended_us", "block_hashes"), time="ended_us", ids="block_hashes", time_unit="us"
    ),
    LogLayout("ragpulse", time_unit="s", block_size=512, content=True, flatten=_ragpulse),
    LogLayout("lmcache", ("chunk_hashes", "chunk_size"), ids="chunk_hashes", time_unit="s"),
    LogLayout(
        "bailian",
        ("chat_id", "parent_chat_id", "hash_ids"),
        length="input_length",
        time_unit="s",
        block_size=16,
        content=True,
    ),
    LogLayout(
        "mooncake",
        ("timestamp", "input_length", "hash_ids"),
        length="input_length",
        time_unit="ms",
        block_size=512,
        strict=True,
    ),
)
_BY_NAME = {layout.name: layout for layout in _KNOWN}


def flattened(layout: LogLayout, rows: Iterable[Row]) -> Iterator[Row]:
    """The requests of those `rows` that can be flattened. The others are reported when read."""
    for row in rows:
        try:
            yield from layout.flatten(row) if layout.flatten else (row,)
        except UserError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            continue


def recognise(sample: Sequence[Row], tabular: bool, reading: Reading) -> FormatName | None:
    if reading.format:
        return reading.format
    columns = {key for row in sample for key in unwrapped(row)}
    if not (reading.time_column or reading.ids_column):
        events = [row["event"] if isinstance(row.get("event"), dict) else row for row in sample]
        if any(str(event.get("schema")).startswith("dynamo.request.trace") for event in events):
            return "dynamo"  # Its first rows may all be about tools.
        for layout in _KNOWN:
            # In a table, three such columns say too little about the unit of time.
            marks = {*layout.marks, *(["output_length"] if tabular and layout.strict else [])}
            if any(marks <= request.keys() for request in flattened(layout, sample)):
                return layout.name
    if time_column(columns, reading):
        if reading.ids_column or not columns.isdisjoint(_IDS):
            return "blocks"
        if not columns.isdisjoint(PROMPT_COLUMNS):
            return "requests"
    return None


def time_column(columns: Collection[str], reading: Reading) -> str | None:
    if reading.time_column:
        return _first(columns, spellings(reading.time_column))

    def stem(column: str) -> str:
        return column.rpartition("_")[0] if unit_in_name(column) else column

    found = [column for column in sorted(columns) if _TIME.fullmatch(stem(column))]
    # An arrival is the surest, and a bare "time" may be a latency.
    return min(found, key=lambda c: (not c.startswith("arriv"), "stamp" not in c), default=None)


def spellings(column: str | None) -> tuple[str, ...]:
    """A flag names a key of JSON as it is, and a table's column in any case and spacing."""
    return (column, column_name(column)) if column else ()


def named(columns: Collection[str], column: str, flag: str) -> str:
    """The column that a flag names."""
    if found := _first(columns, spellings(column)):
        return found
    raise UserError(
        f"{flag} names {column}, but the log's columns are {', '.join(sorted(columns))}."
    )


def _first(columns: Collection[str], wanted: Iterable[str]) -> str | None:
    return next((column for column in wanted if column in columns), None)


def lay_out(name: FormatName, sample: Sequence[Row], reading: Reading) -> LogLayout:
    """The layout of a log in the format `name`, with what the user has said of it."""
    layout = _BY_NAME.get(name, LogLayout(name))
    if name == "requests":
        size = reading.block_size or 16  # vLLM's default.
        own = [reading.time_column, reading.label, *(c.partition("=")[0] for c in reading.where)]
        hasher = Hasher(size, reading.tokenizer or reading.model, [*filter(None, own)])
        layout = LogLayout(name, block_size=size, content=True, flatten=hasher)
    # If no row can be flattened, the first one's own error is the one to give.
    requests = list(flattened(layout, sample)) or map(unwrapped, sample)
    columns = {key for request in requests for key in request}
    changes: dict[str, Any] = {"content": reading.ids == "content"} if reading.ids else {}
    if name not in _BY_NAME or reading.time_column:
        time = time_column(columns, reading) or named(
            columns, reading.time_column or "timestamp", "--time_column"
        )
        changes |= {"time": time, "time_unit": unit_in_name(time) or layout.time_unit}
    if name == "blocks":
        changes |= {"ids": _first(columns, _IDS) or "hash_ids", "length": _first(columns, _LENGTHS)}
    if reading.ids_column:
        changes["ids"] = named(columns, reading.ids_column, "--ids_column")
    asked = [column for column in spellings(reading.label) if column in columns][:1]
    labels = tuple(dict.fromkeys([*asked, *(label for label in _TEXTS if label in columns)]))
    size_column = None if name == "requests" else _first(columns, _SIZES)
    return dataclasses.replace(layout, **changes, size=size_column, labels=labels)


def awaited(layout: LogLayout, reading: Reading) -> dict[str, Role]:
    """The columns that would count, but that the first rows lack."""
    roles: dict[str, Role] = dict.fromkeys(_TEXTS, "label")
    if not set(spellings(reading.label)).intersection(layout.labels):
        roles |= dict.fromkeys(spellings(reading.label), "label")
    if layout.size is None and layout.name != "requests":
        roles |= dict.fromkeys(_SIZES, "size")
    if layout.length is None and layout.name == "blocks":
        roles |= dict.fromkeys(_LENGTHS, "unused")
    return {column: role for column, role in roles.items() if column not in layout.labels}


def infer_block_size(name: str, layout: LogLayout, requests: Sequence[Row]) -> int | None:
    """The power of two that explains how many ids the first requests have for their length."""
    if layout.length is None:
        return layout.block_size
    shapes, doubt = [], ""
    for request in requests:
        try:
            ids, length = request[layout.ids], request[layout.length]
            shapes.append((len(items(ids, layout.ids)), whole_number(length, layout.length)))
        except KeyError:
            continue
        except ValueError as error:
            doubt = doubt or f" ({error})"
    fits = {2**power: sum(layout.fits(*shape, 2**power) for shape in shapes) for power in range(14)}
    best = [size for size, count in fits.items() if count == max(fits.values())]
    # A few rows that disagree with the format's own size are more likely wrong than telling.
    enough = max(0.9 * len(shapes), 8 if layout.block_size else 0)
    telling = len(best) == 1 and fits[best[0]] >= enough
    require(
        telling or layout.block_size is not None,
        f"{name}: the block size does not follow from {layout.length} and {layout.ids}{doubt}. "
        "Give --block_size.",
    )
    return best[0] if telling else layout.block_size


def lmcache_bytes(row: Row) -> int | None:
    """Bytes in a chunk, from the shapes and types that LMCache logs with each lookup."""
    try:
        bits = [int(re.findall(r"\d+", dtype)[0]) for dtype in row["dtypes"]]
        return sum(math.prod(shape) * b for shape, b in zip(row["shapes"], bits, strict=True)) // 8
    except (KeyError, TypeError, ValueError, IndexError):
        return None
