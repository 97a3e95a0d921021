"""Finds the files of a log: paths, patterns, folders, buckets and archives."""

import contextlib
import io
import os
import tarfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

import fsspec

from specjax.io import rows
from specjax.io.errors import UserError, require
from specjax.io.files import PathLike, natural_order, open_bytes

Paths = PathLike | Sequence[PathLike]

_LOG_SUFFIXES = {*rows.SUFFIXES, ".log", ".tar", ".zip"}


def find(paths: Paths) -> dict[str, int]:
    """Each file's name and size. Text may list several paths with commas."""
    if isinstance(paths, str) and "," in paths and not os.path.lexists(paths):
        paths = [part.strip() for part in paths.split(",") if part.strip()]
    names = [paths] if isinstance(paths, str | os.PathLike) else paths
    files: dict[str, int] = {}
    for name in [os.fspath(path) for path in names]:
        require(bool(name), "--trace is empty. Give the path of a log.")
        try:
            files |= _expand("/dev/stdin" if name == "-" else name)
        except (OSError, ImportError, ValueError) as error:
            raise UserError(f"{name} cannot be opened: {error}") from None
    return files


def _expand(name: str) -> dict[str, int]:
    system, path = fsspec.core.url_to_fs(name)
    if system.isdir(path):
        listed = system.find(path, detail=True)
        found = {file: info for file, info in listed.items() if _is_log(file[len(path) :])}
    elif system.exists(path):
        return {name: system.size(path) or 0}
    elif any(mark in path for mark in "*?["):
        listed = system.glob(path, detail=True)
        found = {file: info for file, info in listed.items() if info["type"] != "directory"}
    else:
        raise FileNotFoundError("no such file. Check the path.")
    if not found:
        raise FileNotFoundError(f"no log is there ({', '.join(sorted(_LOG_SUFFIXES))}).")
    return {
        system.unstrip_protocol(file) if "://" in name else file: found[file]["size"] or 0
        for file in sorted(found, key=natural_order)
    }


def _is_log(name: str) -> bool:
    """Passes over licences, notes and what an operating system hides in folders."""
    path = PurePosixPath(name.lower())
    hidden = any(part.startswith((".", "__macosx")) for part in path.parts)
    return not hidden and not _LOG_SUFFIXES.isdisjoint(path.suffixes)


@contextlib.contextmanager
def opened(name: str) -> Iterator[Iterator[tuple[str, io.BufferedReader]]]:
    """The name and unpacked content of the file, or of each log inside it if it is an archive."""
    with open_bytes(name, unzip=False) as stream:
        try:
            yield _members(name, stream)
        except (tarfile.TarError, zipfile.BadZipFile) as error:
            raise UserError(f"{name} is damaged or cut short ({error}). Copy it again.") from None


def _members(name: str, stream: io.BufferedReader) -> Iterator[tuple[str, io.BufferedReader]]:
    head = stream.peek(512)
    member: Any
    if head[257:262] == b"ustar":
        with tarfile.open(fileobj=stream, mode="r|") as tar:
            for entry in tar:
                if entry.isfile() and _is_log(entry.name):
                    member = tar.extractfile(entry)
                    member.seekable = lambda: False  # tarfile's own answer fails in a stream.
                    yield f"{name}:{entry.name}", io.BufferedReader(member)
    elif head.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(stream) as archive:
            for inner in sorted(filter(_is_log, archive.namelist()), key=natural_order):
                member = archive.open(inner)
                yield f"{name}:{inner}", io.BufferedReader(member)
    else:
        yield name, stream
