"""Has the target answer prompts here, caching its hidden states as it goes."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from specjax.data import features
from specjax.data.corpus import Corpus, token_key
from specjax.data.hidden_states import with_final
from specjax.data.turns import Turn
from specjax.data.writing import Answered, Answerer, write_turns
from specjax.decode.requests import Request
from specjax.decode.rows import paging_for
from specjax.decode.scheduler import Scheduler
from specjax.drafters.interface import Drafter
from specjax.drafters.recorder import Recorder
from specjax.io.progress import Announce, Progress, silent, unannounced
from specjax.settings import Decoding
from specjax.target.loading import Target


def _default_concurrency(target: Target, length: int) -> int:
    """Enough rows to keep the arithmetic busy, unless their KV caches would be too large."""
    config = target.config
    values = 2 * config.layers * config.kv_heads * config.head_dim * min(length, config.context)
    tuning = target.backend.tuning
    fitting = tuning.corpus_memory // (values * target.dtype.itemsize)
    return max(1, min(tuning.corpus_concurrency, fitting))


def write_corpus(
    target: Target,
    prompts: Sequence[Sequence[int] | Turn],
    folder: Path,
    decoding: Decoding,
    *,
    taps: tuple[int, ...] = (),  # If given, these are cached as the answers are written.
    concurrency: int | None = None,
    progress: Progress = silent,
    announce: Announce = unannounced,
) -> Corpus:
    def answer(pending: dict[int, Turn]) -> Iterator[Answered]:
        longest = max(len(turn.prompt) for turn in pending.values())
        rows = concurrency or _default_concurrency(target, longest + decoding.max_new_tokens)
        recorder = Recorder(with_final(taps, target.config), target.config.width)
        scheduler = Scheduler(
            target,
            recorder if taps else Drafter(),
            decoding,
            longest_prompt=longest,
            concurrency=min(rows, len(pending)),
            keep_drafter_state=bool(taps),
            paging=paging_for([turn.prompt.tolist() for turn in pending.values()], target),
        )
        requests = (Request(number, turn.prompt.tolist()) for number, turn in pending.items())
        for done in scheduler.run(requests):
            length = len(done.request.prompt) + len(done.token_ids)
            recorded = done.drafter_state[: length - 1].copy() if taps else None
            yield Answered(done.request.number, done.token_ids, recorded)

    settings = {"decoding": dataclasses.asdict(decoding), "dtype": str(target.dtype)}
    cache = features.FeatureCache(folder, target, taps)
    answerer = Answerer(
        answer, {"answers": "target", **settings}, target.backend.tuning.corpus_shard, cache.write
    )
    turns = [
        p if isinstance(p, Turn) else Turn(np.array(p, np.int32), token_key(p)) for p in prompts
    ]
    return write_turns(folder, turns, answerer, target.provenance(), progress, announce)
