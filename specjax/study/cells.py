"""Work in cells, each stored under a digest of all that it depends on.

A finished cell is never computed again, and a changed setting gives new keys to just the cells
that it reaches. Jobs that share the folder take whichever cells are free.
"""

import dataclasses
import functools
import hashlib
import json
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import filelock

from specjax.io.documents import Format, Json
from specjax.io.errors import UserError

FORMAT = Format("specjax-cell", 1)
_POLL_SECONDS = 2


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    kind: str
    label: str
    settings: Json  # With the keys of `needs`, all that decides the result.
    needs: tuple["Cell", ...]
    work: Callable[[Path], Json]  # Given the cell's folder, which may hold an earlier attempt.
    flops: float = 0  # Estimates, for a dry run.
    disk: float = 0

    @functools.cached_property
    def name(self) -> str:
        return f"{self.kind}-{digest([self.settings, [need.name for need in self.needs]])}"


def in_order(cells: Iterable[Cell]) -> list[Cell]:
    """These and all that they need, each once and after its needs."""
    ordered: dict[str, Cell] = {}

    def visit(cell: Cell) -> None:
        if cell.name not in ordered:
            for need in cell.needs:
                visit(need)
            ordered[cell.name] = cell

    for cell in cells:
        visit(cell)
    return list(ordered.values())


class Store:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "cells"

    def home(self, cell: Cell) -> Path:
        return self._folder / cell.name

    def is_done(self, cell: Cell) -> bool:
        return (self.home(cell) / "cell.json").exists()

    def result(self, cell: Cell) -> Json:
        return FORMAT.read(self.home(cell) / "cell.json")["result"]

    def _compute(self, cell: Cell, announce: Callable[[str], None]) -> None:
        home = self.home(cell)
        home.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(home / ".cell.lock", timeout=0):
            if not self.is_done(cell):  # Another job may just have finished it.
                announce(f"{cell.kind}: {cell.label}")
                began = time.monotonic()
                body = {"label": cell.label, "settings": cell.settings, "result": cell.work(home)}
                FORMAT.write(home / "cell.json", body | {"seconds": time.monotonic() - began})

    def run(
        self, cells: Iterable[Cell], kinds: Collection[str], announce: Callable[[str], None]
    ) -> dict[str, str]:
        """Computes the missing cells of `kinds`. Returns why each failed one did, by its name."""
        failures: dict[str, str] = {}
        waiting = [cell for cell in in_order(cells) if cell.kind in kinds]
        while True:
            taken = False
            waiting = [c for c in waiting if not (self.is_done(c) or c.name in failures)]
            for cell in (cell for cell in waiting if all(map(self.is_done, cell.needs))):
                try:
                    self._compute(cell, announce)
                except filelock.Timeout:
                    taken = True
                except Exception as error:  # Whatever it was, the other cells go on.
                    known = isinstance(error, UserError)
                    failures[cell.name] = str(error) if known else repr(error)
                    announce(f"{cell.kind}: {cell.label} failed. {failures[cell.name]}")
            ready = [c for c in waiting if not self.is_done(c) and all(map(self.is_done, c.needs))]
            if all(cell.name in failures for cell in ready):
                return failures
            time.sleep(_POLL_SECONDS * taken)  # If that job dies, its cell falls to us.
