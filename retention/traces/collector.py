"""Gathers requests into flat arrays as they stream by, keeping no Python object for any."""

import array
import bisect
import contextlib
import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from retention.settings import Reading
from retention.traces.cells import items, label_text, whole_number
from retention.traces.clock import arrival
from retention.traces.formats import LogLayout, awaited, infer_block_size, named, spellings
from retention.traces.ids import key_of, salted
from retention.traces.prompts import Hasher
from retention.traces.rows import Row
from retention.traces.sessions import Sessions
from retention.traces.trace import Label
from specjax.chat.failures import STATUS_KEYS, has_failed_status, names_an_error
from specjax.chat.fields import WRAPPERS, Fields
from specjax.chat.settings import read_settings
from specjax.io import limits
from specjax.io.cells import NULLS, unpacked
from specjax.io.errors import UserError, UserNotice

# What a log of block ids may say of a request, as a log of requests does.
_SCOPES = ("cache_salt", "extra_key", "lora_path", "lora_name")
_OF_THE_REQUEST = frozenset({*_SCOPES, *STATUS_KEYS, "error"})


class Collector:
    """`add` takes a whole request or none of it, and raises `ValueError` or `KeyError` if none."""

    def __init__(
        self, name: str, layout: LogLayout, sample: Sequence[Row], reading: Reading
    ) -> None:
        self.layout, self._signed_times = layout, reading.origin == "first"
        self._columns = {key for request in sample for key in request}
        conditions = [condition.partition("=") for condition in reading.where]
        self._where = [(spellings(key.strip()), label_text(value)) for key, _, value in conditions]
        self._named = {key.strip(): "--where" for key, _, _ in conditions}
        self._named |= {reading.label: "--label"} if reading.label else {}
        self._paths = [column for column in self._named if "." in column]
        self._hasher = layout.flatten if isinstance(layout.flatten, Hasher) else None
        self._failed = 0
        self._awaited = awaited(layout, reading)
        self.block_size = reading.block_size
        if self.block_size is None and layout.size is None:
            self.block_size = infer_block_size(
                name, layout, [*filter(self._wanted, map(self._with_paths, sample))] or sample
            )
        self.times, self.ends, self.ids = array.array("d"), array.array("q", [0]), bytearray()
        self.sessions, self.tokens = Sessions(), array.array("i")
        self.dated: bool | None = None
        self._with_tokens = reading.reward == "tokens" and "block_tokens" in self._columns
        if reading.reward == "tokens" and not self._with_tokens:
            self._awaited["block_tokens"] = "unused"
        self._labels: dict[str, tuple[array.array, dict[str, int]]] = {
            label: (array.array("i"), {}) for label in layout.labels
        }
        self._lines = array.array("q")
        self._files: list[tuple[int, str]] = []

    def begin_file(self, name: str) -> None:
        self._files.append((len(self.times), name))

    def place(self, request: int) -> str:
        index = bisect.bisect_right(self._files, request, key=lambda file: file[0]) - 1
        return f"{self._files[index][1]}, line {self._lines[request]}"

    def add(self, request: Row, line: int, session: int) -> None:
        """The slow way, and the oracle of `add_all`."""
        if self._named:
            request = self._with_paths(request)
            self._columns.update(request)
        if self._where and not self._wanted(request):
            return
        says_more = not (self._hasher or _OF_THE_REQUEST.isdisjoint(request))
        if says_more and (has_failed_status(request) or names_an_error(request)):
            self._failed += 1
            return
        if not self._awaited.keys().isdisjoint(request.keys()):
            self._admit_columns(request, line)
        layout = self.layout
        if layout.size is not None and request.get(layout.size) != self.block_size:
            self._check_block_size(request.get(layout.size), line)

        time, dated = request[layout.time], False
        if type(time) is not int:
            time, dated = arrival(time)
        if dated is not self.dated and self.dated is not None:
            raise ValueError("the log mixes dates and plain numbers as times")
        if time < 0 and not self._signed_times:
            raise ValueError(f"the time {time} is negative (--origin=first allows that)")

        ids = request[layout.ids]
        if type(ids) is not list:
            ids = items(ids, layout.ids)
        full = count = len(ids)
        if count > limits.REQUEST_IDS:
            raise ValueError(f"the request has over {limits.REQUEST_IDS} {layout.ids}")
        if layout.length is not None and self.block_size is not None:
            length = request[layout.length]
            if type(length) is not int or length < 0:
                length = whole_number(length, layout.length)
            if not layout.fits(count, length, self.block_size):
                raise ValueError(
                    f"{layout.length} {length} needs {-(-length // self.block_size)} {layout.ids} "
                    f"in blocks of {self.block_size} tokens, but there are {count} (--block_size "
                    "sets the size; --format=blocks lets a partial block go without an id)"
                )
            full = length // self.block_size
        keys = _keys(ids)
        if says_more and (scopes := {key: request[key] for key in _SCOPES if key in request}):
            scope = read_settings(Fields(scopes)).cache_scope
            keys = array.array("Q", salted(keys, scope, layout.content))
        tokens = self._block_tokens(request, count)[:full] if self._with_tokens else None

        self.times.append(time)
        self.dated = dated
        self.ids += keys[:full]
        self.ends.append(self.ends[-1] + full)
        self._lines.append(line)
        if tokens:
            self.tokens.extend(tokens)
        if layout.sessions:
            self.sessions.add(request, session)
        for label, (codes, seen) in self._labels.items():
            value = request.get(label)
            codes.append(seen.setdefault("" if value is None else str(value), len(seen)))

    def add_all(self, stretch: Any, line: int) -> bool:
        """Takes every row of a stretch that begins at `line`, or, returning false, none."""
        needs_rows = self.layout.flatten or self._where or self._paths or self._with_tokens
        if needs_rows or self.dated is not False:
            return False
        from retention.traces import bulk  # Arrow is not worth its import for a short log.

        absent = _OF_THE_REQUEST.union(self._awaited)
        batch = bulk.parse(stretch, self.layout, self.block_size, absent)
        if batch is None:
            return False
        self.times.frombytes(batch.times.tobytes())
        self.ids += batch.ids.data
        self.ends.frombytes((self.ends[-1] + np.cumsum(batch.counts)).tobytes())
        self._lines.frombytes((line + np.arange(len(batch.times), dtype=np.int64)).tobytes())
        for label, (codes, seen) in self._labels.items():
            indices, values = batch.labels[label]
            known = np.array([seen.setdefault(value, len(seen)) for value in values], np.int32)
            codes.frombytes(known[indices].tobytes())
        return True

    def labels(self) -> dict[str, Label]:
        """Values that read alike, such as "a" and "a ", are one."""
        found = {}
        for label, (codes, seen) in self._labels.items():
            values, merged = np.unique([label_text(value) for value in seen], return_inverse=True)
            if len(values) < len({text.strip() for text in seen}):
                notice = (
                    f"Values of {label} that differ only in white space, or as 1 and 1.0, are one."
                )
                warnings.warn(notice, UserNotice, stacklevel=2)
            found[label] = Label(merged.astype(np.int32)[np.asarray(codes)], tuple(values.tolist()))
        return found

    def warn_of_rows_left_out(self) -> None:
        if self._failed:
            notice = f"Requests that were rejected or failed are left out: {self._failed}."
            warnings.warn(notice, UserNotice, stacklevel=2)
        if self._hasher and (count := self._hasher.unjoined):
            notice = f"Rows of a batch that lack their request or result are left out: {count}."
            warnings.warn(notice, UserNotice, stacklevel=2)

    def require_named_columns(self) -> None:
        """Call it at the end, since a column may first appear in the last row."""
        logged = self._columns.difference(Hasher.ADDED_COLUMNS if self._hasher else ())
        for column, flag in self._named.items():
            named(logged, column, flag)

    def _with_paths(self, request: Row) -> Row:
        """With a column for each nested value that a flag names, such as `metadata.tenant`."""
        for path in self._paths:
            value: Any = request
            for key in path.split("."):
                value = unpacked(value)
                if not isinstance(value, dict):
                    value = None
                    continue
                is_unwrapped = key in WRAPPERS and key not in value  # Its fields are the row's.
                value = value if is_unwrapped else value.get(key)
            if value is not None:
                request = {path: value} | request
        return request

    def _wanted(self, request: Row) -> bool:
        return all(
            label_text(request.get(exact, request.get(tabular))) == value
            for (exact, tabular), value in self._where
        )

    def _admit_columns(self, request: Row, line: int) -> None:
        """Takes in the columns that first have a value in this request."""
        for column in [column for column in self._awaited if request.get(column) is not None]:
            role = self._awaited.pop(column)
            if role == "label":
                earlier = array.array("i", [0]) * len(self.times)
                self._labels[column] = earlier, ({"": 0} if earlier else {})
                self.layout = dataclasses.replace(self.layout, labels=tuple(self._labels))
            elif role == "size":
                self.layout = dataclasses.replace(self.layout, size=self.layout.size or column)
            else:
                notice = (
                    f"{self._files[-1][1]}, line {line}: {column} is not used, since the rows "
                    "before lack it. Every id counts as a full block."
                )
                warnings.warn(notice, UserNotice, stacklevel=2)

    def _check_block_size(self, value: Any, line: int) -> None:
        column = str(self.layout.size)
        if value in (None, "") and self.block_size is not None:
            return
        size = whole_number(value, column)
        if not size:
            raise ValueError(f"{column} is zero")
        self.block_size = self.block_size or size
        if size != self.block_size:
            raise UserError(
                f"{self._files[-1][1]}, line {line}: the log has mixed block sizes: {size} tokens "
                f"here, not {self.block_size}. Keep one, as with --where={column}={size}."
            )

    def _block_tokens(self, request: Row, count: int) -> array.array:
        written = items(request["block_tokens"], "block_tokens")
        tokens = array.array("i", [whole_number(size, "block_tokens") for size in written])
        if len(tokens) != count or 0 in tokens:
            raise ValueError("block_tokens should give one positive count for each block")
        return tokens


def _keys(ids: list[Any]) -> array.array:
    if bool not in map(type, ids):
        with contextlib.suppress(TypeError, OverflowError):
            return array.array("Q", ids)
    keys = array.array("Q", map(key_of, ids))
    if nulls := NULLS.intersection(ids):
        raise ValueError(f"the block id {min(nulls)} stands for a missing value")
    return keys
