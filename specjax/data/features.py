"""The cache of hidden states beside a corpus, which the flags call its features.

A file holds those of one shard, for every token but each sample's last. Its name has the digest
of the shard's tokens and the taps, and its folder's the target's fingerprint. A shard that
comes from an engine grows in a .part file, so that a failure loses no sequence.
"""

import fcntl
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from specjax.data.corpus import Corpus, Sample, digest
from specjax.data.hidden_states import HiddenStateSource, Passage
from specjax.io.errors import UserError
from specjax.io.files import replacing
from specjax.io.progress import Announce, Progress, silent
from specjax.ops.backend import tuning_here
from specjax.target.loading import Target

_NAME = re.compile(r"[0-9a-f]+-taps((?:_-?[0-9]+)+)\.npy")


def cache_bytes(tokens: int, taps: Sequence[int], target: Target) -> int:
    return 2 * tokens * (len(taps) + 1) * target.config.width


def worth_caching(mode: str, size: int, folder: Path, from_engine: bool = False) -> bool:
    """The mode auto caches where the target's forward pass costs more, if there is room."""
    is_slower = from_engine or tuning_here().caches_hidden_states
    if mode != "auto" or not is_slower or jax.process_count() > 1:
        return mode == "cached"
    home = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return os.access(home, os.W_OK) and size < min(32 * 2**30, shutil.disk_usage(home).free // 2)


class Location(NamedTuple):
    """Where one sample's hidden states are cached."""

    path: Path
    columns: list[int]
    rows: slice

    def read(self) -> np.ndarray:
        """[n,F+1,D]"""
        try:
            states = np.load(self.path, mmap_mode="r")[self.rows, self.columns].view(jnp.bfloat16)
            if len(states) != self.rows.stop - self.rows.start:
                raise EOFError("it has too few rows")
        except FileNotFoundError:
            raise UserError(f"{self.path} was deleted. The same command makes it again.") from None
        except (ValueError, EOFError, IndexError) as error:
            raise UserError(
                f"{self.path} is damaged ({error}). Delete it: it is a cache."
            ) from None
        return states


class FromCache(HiddenStateSource):
    def __init__(
        self, locations: Sequence[Location], taps: tuple[int, ...], has_final: bool = True
    ) -> None:
        self._locations, self.taps, self.has_final = locations, taps, has_final

    def read(self, passages: Sequence[Passage]) -> Iterable[np.ndarray]:
        return (self._locations[number].read()[: len(tokens)] for number, tokens in passages)


def weights_name(target: Target) -> str:
    """Without its layers a target has no fingerprint, and is known by its name and final norm."""
    if target.identity.fingerprint:
        return f"{target.identity.fingerprint}-{target.dtype}"
    return f"{zlib.crc32(os.fsencode(target.identity.name) + target.norm_bytes):08x}-engine"


class FeatureCache:
    def __init__(
        self, corpus_folder: Path, target: Target, taps: tuple[int, ...], has_final: bool = True
    ) -> None:
        name = weights_name(target) + ("" if has_final else "-no-final")
        self._root, self._taps, self._has_final = corpus_folder / "features" / name, taps, has_final
        self._final_tap = target.config.layers if has_final else None
        self._row = (len(taps) + 1, target.config.width)

    def _path(self, shard: Sequence[Sample]) -> Path:
        return self._root / f"{digest(shard)}-taps_{'_'.join(map(str, self._taps))}.npy"

    def write(self, shard: Sequence[Sample], states: Sequence[np.ndarray]) -> None:
        if jax.process_index() == 0:
            with replacing(self._path(shard)) as scratch:
                np.save(scratch, np.concatenate(states).view(np.uint16))

    def _grow(self, path: Path, passages: Sequence[Passage], source: HiddenStateSource) -> None:
        """Appends each passage as it comes, after those that an earlier run finished."""
        rows = np.cumsum([0, *(len(passage.tokens) for passage in passages)])
        header = {"descr": "<u2", "fortran_order": False, "shape": (int(rows[-1]), *self._row)}
        part = path.with_suffix(".part")
        self._root.mkdir(parents=True, exist_ok=True)
        with open(os.open(part, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:  # noqa: PTH123
            fcntl.flock(file, fcntl.LOCK_EX)
            if path.exists():  # Another run wrote it meanwhile.
                part.unlink(missing_ok=True)
                return
            np.lib.format.write_array_header_1_0(file, header)
            ends = file.tell() + 2 * np.prod(self._row) * rows
            finished = int((ends[1:] <= file.seek(0, os.SEEK_END)).sum())
            file.seek(ends[finished])
            for states in source.read(passages[finished:]):
                file.write(states.tobytes())
            file.flush()
            os.fsync(file.fileno())
            part.replace(path)

    def _find(self, shard: Sequence[Sample]) -> tuple[Path, list[int]] | None:
        """A file that has our taps, perhaps among others, and our columns in it."""
        for path in sorted(self._root.glob(f"{digest(shard)}-taps_*.npy")):
            if match := _NAME.fullmatch(path.name):  # Not someone's copy of it.
                stored: list[int | None] = [int(tap) for tap in match[1].split("_")[1:]]
                stored.append(self._final_tap)  # An MTP head reads that one.
                if set(self._taps) <= set(stored):
                    return path, [*map(stored.index, self._taps), len(stored) - 1]
        return None

    def missing(self, corpus: Corpus) -> dict[int, list[Sample]]:
        """The shards that are not cached, by the number of their first sample."""
        firsts = np.cumsum([0, *map(len, corpus.shards)]).tolist()
        numbered = zip(firsts, corpus.shards, strict=False)
        return {first: shard for first, shard in numbered if not self._find(shard)}

    def fill(
        self,
        shards: dict[int, list[Sample]],
        source: HiddenStateSource,
        progress: Progress = silent,
    ) -> None:
        for done, (first, shard) in enumerate(shards.items()):
            progress("Caching hidden states", done, len(shards))
            passages = [Passage(n, sample.tokens[:-1]) for n, sample in enumerate(shard, first)]
            if source.forward():  # Every process takes part in that.
                self.write(shard, list(source.read(passages)))
                continue
            try:
                self._grow(self._path(shard), passages, source)
            except OSError as error:
                raise UserError(f"{self._root} cannot be written: {error.strerror}.") from None
            except UserError as error:
                kept = "The hidden states so far are kept, and the same command resumes."
                raise UserError(f"{kept} {error}") from None
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("features")

    def index(self, corpus: Corpus) -> list[Location]:
        entries = []
        for shard in corpus.shards:
            found = self._find(shard)
            assert found, "fill the cache first"
            edges = np.cumsum([0, *(len(sample.tokens) - 1 for sample in shard)])
            entries += [Location(*found, rows) for rows in map(slice, edges, edges[1:])]
        return entries

    def whole(self, corpus: Corpus) -> FromCache | None:
        """The cache as a source, unless it lacks a shard."""
        if self.missing(corpus):
            return None
        return FromCache(self.index(corpus), self._taps, self._has_final)


def cached(
    source: HiddenStateSource,
    corpus: Corpus,
    target: Target,
    mode: str,
    progress: Progress,
    announce: Announce,
) -> HiddenStateSource:
    """The cache, filled from `source` where it lacks a shard; or `source`, as --features says."""
    if mode == "online" or isinstance(source, FromCache):
        return source
    cache = FeatureCache(corpus.folder, target, source.taps, source.has_final)
    if missing := cache.missing(corpus):
        tokens = sum(len(sample.tokens) - 1 for shard in missing.values() for sample in shard)
        size = cache_bytes(tokens, source.taps, target)
        if not worth_caching(mode, size, corpus.folder, from_engine=not source.forward()):
            return source
        announce(f"Caching {size / 1e9:.2f} GB of hidden states in {corpus.folder / 'features'}.")
        cache.fill(missing, source, progress)
    return FromCache(cache.index(corpus), source.taps, source.has_final)
