"""The target's taps along a corpus: computed when needed, or mapped from a bf16 cache.

Features are [n − 1, F + 1, D] for n tokens: the F taps, then the final hidden state, for every
token but the last. A cached shard is keyed by the target's weights, the taps and its own tokens.
"""

import functools
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from specjax.data.corpus import Corpus, Sample, digest
from specjax.decode.engine import bucket
from specjax.io.errors import UserError
from specjax.io.files import replacing
from specjax.io.progress import Progress, silent
from specjax.ops.mesh import to_host
from specjax.ops.platform import on_cpu
from specjax.target.decoder import Decoder
from specjax.target.loading import Target


def with_hidden(taps: tuple[int, ...], target: Target) -> tuple[int, ...]:
    return (*taps, target.config.layers)


@functools.partial(jax.jit, static_argnames="taps")
def compute(
    decoder: Decoder, tokens: jax.Array, length: jax.Array, taps: tuple[int, ...]
) -> jax.Array:
    """Features [B,T,F+1,D] of `tokens` [B,T], rounded to bf16 as the cache's are."""
    return decoder.read(tokens, length, (*taps, decoder.config.layers)).astype(jnp.bfloat16)


def cache_bytes(tokens: int, taps: Sequence[int], target: Target) -> int:
    return 2 * tokens * (len(taps) + 1) * target.config.width


def worth_caching(mode: str, size: int, folder: Path) -> bool:
    """On a CPU the target's pass costs more than a drafter's step, so "auto" caches if it can."""
    if mode != "auto" or not on_cpu() or jax.process_count() > 1:
        return mode == "cached"
    home = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return os.access(home, os.W_OK) and size < min(32 * 2**30, shutil.disk_usage(home).free // 2)


class Location(NamedTuple):
    """Where one sample's features are cached."""

    path: Path
    columns: list[int]
    rows: slice

    def read(self) -> np.ndarray:
        try:
            return np.load(self.path, mmap_mode="r")[self.rows, self.columns].view(jnp.bfloat16)
        except (ValueError, EOFError) as error:
            raise UserError(
                f"{self.path} is damaged ({error}). Delete it: it is a cache."
            ) from None


class FeatureCache:
    def __init__(self, corpus_folder: Path, target: Target, taps: tuple[int, ...]) -> None:
        self._target, self._taps = target, taps
        self._root = corpus_folder / "features" / f"{target.identity.fingerprint}-{target.dtype}"

    def write(self, shard: Sequence[Sample], features: Sequence[np.ndarray]) -> None:
        name = f"{digest(shard)}-taps_{'_'.join(map(str, self._taps))}.npy"
        if jax.process_index() == 0:
            with replacing(self._root / name) as scratch:
                np.save(scratch, np.concatenate(features).view(np.uint16))

    def _find(self, shard: Sequence[Sample]) -> tuple[Path, list[int]] | None:
        """A file that has our taps, perhaps among others, and our columns in it."""
        for path in sorted(self._root.glob(f"{digest(shard)}-taps_*.npy")):
            stored = [int(tap) for tap in path.stem.split("_")[1:]]
            if set(self._taps) <= set(stored):
                return path, [*map(stored.index, self._taps), len(stored)]
        return None

    def missing(self, corpus: Corpus) -> list[list[Sample]]:
        return [shard for shard in corpus.shards if not self._find(shard)]

    def fill(self, shards: Sequence[Sequence[Sample]], progress: Progress = silent) -> None:
        for done, shard in enumerate(shards):
            progress("Caching features", done, len(shards))
            features = []
            for tokens, _ in shard:
                size = len(tokens) - 1
                padded = np.pad(tokens[:size], (0, bucket(size, 64) - size))[None]
                computed = compute(
                    self._target.decoder, padded, np.array([size], np.int32), self._taps
                )
                features.append(to_host(computed)[0, :size])
            self.write(shard, features)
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
