"""Finds the files of a cache log."""

import os
from collections.abc import Iterable, Iterator, Sequence

from specjax.io import sources
from specjax.io.errors import require
from specjax.io.files import PathLike
from specjax.io.packing import Packed

Paths = PathLike | Iterable[PathLike]


def _logs(names: Sequence[str]) -> list[str]:
    return sources.with_suffix(names, {*sources.TABLES, *sources.ARCHIVES, ".log", ".lcp"})


def find(paths: Paths) -> dict[str, int]:
    """Each file's name and size. Text may list several paths with commas."""
    if isinstance(paths, str) and "," in paths and not os.path.lexists(paths):
        paths = [part.strip() for part in paths.split(",") if part.strip()]
    is_list = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    given = list(paths) if is_list else [paths]  # type: ignore[arg-type]
    for path in given:
        is_path = isinstance(path, str | os.PathLike)
        require(is_path, f"A log is given by its path, not as {path!r:.40}. See make_trace.")
    names = [os.fspath(path) for path in given]  # type: ignore[arg-type]
    require(bool(names) and all(names), "--trace is empty. Give the path of a log.")
    return sources.find(names, _logs)


def contents(file: str) -> Iterator[Packed]:
    return sources.contents(file, _logs)
