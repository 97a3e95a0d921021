"""Finds the files of a log: a path, a pattern, a folder or a bucket, and archives within those."""

import contextlib
import functools
import itertools
import os
import re
import warnings
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any

import fsspec

from specjax.io.errors import UserError, UserNotice
from specjax.io.files import STAMP_BYTES, open_packed, stamp_of
from specjax.io.packing import COMPRESSIONS, Choice, Packed, account_for, visible

TABLES = frozenset({".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow"})
ARCHIVES = frozenset({".zip", ".tar", ".tgz"})

# What follows the suffix of a rotated log, as in log.jsonl.1, log.csv-20260101.gz or a.log.old.
_ROTATION = re.compile(r"([._-](\d[\d:tz+]*|old))+$")
_PACKING = re.compile(f"({'|'.join(map(re.escape, [*COMPRESSIONS, *ARCHIVES]))})+$")


def natural_order(name: str) -> str:
    """A key that sorts part2 before part10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def suffix_of(name: str) -> str:
    """The suffix that says what a file holds, before any of compression or rotation."""
    stem = _ROTATION.sub("", name.lower())
    packing = next((end for end in COMPRESSIONS if stem.endswith(end)), "")
    return os.path.splitext(_ROTATION.sub("", stem.removesuffix(packing)))[1]  # noqa: PTH122


def with_suffix(names: Sequence[str], suffixes: Collection[str]) -> list[str]:
    found = (name for name in visible(names) if suffix_of(name) in suffixes)
    return sorted(found, key=natural_order)


def _listed(source: str, choose: Choice) -> dict[str, int]:
    system, path = fsspec.core.url_to_fs(source)

    def is_ours(file: str, info: dict[str, Any]) -> bool:
        is_json = file.endswith(".json") and info["type"] == "file" and info["size"]
        return bool(is_json and stamp_of(system.cat_file(file, 0, STAMP_BYTES)))

    def without_ours(listed: dict[str, Any]) -> dict[str, Any]:
        """A command's results may lie beside the log that it reads."""
        return {file: info for file, info in listed.items() if not is_ours(file, info)}

    if system.isdir(path):
        listed = without_ours(system.find(path, detail=True))
        inside = {file[len(path) :].lstrip("/"): info for file, info in listed.items()}
        chosen = choose(list(inside))
        account_for(source, list(inside), chosen)
        return {f"{source.rstrip('/')}/{name}": inside[name]["size"] or 0 for name in chosen}
    if system.exists(path):
        return {source: system.size(path) or 0}
    listed = without_ours(system.glob(path, detail=True)) if re.search(r"[*?\[]", path) else {}
    files = [file for file, info in listed.items() if info["type"] != "directory"]
    if not files:
        raise UserError(f"{source}: no such file. Check the path.")
    return {
        system.unstrip_protocol(file) if "://" in source else file: listed[file]["size"] or 0
        for file in sorted(files, key=natural_order)
    }


def _chunks(file: str, choose: Choice) -> Generator[bytes, None, None]:
    for content in contents(file, choose):
        yield from iter(functools.partial(content.stream.read, 2**16), b"")


def _begins_with(file: str, other: str, choose: Choice) -> bool:
    with (
        contextlib.closing(_chunks(file, choose)) as whole,
        contextlib.closing(_chunks(other, choose)) as part,
    ):
        return all(next(whole, b"").startswith(chunk) for chunk in part)


def _without_copies(files: dict[str, int], choose: Choice) -> dict[str, int]:
    """Less each file whose content is also in a packed or unpacked one of its name."""
    namesakes: dict[str, list[str]] = {}
    for file, size in files.items():
        if not size:  # A pipe has none, and can be read only once.
            continue
        unpacked = _PACKING.sub("", file)
        namesakes.setdefault(unpacked.removesuffix(suffix_of(unpacked)), []).append(file)
    kept = dict(files)
    for names in namesakes.values():
        for original, copy in itertools.permutations(sorted(names, key=_is_packed), 2):
            may_be = {original, copy} <= kept.keys() and (_is_packed(original) or _is_packed(copy))
            if may_be and _begins_with(original, copy, choose):
                del kept[copy]
                notice = f"{copy} is not read, as {original} holds all of it."
                warnings.warn(notice, UserNotice, stacklevel=2)
    return kept


def _is_packed(file: str) -> bool:
    return bool(_PACKING.search(file))


def find(sources: Sequence[str], choose: Choice) -> dict[str, int]:
    """Each file's name and size. `-` is standard input, and a file with two names counts once."""
    found: dict[str, tuple[str, int]] = {}
    for source in sources:
        try:
            listed = _listed("/dev/stdin" if source == "-" else source, choose)
        except UserError:
            raise
        except (OSError, ImportError, ValueError) as error:
            raise UserError(f"{source} cannot be opened: {error}") from None
        for name, size in listed.items():
            found.setdefault(name if "://" in name else os.path.realpath(name), (name, size))
    return _without_copies(dict(found.values()), choose)


def contents(file: str, choose: Choice) -> Iterator[Packed]:
    """The unpacked file, or each chosen file inside it. Read each before asking for the next."""
    with open_packed(file) as packed:
        yield from packed.members(choose)
