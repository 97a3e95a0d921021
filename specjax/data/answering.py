"""Has the target answer prompts, shard by shard, picking up where an earlier run stopped."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from specjax.data import corpus, features
from specjax.decode.engine import Answer, Engine, Request
from specjax.drafters.interface import Drafter
from specjax.drafters.recorder import Recorder
from specjax.io.documents import differences
from specjax.io.errors import require
from specjax.io.files import exclusive
from specjax.io.progress import Progress, silent
from specjax.ops.platform import on_cpu
from specjax.settings import Decoding
from specjax.target.loading import Target


def _open_manifest(folder: Path, target: Target, decoding: Decoding, shard_size: int) -> int:
    """Writes the manifest, or checks that this run continues it. Returns the shards' size."""
    path = folder / corpus.MANIFEST
    settings = {"decoding": dataclasses.asdict(decoding), "dtype": str(target.dtype)}
    if not (path.exists() and any(folder.glob(corpus.SHARDS))):
        corpus.FORMAT.write(path, {**target.provenance(), **settings, "shard_size": shard_size})
    stored = corpus.FORMAT.read(path)
    same_weights = {"target": {"fingerprint": target.identity.fingerprint}}
    changes = list(differences(stored, settings | same_weights))
    require(
        not changes,
        f"{folder} was begun with other settings: {'; '.join(changes)}. Restore them, or choose "
        "another --output.",
    )
    return stored["shard_size"]


def _is_done(path: Path, prompts: Sequence[Sequence[int]]) -> bool:
    """Whether a shard answers these prompts. A last shard is redone when prompts are appended."""
    if not path.exists():
        return False
    stored = [tokens[:length].tolist() for tokens, length in corpus.read_shard(path)]
    require(
        all(old == list(new) for old, new in zip(stored, prompts, strict=False)),
        f"{path} answers other prompts. Keep the earlier prompts and their order (new ones may "
        "follow), or choose another --output.",
    )
    return len(stored) >= len(prompts)


def _default_concurrency(target: Target, length: int) -> int:
    """Enough rows to keep the arithmetic busy, unless their caches would be too large."""
    config = target.config
    values = 2 * config.layers * config.kv_heads * config.head_dim * min(length, config.context)
    rows, memory = (24, 4 * 2**30) if on_cpu() else (128, 16 * 2**30)
    return max(1, min(rows, memory // (values * target.dtype.itemsize)))


def write_corpus(
    target: Target,
    prompts: Sequence[Sequence[int]],
    folder: Path,
    decoding: Decoding,
    *,
    taps: tuple[int, ...] = (),  # If given, these are cached as the answers are written.
    concurrency: int | None = None,
    progress: Progress = silent,
    announce: Callable[[str], None] = lambda message: None,
) -> corpus.Corpus:
    longest = max(map(len, prompts))
    concurrency = concurrency or _default_concurrency(target, longest + decoding.max_new_tokens)
    with exclusive(folder):
        size = _open_manifest(folder, target, decoding, 32 if on_cpu() else 1024)
        shards = [
            range(len(prompts))[start : start + size] for start in range(0, len(prompts), size)
        ]
        pending = [
            Request(number, prompts[number])
            for index, shard in enumerate(shards)
            if not _is_done(corpus.shard_path(folder, index), prompts[shard.start : shard.stop])
            for number in shard
        ]
        done = len(prompts) - len(pending)
        if done:
            announce(f"{done} of {len(prompts)} prompts are answered already.")
        recorder = Recorder(features.with_hidden(taps, target), target.config.width)
        engine = Engine(
            target,
            recorder if taps else Drafter(),
            decoding,
            longest_prompt=longest,
            concurrency=max(1, min(concurrency, len(pending))),
        )
        cache = features.FeatureCache(folder, target, taps)
        finished: dict[int, Answer] = {}
        progress("Answering", done, len(prompts))
        for answer in engine.run(pending, keep_drafter_state=bool(taps)):
            finished[answer.request.number] = answer
            done += 1
            progress("Answering", done, len(prompts))
            index = answer.request.number // size
            if all(number in finished for number in shards[index]):
                answers = [finished.pop(number) for number in shards[index]]
                samples = [
                    corpus.Sample(
                        np.array([*a.request.prompt, *a.token_ids], np.int32), len(a.request.prompt)
                    )
                    for a in answers
                ]
                corpus.write_shard(corpus.shard_path(folder, index), samples)
                if taps:
                    pairs = zip(answers, samples, strict=True)
                    cache.write(samples, [a.drafter_state[: len(s.tokens) - 1] for a, s in pairs])
    return corpus.load_corpus(folder)
