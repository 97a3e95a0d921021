"""Prompts with their answers, as token ids, in shards that are whole or absent."""

import dataclasses
import datetime
import hashlib
import itertools
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from specjax.data.layout import FORMAT, JOURNAL, MANIFEST, SHARDS
from specjax.io.errors import UserError, UserNotice, require
from specjax.io.files import PathLike, local_path, replacing
from specjax.io.keywords import convert
from specjax.target.card import Identity, ModelCard


class Sample(NamedTuple):
    tokens: np.ndarray  # [n]: the rendered prompt, then the answer as the target emitted it.
    prompt_length: int


class StoredSample(NamedTuple):
    sample: Sample
    group: int  # Turns of one conversation share it.
    task: str
    turn: int = -1  # Its number among the turns of the run that wrote it, if the shard says.


class Dating(NamedTuple):
    """The date that a chat template prints."""

    date: datetime.date
    by_request: bool  # Whether a request's own date, if the log has it, comes first.

    @classmethod
    def today(cls) -> "Dating":
        return cls(datetime.date.today(), by_request=True)


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What we read of corpus.json. It also has the settings, the versions and the hardware."""

    target: Identity
    # Corpora of the first release lack the rest.
    reader: int = 1  # 2 dates prompts by their requests, and gives cut answers no end token.
    date: datetime.date | None = None
    samples: int = 0  # How many it holds once it is finished.


def token_key(tokens: Sequence[int] | np.ndarray) -> int:
    """A hash of tokens that fits int64."""
    found = hashlib.sha256(np.asarray(tokens, "<i4").tobytes()).digest()
    return int.from_bytes(found[:8], "big") >> 1


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"answers-{number:06d}.safetensors"


def write_shard(path: Path, entries: Sequence[StoredSample]) -> None:
    samples, groups, tasks, turns = zip(*entries, strict=True)
    arrays: dict[str, np.ndarray] = {
        "tokens": np.concatenate([sample.tokens for sample in samples], dtype=np.int32),
        "lengths": np.array([len(sample.tokens) for sample in samples], np.int32),
        "prompt_lengths": np.array([sample.prompt_length for sample in samples], np.int32),
        "groups": np.array(groups, np.int64),
        "turns": np.array(turns, np.int64),
    }
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays, {"tasks": json.dumps(tasks)}))


def read_shard(path: Path) -> list[StoredSample]:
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
    turns = arrays["turns"].tolist() if "turns" in arrays else itertools.repeat(-1)
    return list(map(StoredSample, samples, groups, tasks or itertools.repeat(""), turns))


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
    unanswered: int = 0  # Turns that `data` was given, and that are in no shard.

    @property
    def unfinished(self) -> str:
        """A notice if the corpus is not whole, or else nothing."""
        notice = (
            f"{self.folder} is unfinished: it lacks at least {self.unanswered} answers, as "
            "`specjax data` was stopped or a shard was deleted. Run it again to finish."
        )
        return notice if self.unanswered else ""

    @property
    def samples(self) -> list[Sample]:
        return list(itertools.chain.from_iterable(self.shards))

    def check_target(self, target: ModelCard) -> None:
        author, here = self.target, target.identity
        require(
            author.vocabulary == here.vocabulary,
            f"{self.folder} was written by {author.name}, whose tokens are not those of "
            f"{here.name}. Give that --target, or run `specjax data` for this one.",
        )
        if len({author.fingerprint, here.fingerprint} - {""}) > 1:  # A log or a server shows none.
            message = (
                f"{self.folder} was written by other weights ({author.name}) than the target's."
            )
            warnings.warn(f"{message} Drafters learn best from their own target.", UserNotice, 2)


def is_begun(folder: Path) -> bool:
    journal = folder / JOURNAL
    has_answers = any(folder.glob(SHARDS)) or (journal.exists() and journal.stat().st_size > 0)
    return has_answers and (folder / MANIFEST).exists()


def find_dating(folder: Path) -> Dating:
    """That of the corpus in `folder`, so that its prompts are the same on any day."""
    if not is_begun(folder):
        return Dating.today()
    manifest = FORMAT.load(folder / MANIFEST, Manifest)
    # The first release wrote the manifest once, as it rendered the prompts.
    written = datetime.date.fromtimestamp((folder / MANIFEST).stat().st_mtime)
    return Dating(manifest.date or written, by_request=manifest.reader > 1)


def load_corpus(path: PathLike) -> Corpus:
    """The shards finished so far."""
    folder = local_path(path)
    require(
        (folder / MANIFEST).exists(),
        f"{folder} is not a corpus: it has no {MANIFEST}. Give the --output of `specjax data`.",
    )
    manifest = FORMAT.load(folder / MANIFEST, Manifest)
    shards = [read_shard(file) for file in sorted(folder.glob(SHARDS))]
    require(bool(shards), f"{folder} has no answers yet. Let `specjax data` finish.")
    stored = list(itertools.chain.from_iterable(shards))
    was_stopped = not manifest.samples and (folder / JOURNAL).exists()
    return Corpus(
        folder,
        manifest.target,
        [[each.sample for each in shard] for shard in shards],
        [each.group for each in stored],
        [each.task for each in stored],
        unanswered=max(manifest.samples - len(stored), int(was_stopped)),
    )


def as_corpus(data: object) -> Corpus:
    """What --data names. From Python it may be loaded already."""
    return data if isinstance(data, Corpus) else load_corpus(convert("data", data, str))
