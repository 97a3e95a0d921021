"""Work in cells, each stored under digests of all that it depends on: KIND-SETTINGS-INPUTS-CODE.

A finished cell is never computed again, and a changed setting gives new keys to just the cells
that it reaches. Jobs that share the folder take whichever cells are free.

A cell that other code computed is stale. It is never changed or deleted: either it is used and
named, or a new one is computed beside it. The first release's folders are named KIND-SETTINGS.
"""

import dataclasses
import functools
import hashlib
import json
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import filelock

from specjax.io.documents import Format, Json, as_json, provenance, validated
from specjax.io.errors import UserError
from specjax.study.revisions import revision

FORMAT = Format("specjax-cell", 1)
_FILE = "cell.json"
_POLL_SECONDS = 2
Result = TypeVar("Result")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    kind: str
    label: str
    settings: Json  # With the keys of `needs` and the code, all that decides the result.
    needs: tuple["Cell", ...]
    # Given the cell's folder, which may hold an earlier attempt, it returns a record to store.
    work: Callable[[Path], object]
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


class CellStore:
    def __init__(
        self, folder: Path, renewed: Collection[str] = (), refreshed: Collection[str] = ()
    ) -> None:
        """Stale cells are used, but for those of the kinds `refreshed` or `renewed`.

        The latter spares the first release's, which do not say what code computed them.
        """
        self._folder, self._renewed, self._refreshed = folder / "cells", renewed, refreshed
        self._homes: dict[str, Path] = {}

    def _find(self, cell: Cell) -> Path:
        inputs = [self.home(need).name for need in cell.needs]
        stem = f"{cell.name}-{digest(inputs)[:6]}"
        current = self._folder / f"{stem}-{revision(cell.kind)}"
        if current.exists() or cell.kind in self._refreshed:
            return current
        if earlier := list(self._folder.glob(f"{stem}-*")):
            newest = max(earlier, key=lambda home: ((home / _FILE).exists(), home.stat().st_mtime))
            return current if cell.kind in self._renewed else newest
        unstamped = self._folder / cell.name
        has_its_inputs = inputs == [need.name for need in cell.needs]
        return unstamped if has_its_inputs and unstamped.exists() else current

    def home(self, cell: Cell) -> Path:
        if cell.name not in self._homes:
            self._homes[cell.name] = self._find(cell)
        return self._homes[cell.name]

    def is_done(self, cell: Cell) -> bool:
        return (self.home(cell) / _FILE).exists()

    def is_stale(self, cell: Cell) -> bool:
        """Whether other code computed it, or began to."""
        return self.is_done(cell) and not self.home(cell).name.endswith(f"-{revision(cell.kind)}")

    def result(self, cell: Cell, kind: type[Result]) -> Result:
        path = self.home(cell) / _FILE
        return validated(kind, FORMAT.read(path).get("result"), path)

    def _compute(self, cell: Cell, announce: Callable[[str], None]) -> None:
        home = self.home(cell)
        home.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(home / ".cell.lock", timeout=0):
            if self.is_done(cell):  # Another job may just have finished it.
                return
            announce(f"{cell.kind}: {cell.label}")
            began, result = time.monotonic(), cell.work(home)
            body = {
                "label": cell.label,
                "settings": cell.settings,
                "result": result if isinstance(result, Mapping) else as_json(result),
                "seconds": time.monotonic() - began,
                "code": revision(cell.kind),
                "versions": provenance("jax")["versions"],
            }
            FORMAT.write(home / _FILE, body)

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
