"""Writes a corpus from any source of answers, and picks up where an earlier run stopped.

Each answer goes to a journal as it arrives, and into a shard once those before it have. A turn is
recognised by its tokens, so rows may be added to a log between runs.
"""

import collections
import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from specjax.data import corpus
from specjax.data.corpus import Entry, Sample, token_key
from specjax.data.turns import Turn
from specjax.io.documents import Json, differences
from specjax.io.errors import UserError, require
from specjax.io.files import exclusive
from specjax.io.progress import Progress, silent

JOURNAL = "unfinished.jsonl"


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


def _key(turn: Turn) -> int:
    kept = turn.answer is not None
    return token_key(np.concatenate([turn.prompt, turn.answer]) if kept else turn.prompt)


def _open_manifest(folder: Path, provenance: Json, settings: Json) -> None:
    """Writes the manifest, or checks that this run continues it."""
    path, journal = folder / corpus.MANIFEST, folder / JOURNAL
    begun = any(folder.glob(corpus.SHARDS)) or (journal.exists() and journal.stat().st_size)
    if not (path.exists() and begun):
        corpus.FORMAT.write(path, provenance | settings)
    target = {key: provenance["target"][key] for key in ("fingerprint", "vocabulary")}
    changes = list(differences(corpus.FORMAT.read(path), settings | {"target": target}))
    require(
        not changes,
        f"{folder} was begun with other settings: {'; '.join(changes)}. Restore them, or choose "
        "another --output.",
    )


class _Writer:
    def __init__(
        self, folder: Path, answerer: Answerer, first: Sequence[Turn], writes: bool
    ) -> None:
        self._folder, self._answerer, self._writes = folder, answerer, writes
        self._keeps = first[0].answer is not None
        files = sorted(folder.glob(corpus.SHARDS))
        self._next_shard = int(files[-1].stem.partition("-")[2]) + 1 if files else 0
        self._stored: dict[int, collections.deque[np.ndarray]] = {}
        groups = set()
        for (tokens, length), group, _ in (e for file in files for e in corpus.read_shard(file)):
            key = token_key(tokens if self._keeps else tokens[:length])
            self._stored.setdefault(key, collections.deque()).append(tokens[length:])
            groups.add(group)
        require(
            groups <= {turn.group for turn in first} or all(_key(t) in self._stored for t in first),
            f"{folder} answers other prompts. Keep the earlier prompts (new ones may join them), "
            "or choose another --output.",
        )
        self._journal: dict[tuple[int, int], list[int]] = {}
        if (folder / JOURNAL).exists():
            for line in (folder / JOURNAL).read_bytes().splitlines():
                with contextlib.suppress(ValueError, TypeError):  # A line that a kill cut short.
                    number, key, tokens = json.loads(line)
                    self._journal[number, key] = tokens

    def _note(self, turn: Turn, answer: Answered) -> None:
        if self._writes and len(answer.tokens) and not self._keeps:
            line = json.dumps([answer.number, _key(turn), list(map(int, answer.tokens))])
            try:
                with (self._folder / JOURNAL).open("a") as journal:
                    journal.write(f"\n{line}")
            except OSError as error:
                raise UserError(f"{self._folder} cannot be written: {error.strerror}.") from None

    def _write_shard(self, turns: list[Turn], answers: list[Answered]) -> None:
        pairs = [(turn, a) for turn, a in zip(turns, answers, strict=True) if len(a.tokens)]
        if not (pairs and self._writes):
            return
        samples = [
            Sample(np.concatenate([t.prompt, a.tokens], dtype=np.int32), len(t.prompt))
            for t, a in pairs
        ]
        entries = [Entry(s, t.group, t.task) for s, (t, _) in zip(samples, pairs, strict=True)]
        corpus.write_shard(corpus.shard_path(self._folder, self._next_shard), entries)
        self._next_shard += 1
        # Answers from the journal have no features. Training computes those that it lacks.
        features = [a.features for _, a in pairs if a.features is not None]
        if self._answerer.keep_features and len(features) == len(samples):
            self._answerer.keep_features(samples, features)

    def complete(
        self, turns: dict[int, Turn], progress: Progress, announce: Callable[[str], None]
    ) -> dict[int, np.ndarray]:
        """The answer to each turn, stored."""
        answers: dict[int, np.ndarray] = {}
        finished: dict[int, Answered] = {}  # Those that are in no shard yet.
        for number, turn in turns.items():
            if stored := self._stored.get(key := _key(turn)):
                answers[number] = stored.popleft()
            elif (number, key) in self._journal:
                finished[number] = Answered(number, self._journal[number, key])
        waiting = [number for number in turns if number not in answers]
        size = self._answerer.shard_size
        shards = collections.deque(waiting[i : i + size] for i in range(0, len(waiting), size))

        def flush() -> None:
            while shards and all(number in finished for number in reversed(shards[0])):
                ready = [finished.pop(number) for number in shards.popleft()]
                self._write_shard([turns[a.number] for a in ready], ready)
                answers.update((a.number, np.array(a.tokens, np.int32)) for a in ready)

        pending = {number: turns[number] for number in waiting if number not in finished}
        if done := len(turns) - len(pending):
            announce(f"{done} of {len(turns)} prompts are answered already.")
        flush()
        progress("Answering", done, len(turns))
        for answer in self._answerer.answer(pending) if pending else ():
            self._note(turns[answer.number], answer)
            finished[answer.number] = answer
            flush()
            progress("Answering", done := done + 1, len(turns))
        return answers


def write_turns(
    folder: Path,
    turns: Sequence[Turn],
    answerer: Answerer,
    provenance: Json,
    progress: Progress = silent,
    announce: Callable[[str], None] = lambda message: None,
) -> corpus.Corpus:
    """Answers `turns`, then the turns that needed those answers, and so on."""
    writes = is_writer()
    with exclusive(folder) if writes else contextlib.nullcontext():
        if writes:
            _open_manifest(folder, provenance, answerer.settings)
        writer, start = _Writer(folder, answerer, turns, writes), 0
        _meet("corpus read")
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
        if writes:
            (folder / JOURNAL).unlink(missing_ok=True)
    _meet("corpus written")
    return corpus.load_corpus(folder)
