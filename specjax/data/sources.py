"""Finds the files of prompts: those of `specjax.io.sources`, or of a data set on the hub."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from specjax.io import sources
from specjax.io.errors import UserError, first_line, require
from specjax.io.packing import visible

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+){0,2}")  # owner/name[:config][:split]
# Of a folder's files, those of the first kind that it has are read.
_KINDS = (sources.TABLES | sources.ARCHIVES, {".txt"}, {".log"})


def _shards(names: Sequence[str]) -> list[str]:
    for suffixes in _KINDS:
        if found := sources.with_suffix(names, suffixes):
            return found
    lone = visible(names)
    return lone if len(lone) == 1 and not sources.suffix_of(lone[0]) else []


def _naming(word: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if re.search(rf"(^|[\W_]){re.escape(word)}[\W_]", name)]


def select(names: Sequence[str], words: Sequence[str] = ()) -> list[str]:
    """The shards whose paths have all `words`. Beside a train split, others must be asked for."""
    found = _shards(names)
    for word in words:
        found = _naming(word, found)
    has_splits = any(_naming(split, found) for split in ("test", "validation", "val", "dev"))
    train = _naming("train", found)
    return train if train and has_splits else found


def _from_hub(source: str) -> list[str]:
    import huggingface_hub

    name, *words = source.split(":")
    try:
        try:
            wanted = select(huggingface_hub.list_repo_files(name, repo_type="dataset"), words)
            home = huggingface_hub.snapshot_download(
                name, repo_type="dataset", allow_patterns=wanted
            )
        except huggingface_hub.errors.OfflineModeIsEnabled:
            home = huggingface_hub.snapshot_download(name, repo_type="dataset")
    except Exception as error:  # The hub's client raises its own types, httpx's and OSError.
        reason = first_line(error)
        raise UserError(
            f"{source} is neither a file nor a data set that the hub would give us ({reason}). "
            "Check the name and the network; for a gated one, run `hf auth login`."
        ) from None
    cached = [path.relative_to(home).as_posix() for path in Path(home).rglob("*") if path.is_file()]
    files = [f"{home}/{file}" for file in select(cached, words)]
    require(bool(files), f"{source} has no file of prompts ({', '.join(sorted(sources.TABLES))}).")
    return files


def _is_hub_id(source: str) -> bool:
    path = Path(source)
    is_path = path.parent.exists() or any(sources.suffix_of(source) in kind for kind in _KINDS)
    return bool(_HUB_ID.fullmatch(source)) and not is_path


def find_files(source: str) -> list[str]:
    return _from_hub(source) if _is_hub_id(source) else list(sources.find([source], select))
