"""Writes a corpus from any source of answers, and picks up where an earlier run stopped.

Each answer goes to a journal as it arrives, and into a shard once those before it have. A turn is
recognised by its tokens, so rows may be added to a log between runs.
"""

import collections
import contextlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from specjax.data import corpus
from specjax.data.corpus import Dating, Sample, StoredSample, token_key
from specjax.data.layout import FORMAT, JOURNAL, LEDGER, MANIFEST, SHARDS
from specjax.data.turns import Turn
from specjax.io.documents import Json, differences
from specjax.io.errors import UserError, require
from specjax.io.files import exclusive, is_model_folder, spare_others
from specjax.io.progress import Announce, Progress, silent, unannounced


class Answered(NamedTuple):
    number: int
    tokens: Sequence[int] | np.ndarray  # Empty if the turn was dropped.
    features: np.ndarray | None = None


class Answerer(NamedTuple):
    # Answers numbered turns, in any order. A turn's number picks its stream of random numbers.
    answer: Callable[[dict[int, Turn]], Iterable[Answered]]
    settings: Json  # What a later run must not change.
    shard_size: int = 256
    keep_features: Callable[[list[Sample], list[np.ndarray]], None] | None = None


def _logged(turns: dict[int, Turn]) -> Iterator[Answered]:
    return (Answered(n, turn.answer) for n, turn in turns.items() if turn.answer is not None)


LOGGED = Answerer(_logged, {"answers": "logged"})


def is_writer() -> bool:
    """All processes run the same loop, over a folder that they share. The first one writes."""
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def _meet(name: str) -> None:
    if jax.distributed.is_initialized():
        multihost_utils.sync_global_devices(name)


def spare_users_files(folder: Path) -> None:
    """Refuses a folder in which a corpus would replace files that we did not make."""
    ours = FORMAT.wrote(folder / MANIFEST)
    require(  # Engines load every .safetensors file there as weights.
        ours or not is_model_folder(folder),
        f"{folder} holds a model, whose weights a corpus would join. Choose another --output.",
    )
    spare_others(folder, MANIFEST, SHARDS, JOURNAL, LEDGER, ours=ours)


def _open_manifest(folder: Path, provenance: Json, settings: Json, dating: Dating) -> Json:
    """The manifest of a new corpus, or of the one that this run may continue."""
    date = {"date": dating.date.isoformat()}
    if not corpus.is_begun(folder):
        return provenance | settings | date | {"reader": 2}
    stored = FORMAT.read(folder / MANIFEST)
    target = {key: provenance["target"][key] for key in ("fingerprint", "vocabulary")}
    changes = list(differences(stored, settings | {"target": target}))
    require(
        not changes,
        f"{folder} was begun with other settings: {'; '.join(changes)}. Restore them, or choose "
        "another --output.",
    )
    return stored | {"date": corpus.find_dating(folder).date.isoformat()}


