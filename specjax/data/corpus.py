"""Prompts with their answers, as token ids, in shards that are whole or absent."""

import dataclasses
import hashlib
import itertools
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from specjax.io.documents import Format, understanding
from specjax.io.errors import UserError, UserNotice, require
from specjax.io.files import PathLike, replacing
from specjax.target.card import Identity
from specjax.target.loading import Target

FORMAT = Format("specjax-corpus", 1)
MANIFEST = "corpus.json"
SHARDS = "answers-*.safetensors"


class Sample(NamedTuple):
    tokens: np.ndarray  # [n]: the rendered prompt, then the answer as the target emitted it.
    prompt_length: int


class Entry(NamedTuple):
    """A sample as it is stored."""

    sample: Sample
    group: int  # Turns of one conversation share it.
    task: str


def token_key(tokens: Sequence[int] | np.ndarray) -> int:
    """A hash of tokens that fits int64."""
    found = hashlib.sha256(np.asarray(tokens, "<i4").tobytes()).digest()
    return int.from_bytes(found[:8], "big") >> 1


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"answers-{number:06d}.safetensors"


def write_shard(path: Path, entries: Sequence[Entry]) -> None:
    samples, groups, tasks = zip(*entries, strict=True)
    arrays: dict[str, np.ndarray] = {
        "tokens": np.concatenate([sample.tokens for sample in samples], dtype=np.int32),
        "lengths": np.array([len(sample.tokens) for sample in samples], np.int32),
        "prompt_lengths": np.array([sample.prompt_length for sample in samples], np.int32),
        "groups": np.array(groups, np.int64),
    }
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays, {"tasks": json.dumps(tasks)}))


def read_shard(path: Path) -> list[Entry]:
    """In a shard without groups or tasks, each prompt is a group and has no label."""
    try:
        with safetensors.safe_open(path, "np") as opened:
            arrays = {name: opened.get_tensor(name) for name in opened.offset_keys()}
            tasks = json.loads((opened.metadata() or {}).get("tasks", "null"))
        sequences = np.split(arrays["tokens"], np.cumsum(arrays["lengths"])[:-1])
        samples = list(map(Sample, sequences, arrays["prompt_lengths"].tolist()))
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise UserError(
            f"{path} is damaged ({error}). Delete it, and `specjax data` will write it again."
        ) from None
    has_groups = "groups" in arrays
    groups = arrays["groups"].tolist() if has_groups else [token_key(t[:n]) for t, n in samples]
    return list(map(Entry, samples, groups, tasks or itertools.repeat("")))


def digest(samples: Sequence[Sample]) -> str:
    hasher = hashlib.sha256()
    for tokens, prompt_length in samples:
        hasher.update(
            np.concatenate([[len(tokens), prompt_length], tokens]).astype("<i4").tobytes()
        )
    return hasher.hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class Corpus:
    folder: Path
    target: Identity
    shards: list[list[Sample]]
    groups: list[int]  # One for each sample: its conversation. A split must keep them whole.
    tasks: list[str]  # One for each sample: its label.

    @property
    def samples(self) -> list[Sample]:
        return list(itertools.chain.from_iterable(self.shards))

    def check_target(self, target: Target) -> None:
        author, here = self.target, target.identity
        require(
            author.vocabulary == here.vocabulary,
            f"{self.folder} was written by {author.name}, whose tokens are not those of "
            f"{here.name}. Give that --target, or run `specjax data` for this one.",
        )
        if author.fingerprint not in ("", here.fingerprint):  # A log or a server shows none.
            message = (
                f"{self.folder} was written by other weights ({author.name}) than the target's."
            )
            warnings.warn(f"{message} Drafters learn best from their own target.", UserNotice, 2)


def load_corpus(path: PathLike) -> Corpus:
    """The shards finished so far."""
    folder = Path(path).expanduser()
    require(
        (folder / MANIFEST).exists(),
        f"{folder} is not a corpus: it has no {MANIFEST}. Give the --output of `specjax data`.",
    )
    with understanding(folder / MANIFEST):
        target = Identity(**FORMAT.read(folder / MANIFEST)["target"])
    shards = [read_shard(file) for file in sorted(folder.glob(SHARDS))]
    require(bool(shards), f"{folder} has no answers yet. Let `specjax data` finish.")
    _, groups, tasks = map(list, zip(*itertools.chain.from_iterable(shards), strict=True))
    return Corpus(folder, target, [[e.sample for e in shard] for shard in shards], groups, tasks)
