"""Writes an engine's lookups as JSON Lines, in a folder of bounded size.

A thread does the writing, so a slow disk never holds up the engine's scheduler.
"""

import contextlib
import itertools
import json
import logging
import os
import queue
import threading
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

_PARTS = 16  # The oldest part is deleted to make room for the next.
_BACKLOG = 1024  # Rows that may wait for the disk.
_PATIENCE_SECONDS = 5  # For those rows, at shutdown.


class LookupLog:
    def __init__(self, folder: Path, max_bytes: int, logger: logging.Logger) -> None:
        self._folder, self._max_bytes, self._logger = folder, max_bytes, logger
        self.dropped = 0
        self._lines: queue.Queue[bytes] = queue.Queue(_BACKLOG)  # An empty one ends the log.
        self._writer = threading.Thread(target=self._write_all, name="retention-log", daemon=True)
        self._writer.start()

    def write(self, row: Mapping[str, Any]) -> None:
        try:
            self._lines.put_nowait(json.dumps(row, separators=(",", ":")).encode() + b"\n")
        except queue.Full:
            self.dropped += 1

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put(b"", timeout=_PATIENCE_SECONDS)
        self._writer.join(_PATIENCE_SECONDS)

    def _write_all(self) -> None:
        lines = iter(self._lines.get, b"")
        try:
            for first in lines:
                self._write_part(itertools.chain([first], lines))
        except OSError as error:
            self._logger.error("retention: the log has stopped, and the engine goes on. %s", error)
            self.dropped += 1
            for _ in lines:
                self.dropped += 1

    def _write_part(self, lines: Iterable[bytes]) -> None:
        """Takes lines until the part is full. If the disk fills, it ends at its last whole line."""
        self._folder.mkdir(parents=True, exist_ok=True)
        self._make_room()
        part, size = self._folder / f"lookups-{time.time_ns()}-{os.getpid()}.jsonl", 0
        try:
            with part.open("xb") as file:
                for line in lines:
                    file.write(line)
                    file.flush()
                    size += len(line)
                    if size >= self._max_bytes // _PARTS:
                        return
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(part, size)
            raise

    def _make_room(self) -> None:
        room = self._max_bytes - self._max_bytes // _PARTS
        for part in sorted(self._folder.glob("lookups-[0-9]*-[0-9]*.jsonl"), reverse=True):
            with contextlib.suppress(FileNotFoundError):  # Another engine may share the folder.
                room -= part.stat().st_size
                if room < 0:
                    part.unlink()