class _Journal:
    """Stays open: on a mounted bucket, each close would upload the whole file."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / JOURNAL
        self._file: IO[bytes] | None = None
        self.answers: dict[tuple[int, int], list[int]] = {}  # By the turn's number and key.
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with contextlib.suppress(ValueError, TypeError):  # A line that a kill cut short.
                number, key, tokens = json.loads(line)
                self.answers[number, key] = tokens

    def add(self, turn: Turn, answer: Answered) -> None:
        line = json.dumps([answer.number, turn.key, list(map(int, answer.tokens))])
        try:
            self._file = self._file or self._path.open("ab")
            self._file.write(f"\n{line}".encode())
            self._file.flush()
        except OSError as error:
            raise UserError(f"{self._path.parent} cannot be written: {error.strerror}.") from None

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # `add` has reported it.
                self._file.close()


class _Found(NamedTuple):
    shard: int
    answer: np.ndarray


class _Shards:
    """The answers that earlier runs stored, and where new ones go."""

    def __init__(self, folder: Path, first: Sequence[Turn], ends_every_answer: bool) -> None:
        keeps = first[0].answer is not None
        self.count = 0
        self._numbers: set[int] = set()
        self._previous = -1  # The shard of the last turn that was placed.
        # By the turn's key, then by its number. Each is taken out when a turn claims it.
        self._stored: dict[int, dict[int, _Found]] = collections.defaultdict(dict)
        self._keys_by_prompt: dict[int, dict[int, None]] = collections.defaultdict(dict)
        groups = set()
        for file in sorted(folder.glob(SHARDS)):
            digits = file.stem.partition("-")[2]
            require(digits.isdecimal(), f"{file} is no shard of this corpus. Move it elsewhere.")
            self._numbers.add(shard := int(digits))
            for (tokens, length), group, _, number in corpus.read_shard(file):
                self.count += 1
                key = token_key(tokens if keeps else tokens[:length])
                # One with no number of its own gets a negative one, which no turn has.
                has_number = number >= 0 and number not in self._stored[key]
                self._stored[key][number if has_number else -self.count] = _Found(
                    shard, tokens[length:]
                )
                if keeps and ends_every_answer:
                    self._keys_by_prompt[token_key(tokens[:length])][key] = None
                groups.add(group)
        require(
            groups <= {turn.group for turn in first} or all(t.key in self._stored for t in first),
            f"{folder} answers other prompts. Keep the earlier prompts (new ones may join them), "
            "or choose another --output.",
        )

    def claim(self, turns: dict[int, Turn]) -> dict[int, _Found]:
        """Of equal turns, each gets the answer that was written for it, if the shards say."""
        stored = {number: self._stored[turn.key] for number, turn in turns.items()}
        found = {number: own.pop(number) for number, own in stored.items() if number in own}
        for number, own in stored.items():
            if own and number not in found:
                found[number] = own.pop(next(iter(own)))
        if self._keys_by_prompt:
            for number, turn in turns.items():
                if number not in found and (own := self._with_a_tail(turn)):
                    found[number] = own.pop(next(iter(own)))
        return found

    def _with_a_tail(self, turn: Turn) -> dict[int, _Found]:
        """The first release stored the template's tail after a logged answer, even a cut one."""
        assert turn.answer is not None
        for key in self._keys_by_prompt.get(token_key(turn.prompt), ()):
            for _, answer in itertools.islice(self._stored[key].values(), 1):
                if np.array_equal(answer[: len(turn.answer)], turn.answer):
                    return self._stored[key]
        return {}

    def place(
        self, turns: Iterable[int], found: dict[int, _Found], size: int
    ) -> list[tuple[int, list[int]]]:
        """Shards for the turns that are not `found`: those that were deleted, then new ones."""
        shards: list[tuple[int, list[int]]] = []
        appended: list[int] = []

        def fill(shard: int, own: list[int]) -> None:
            shards.append((shard, own))
            self._numbers.add(shard)
            self._previous = shard

        runs = [list(run) for _, run in itertools.groupby(turns, found.__contains__)]
        for run, following in itertools.zip_longest(runs, runs[1:]):
            if run[0] in found:
                self._previous = found[run[-1]].shard
                continue
            end = found[following[0]].shard if following else max(self._numbers, default=0)
            while run and (shard := self._previous + 1) < end and shard not in self._numbers:
                taken = len(run) if following and shard + 1 == end else size
                fill(shard, run[:taken])
                run = run[taken:]
            appended += run
        for start in range(0, len(appended), size):
            fill(max(self._numbers, default=-1) + 1, appended[start : start + size])
        return shards


