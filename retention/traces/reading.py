"""Reads a log of any known format into a `Trace`."""

import dataclasses
import io
import itertools
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from retention.settings import Reading, TimeUnit
from retention.traces import clock, formats, lcp, sources
from retention.traces.build import assemble, in_users_units
from retention.traces.cells import label_text
from retention.traces.collector import Collector
from retention.traces.rows import BadLines, Row, open_table
from retention.traces.sessions import salts_of
from retention.traces.trace import MODEL_LABELS, Label, Source, Trace
from specjax.io.errors import UserError, UserNotice, require
from specjax.io.keywords import as_keywords
from specjax.io.packing import Packed
from specjax.io.progress import Progress, silent

_SAMPLE = 200  # Rows from which a file's format is told.
_MEGABYTE = 10**6


@as_keywords("reading")
def read_trace(paths: sources.Paths, *, progress: Progress = silent, reading: Reading) -> Trace:
    """Reads files, folders, patterns, archives or URLs as one log.

    What the keywords leave unset is inferred, and recorded in the trace's `source`.
    """
    files = sources.find(paths)
    name = os.fspath(paths) if isinstance(paths, str | os.PathLike) else f"{len(files)} files"
    log = _Log(name, reading, progress, sum(files.values()))
    for file, size in files.items():
        for content in sources.contents(file):
            log.read(content)
        log.bytes_read += size
    return in_users_units(log.finish(), reading)


class _Log:
    """The state of one reading, across its files."""

    def __init__(self, name: str, reading: Reading, progress: Progress, size: int) -> None:
        self.name, self.reading, self.progress, self.size = name, reading, progress, size
        self.bad = BadLines(reading.skip_bad_lines)
        self.collector: Collector | None = None
        self.first: Row = {}
        self.rows_read = self.bytes_read = 0

    def is_time(self, column: str) -> bool:
        return formats.time_column([column], self.reading) is not None

    def report(self, stream: io.BufferedReader) -> None:
        """A compressed file unpacks to more than its size, so the total may grow."""
        done = self.bytes_read + (stream.tell() if not stream.closed and stream.seekable() else 0)
        self.progress("Reading, MB", done / _MEGABYTE, max(done, self.size) / _MEGABYTE)

    def read(self, file: Packed) -> None:
        name, stream = file.name, file.stream
        collector = None  # Until the sample is drawn, no stretch may overtake it.

        def take_all(stretch: Any, line: int) -> bool:
            self.report(stream)
            return collector is not None and collector.add_all(stretch, line)

        self.report(stream)
        table = open_table(file, self.bad, self.is_time, take_all)
        rows = lcp.rows(file) if lcp.is_lcp(stream) else iter(table)
        head = list(itertools.islice(rows, 1))
        if not head or "token_length" in head[0][1]:  # Empty, or one of RAGPulse's side tables.
            return
        head += itertools.islice(rows, 0 if "requests" in head[0][1] else _SAMPLE)
        collector = self._collector(name, head, table.has_columns)
        collector.begin_file(name)
        flatten, add = collector.layout.flatten, collector.add
        for line, row in itertools.chain(head, rows):
            try:
                for request in flatten(row) if flatten else (row,):
                    add(request, line, self.rows_read)
            except UserError:
                raise
            except KeyError as error:
                self.bad.report(name, line, f"{error.args[0]} is missing")
            except (ValueError, OverflowError) as error:
                self.bad.report(name, line, str(error))
            except (TypeError, AttributeError) as error:
                self.bad.report(name, line, f"not a {collector.layout.name} row ({error})")
            self.rows_read += 1
            if not self.rows_read % 4096:
                self.report(stream)

    def _collector(self, name: str, head: list[tuple[int, Row]], tabular: bool) -> Collector:
        sample = [row for _, row in head]
        kind = formats.recognise(sample, tabular, self.reading)
        if self.collector is not None:
            known = self.collector.layout.name
            require(
                kind in (known, None),
                f"{name} is a {kind} log, and the files before it are {known}. Give --trace the "
                "files of one log.",
            )
            return self.collector
        if kind is None:
            raise UserError(
                f"{name}, line {head[0][0]}: no known format has the keys "
                f"{', '.join(sample[0]) or '(none)'}. A row needs a timestamp, with hash_ids or a "
                "prompt. Name other columns with --time_column and --ids_column."
            )
        layout = formats.lay_out(kind, sample, self.reading)
        if kind == "ragpulse" and self.reading.reward == "tokens":
            layout = _with_token_lengths(layout, name, self.bad)
        requests = list(formats.flattened(layout, sample))
        self.first = requests[0] if requests else {}
        self.collector = Collector(name, layout, requests, self.reading)
        return self.collector

    def finish(self) -> Trace:
        collector, reading, name = self.collector, self.reading, self.name
        if self.bad.count:
            message = f"Bad lines skipped: {self.bad.count}. The first: {self.bad.first}"
            warnings.warn(message, UserNotice, stacklevel=3)
        if collector is not None:
            collector.warn_of_rows_left_out()
            collector.require_named_columns()
        if collector is None or not collector.times:
            unmatched = " that match --where" if reading.where else ""
            raise UserError(f"{name} is empty: it holds no requests{unmatched}.")
        layout, labels = collector.layout, collector.labels()

        raw = np.asarray(collector.times)
        if layout.sessions:
            raw = raw + collector.sessions.subagent_starts()
        unit: TimeUnit = "s"
        if not collector.dated:
            unit = clock.choose_unit(name, raw, layout.time_unit, layout.strict, reading)
        times, origin = clock.from_origin(name, raw, unit, reading)
        salts, notes = self._model_salts(labels, len(times), layout.sessions)
        if layout.sessions:
            times, scopes, assumed = collector.sessions.on_one_clock(times, reading.session_gap)
            salts += scopes
            notes += assumed
        block_bytes = None if reading.where else formats.lmcache_bytes(self.first)
        if block_bytes and not (reading.model or reading.block_bytes):
            notes.append(
                "The bytes in a block come from the logged shapes, which are one rank's. With "
                "tensor or pipeline parallelism, give --model or --block_bytes."
            )
        if layout.name == "plugin":
            notes.append("Generated blocks take room too, so they count as lookups that miss.")
        if layout.name == "ragpulse" and not collector.tokens:
            notes.append(
                "Its blocks hold 1 to 512 tokens. --reward=tokens weighs each by its size."
            )

        trace = assemble(
            times,
            np.asarray(collector.ends),
            np.frombuffer(collector.ids, np.uint64),
            salts=salts,
            content=layout.content,
            labels=labels,
            tokens=np.asarray(collector.tokens) if collector.tokens else None,
            place=collector.place,
            source=Source(
                name,
                layout.name,
                "dates" if collector.dated else unit,
                origin,
                collector.block_size,
                block_bytes,
                self.bad.count,
                tuple(notes),
            ),
        )
        return _with_labels_sorted(trace, formats.spellings(reading.label))

    def _model_salts(
        self, labels: dict[str, Label], count: int, expected: bool
    ) -> tuple[np.ndarray, list[str]]:
        """Equal prompts to different models are different blocks."""
        column = next((column for column in MODEL_LABELS if column in labels), None)
        if column is None or len(labels[column].values) == 1:
            return np.zeros(count, np.uint64), []
        codes, models = labels[column]
        example = next(model for model in models if model != label_text(None))
        require(
            expected or self.reading.mixed_models,
            f"{self.name} has mixed models ({', '.join(models[:5])}), whose blocks differ in size "
            f"and cannot be shared. Keep one, as with --where={column}={example}, or give "
            "--mixed_models to count them all alike.",
        )
        return salts_of(models)[codes], [f"Its {len(models)} models share memory, but no blocks."]


