"""Recorded answers and their replays, on disk."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from specjax.decode.replay import Record, Replay
from specjax.io.errors import UserError
from specjax.io.files import replacing
from specjax.study.acceptance import ReplayedAnswers, loops, padded

_TEXT = ("tokens", "chance", "entropy")  # The stored names of a record's three arrays.


def _write(path: Path, arrays: dict[str, np.ndarray]) -> None:
    with replacing(path) as scratch:
        whole = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        scratch.write_bytes(safetensors.numpy.save(whole))


def _read(path: Path, names: Sequence[str] | None) -> dict[str, np.ndarray]:
    try:
        with safetensors.safe_open(path, "np") as opened:
            stored = opened.keys()
            return {n: opened.get_tensor(n) for n in stored if names is None or n in names}
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path} is damaged ({error}). Delete its folder, and run again.") from None


def record_path(folder: Path, number: int) -> Path:
    return folder / f"answer-{number:06d}.safetensors"


def write_record(folder: Path, record: Record) -> None:
    taps = {f"tap_{layer}": values for layer, values in record.taps.items()}
    text = dict(zip(_TEXT, (record.tokens, record.probability, record.entropy), strict=True))
    _write(record_path(folder, record.number), text | taps)


def read_record(folder: Path, number: int, taps: Sequence[int] | None = ()) -> Record:
    """With those of `taps` that were recorded; for None, with all."""
    names = None if taps is None else [*_TEXT, *(f"tap_{layer}" for layer in taps)]
    arrays = _read(record_path(folder, number), names)
    tokens, probability, entropy = map(arrays.pop, _TEXT)
    found = {int(name.removeprefix("tap_")): values for name, values in arrays.items()}
    return Record(number, tokens, probability, entropy, found)


def read_records(folder: Path, taps: Sequence[int] = ()) -> Iterator[Record]:
    for path in sorted(folder.glob("answer-*.safetensors")):
        yield read_record(folder, int(path.stem.removeprefix("answer-")), taps)


def write_replays(folder: Path, replays: Sequence[Replay], size: int) -> None:
    columns = zip(Replay._fields, zip(*replays, strict=True), strict=True)
    _write(folder / "rounds.safetensors", {n: padded(c, size).astype(np.int16) for n, c in columns})


def describe_answers(folder: Path, size: int) -> tuple[np.ndarray, ...]:
    """The fields of `ReplayedAnswers` that no drafter changes."""
    records = list(read_records(folder))
    sizes = [(len(record.answer), record.start, loops(record.answer)) for record in records]
    return padded([record.entropy for record in records], size), *map(
        np.array, zip(*sizes, strict=True)
    )


def read_scores(folder: Path, answers: tuple[np.ndarray, ...]) -> ReplayedAnswers:
    rounds = _read(folder / "rounds.safetensors", None)
    return ReplayedAnswers(rounds["accepted"], rounds["drafted"], *answers)