class _Writer:
    def __init__(
        self, folder: Path, answerer: Answerer, first: Sequence[Turn], manifest: Json, writes: bool
    ) -> None:
        self._folder, self._answerer, self._writes = folder, answerer, writes
        self._manifest = manifest
        self._shards = _Shards(folder, first, ends_every_answer=manifest.get("reader", 1) == 1)
        self.journal = _Journal(folder)
        self._journals = writes and first[0].answer is None

    def expect(self, more: int) -> None:
        """Records the size that the corpus will have, so that readers can tell if it is whole."""
        path, manifest = self._folder / MANIFEST, self._manifest
        manifest = FORMAT.stamp(manifest | {"samples": self._shards.count + more})
        if self._writes and not (path.exists() and FORMAT.read(path) == manifest):
            FORMAT.write(path, manifest)

    def _write_shard(self, shard: int, turns: list[Turn], answers: list[Answered]) -> None:
        pairs = [(turn, a) for turn, a in zip(turns, answers, strict=True) if len(a.tokens)]
        self._shards.count += len(pairs)
        if not (pairs and self._writes):
            return
        samples = [
            Sample(np.concatenate([t.prompt, a.tokens], dtype=np.int32), len(t.prompt))
            for t, a in pairs
        ]
        stored = [
            StoredSample(sample, turn.group, turn.task, answer.number)
            for sample, (turn, answer) in zip(samples, pairs, strict=True)
        ]
        corpus.write_shard(corpus.shard_path(self._folder, shard), stored)
        # Answers from the journal have no hidden states. Training computes those that it lacks.
        features = [a.features for _, a in pairs if a.features is not None]
        if self._answerer.keep_features and len(features) == len(samples):
            self._answerer.keep_features(samples, features)

    def complete(
        self, turns: dict[int, Turn], progress: Progress, announce: Announce
    ) -> dict[int, np.ndarray]:
        """The answer to each turn, stored."""
        found = self._shards.claim(turns)
        answers = {number: each.answer for number, each in found.items()}
        waiting = {number: turn for number, turn in turns.items() if number not in found}
        finished = {  # Those that are in no shard yet.
            number: Answered(number, tokens)
            for number, turn in waiting.items()
            if (tokens := self.journal.answers.get((number, turn.key)))
        }
        shards = collections.deque(self._shards.place(turns, found, self._answerer.shard_size))
        self.expect(len(waiting))

        def flush() -> None:
            while shards and all(number in finished for number in reversed(shards[0][1])):
                shard, numbers = shards.popleft()
                ready = [finished.pop(number) for number in numbers]
                self._write_shard(shard, [turns[number] for number in numbers], ready)
                answers.update((a.number, np.array(a.tokens, np.int32)) for a in ready)

        pending = {number: turn for number, turn in waiting.items() if number not in finished}
        if done := len(turns) - len(pending):
            announce(f"{done} of {len(turns)} prompts are answered already.")
        flush()
        progress("Answering", done, len(turns))
        for answer in self._answerer.answer(pending) if pending else ():
            if self._journals and len(answer.tokens):
                self.journal.add(turns[answer.number], answer)
            finished[answer.number] = answer
            flush()
            done += 1
            progress("Answering", done, len(turns))
        return answers


def write_turns(
    folder: Path,
    turns: Sequence[Turn],
    answerer: Answerer,
    provenance: Json,
    progress: Progress = silent,
    announce: Announce = unannounced,
) -> corpus.Corpus:
    """Answers `turns`, then the turns that needed those answers, and so on."""
    if writes := is_writer():
        spare_users_files(folder)
    with exclusive(folder) if writes else contextlib.nullcontext():
        dating = turns[0].dating or Dating.today()
        manifest = _open_manifest(folder, provenance, answerer.settings, dating)
        writer, start = _Writer(folder, answerer, turns, manifest, writes), 0
        _meet("corpus read")
        with contextlib.closing(writer.journal):
            while turns:
                numbered = dict(enumerate(turns, start))
                answers = writer.complete(numbered, progress, announce)
                start += len(turns)
                turns = [
                    later
                    for number, turn in numbered.items()
                    if turn.follow and len(answers[number])
                    for later in turn.follow(answers[number])
                ]
        writer.expect(0)
        if writes:
            (folder / JOURNAL).unlink(missing_ok=True)
    _meet("corpus written")
    return corpus.load_corpus(folder)