def _with_labels_sorted(trace: Trace, asked: tuple[str, ...]) -> Trace:
    """The label that was `asked` for comes first, and so is the one that --grouping=label takes.

    Any other that is known only at a request's end moves from the labels to the endings.
    """
    labels = {name: trace.labels[name] for name in (*asked, *trace.labels) if name in trace.labels}
    endings: dict[str, Label] = {}
    for ending, columns in formats.ENDINGS.items():
        for column in columns:
            if column in trace.labels:
                endings.setdefault(ending, trace.labels[column])
            if column not in asked:
                labels.pop(column, None)
    return dataclasses.replace(trace, labels=labels, endings=endings)


def _with_token_lengths(layout: formats.LogLayout, name: str, bad: BadLines) -> formats.LogLayout:
    """RAGPulse lists each id's tokens in five tables beside the trace."""
    lengths: dict[Any, int] = {}
    for file in sources.find(f"{name[: name.rfind('/') + 1]}[1-5]_*.jsonl*"):
        for content in sources.contents(file):
            for _, row in open_table(content, bad, lambda _: False):
                tokens = row.pop("token_length", None)
                lengths |= dict.fromkeys(row.values(), tokens)

    def flatten(row: Row) -> Iterator[Row]:
        for request in layout.flatten(row) if layout.flatten else ():
            yield request | {"block_tokens": [lengths.get(block) for block in request["hash_ids"]]}

    return dataclasses.replace(layout, flatten=flatten)
