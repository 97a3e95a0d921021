"""Prompts with the target's own answers, as token ids, in shards that are whole or absent."""

import dataclasses
import hashlib
import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from specjax.io.documents import Format
from specjax.io.errors import UserError, UserNotice, require
from specjax.io.files import PathLike, replacing
from specjax.target.loading import Identity, Target

FORMAT = Format("specjax-corpus", 1)
MANIFEST = "corpus.json"
SHARDS = "answers-*.safetensors"


class Sample(NamedTuple):
    tokens: np.ndarray  # [n]: the rendered prompt, then the answer as the target emitted it.
    prompt_length: int


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"answers-{number:06d}.safetensors"


def write_shard(path: Path, samples: Sequence[Sample]) -> None:
    arrays = {
        "tokens": np.concatenate([sample.tokens for sample in samples]),
        "lengths": [len(sample.tokens) for sample in samples],
        "prompt_lengths": [sample.prompt_length for sample in samples],
    }
    with replacing(path) as scratch:
        scratch.write_bytes(
            safetensors.numpy.save({k: np.array(v, np.int32) for k, v in arrays.items()})
        )


def read_shard(path: Path) -> list[Sample]:
    try:
        arrays = safetensors.numpy.load_file(path)
        sequences = np.split(arrays["tokens"], np.cumsum(arrays["lengths"])[:-1])
        return list(map(Sample, sequences, arrays["prompt_lengths"].tolist()))
    except (safetensors.SafetensorError, KeyError) as error:
        raise UserError(
            f"{path} is damaged ({error}). Delete it, and `specjax data` will write it again."
        ) from None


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
        if author.fingerprint != here.fingerprint:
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
    target = Identity(**FORMAT.read(folder / MANIFEST)["target"])
    shards = [read_shard(file) for file in sorted(folder.glob(SHARDS))]
    require(bool(shards), f"{folder} has no answers yet. Let `specjax data` finish.")
    return Corpus(folder, target, shards)
