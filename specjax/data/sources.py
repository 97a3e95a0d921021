"""Finds the files of a log: a file, a folder of shards, a pattern, or a data set on the hub."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

import fsspec

from specjax.io.errors import UserError, require
from specjax.io.files import natural_order
from specjax.io.rows import SUFFIXES

_DESCRIPTIONS = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+){0,2}")  # owner/name[:config][:split]


def _shards(names: Iterable[str]) -> list[str]:
    """The data among a folder's files, with part2 before part10. Text counts if it is all."""
    visible = [
        name
        for name in names
        if not re.search(r"(^|/)(\.|__macosx|readme|licen[cs]e)", name.lower())
        and PurePosixPath(name).name not in _DESCRIPTIONS
    ]
    for suffixes in (SUFFIXES, {".txt"}):
        if found := [n for n in visible if suffixes & set(PurePosixPath(n.lower()).suffixes)]:
            return sorted(found, key=natural_order)
    return []


def _naming(word: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if re.search(rf"(^|[\W_]){re.escape(word)}[\W_]", name)]


def _select(names: Iterable[str], words: Sequence[str] = ()) -> list[str]:
    """The shards whose paths have all `words`. Beside a train split, others must be asked for."""
    found = _shards(names)
    for word in words:
        found = _naming(word, found)
    has_splits = any(_naming(split, found) for split in ("test", "validation", "val", "dev"))
    return (has_splits and _naming("train", found)) or found


def _from_hub(source: str) -> list[str]:
    import huggingface_hub

    name, *words = source.split(":")
    try:
        try:
            wanted = _select(huggingface_hub.list_repo_files(name, repo_type="dataset"), words)
            home = huggingface_hub.snapshot_download(
                name, repo_type="dataset", allow_patterns=wanted
            )
        except huggingface_hub.errors.OfflineModeIsEnabled:
            home = huggingface_hub.snapshot_download(name, repo_type="dataset")
    except Exception as error:  # The hub's client raises its own types, httpx's and OSError.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"{source} is neither a file nor a data set that the hub would give us ({reason}). "
            "Check the name and the network; for a gated one, run `hf auth login`."
        ) from None
    cached = (path.relative_to(home).as_posix() for path in Path(home).rglob("*") if path.is_file())
    return [f"{home}/{file}" for file in _select(cached, words)]


def _is_hub_id(source: str) -> bool:
    path = Path(source)
    is_path = path.parent.exists() or (SUFFIXES | {".txt"}) & set(path.suffixes)
    return bool(_HUB_ID.fullmatch(source)) and not is_path


def find_files(source: str) -> list[str]:
    if _is_hub_id(source):
        files = _from_hub(source)
    else:
        try:
            system, path = fsspec.core.url_to_fs(source)
            if system.isdir(path):
                inside = (file[len(path) :].lstrip("/") for file in system.find(path))
                files = [f"{source.rstrip('/')}/{file}" for file in _select(inside)]
            elif "*" in path and not system.exists(path):
                files = [system.unstrip_protocol(file) for file in sorted(system.glob(path))]
                files = [file.removeprefix("file://") for file in files]
            else:
                files = [source]
        except (OSError, ImportError, ValueError) as error:
            raise UserError(f"{source} cannot be opened: {error}") from None
    require(bool(files), f"{source} has no file of prompts ({', '.join(sorted(SUFFIXES))}, .txt).")
    return files
