"""What runs the target in a study: our decoder, or with --hidden_states the user's engine."""

import abc
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from specjax.data import features
from specjax.data.answering import write_corpus
from specjax.data.corpus import Corpus, token_key
from specjax.data.endpoint import Endpoint
from specjax.data.extraction.opening import connect, open_source
from specjax.data.extraction.settings import Extraction
from specjax.data.extraction.source import FromEngine
from specjax.data.hidden_states import FromDecoder, HiddenStateSource, Passage
from specjax.data.rewriting import served
from specjax.data.turns import Turn
from specjax.data.writing import Answerer, write_turns
from specjax.decode import replay
from specjax.decode.replay import Record
from specjax.decode.requests import Request
from specjax.drafters.kinds import recipe_taps
from specjax.io.errors import require
from specjax.io.ledger import RowLedger
from specjax.io.progress import Progress
from specjax.settings import Decoding
from specjax.target.loading import Target


@dataclasses.dataclass
class TargetBackend(abc.ABC):
    """Its methods tell `ledger` of each prompt that goes unanswered."""

    target: Target
    caching: str  # --features.

    @property
    def has_final(self) -> bool:
        """Whether it gives the final hidden state."""
        return True

    @property
    @abc.abstractmethod
    def usual_taps(self) -> Sequence[int]:
        """The layers to keep while it is not known which the drafters read."""

    @abc.abstractmethod
    def write_corpus(
        self,
        prompts: Sequence[Sequence[int]],
        home: Path,
        decoding: Decoding,
        ledger: RowLedger,
        progress: Progress,
    ) -> None: ...

    @abc.abstractmethod
    def hidden_states(self, corpus: Corpus, taps: tuple[int, ...]) -> HiddenStateSource:
        """For training, which closes it."""

    @abc.abstractmethod
    def record(
        self,
        requests: Sequence[Request],
        decoding: Decoding,
        taps: Sequence[int],
        ledger: RowLedger,
    ) -> Iterator[Record]: ...

    @abc.abstractmethod
    def with_taps(self, record: Record, taps: Sequence[int]) -> Record:
        """Adds hidden states that were not recorded."""

    def close(self) -> None:  # noqa: B027  Our decoder has nothing to close.
        pass


class OurDecoder(TargetBackend):
    @property
    def usual_taps(self) -> tuple[int, ...]:
        return recipe_taps(self.target.config.layers)

    def write_corpus(
        self,
        prompts: Sequence[Sequence[int]],
        home: Path,
        decoding: Decoding,
        ledger: RowLedger,
        progress: Progress,
    ) -> None:
        most = sum(map(len, prompts)) + len(prompts) * decoding.max_new_tokens
        size = features.cache_bytes(most, self.usual_taps, self.target)
        taps = self.usual_taps if features.worth_caching(self.caching, size, home) else ()
        write_corpus(self.target, prompts, home, decoding, taps=taps, progress=progress)

    def hidden_states(self, corpus: Corpus, taps: tuple[int, ...]) -> HiddenStateSource:
        return FromDecoder(self.target, taps)

    def record(
        self,
        requests: Sequence[Request],
        decoding: Decoding,
        taps: Sequence[int],
        ledger: RowLedger,
    ) -> Iterator[Record]:
        return replay.record(self.target, requests, decoding, taps)

    def with_taps(self, record: Record, taps: Sequence[int]) -> Record:
        return replay.with_taps(self.target, record, taps)


def _turn(number: int, prompt: Sequence[int]) -> Turn:
    return Turn(np.array(prompt, np.int32), token_key(prompt), where=f"Prompt {number + 1}")


@dataclasses.dataclass
class UsersEngine(TargetBackend):
    """It is asked only for what is not stored, so a study can go on after it has stopped."""

    extraction: Extraction
    wanted: Sequence[int]  # The layers for which our message starts it.

    @functools.cached_property
    def engine(self) -> FromEngine:
        return connect(self.extraction, self.target, self.wanted)

    @property
    def has_final(self) -> bool:
        options = self.extraction
        return self.engine.has_final if options.url else options.hidden_states == "vllm"

    @property
    def usual_taps(self) -> Sequence[int]:
        return self.engine.layers

    def _answerer(self, decoding: Decoding, ledger: RowLedger) -> Answerer:
        server, options = self.engine.server, self.extraction
        assert server
        endpoint = Endpoint(server, self.target, options.server.served_model)
        return served(endpoint, decoding, options.prefetch, ledger)

    def write_corpus(
        self,
        prompts: Sequence[Sequence[int]],
        home: Path,
        decoding: Decoding,
        ledger: RowLedger,
        progress: Progress,
    ) -> None:
        """Training caches the hidden states that it reads."""
        turns = [_turn(number, prompt) for number, prompt in enumerate(prompts)]
        write_turns(
            home, turns, self._answerer(decoding, ledger), self.target.provenance(), progress
        )

    def hidden_states(self, corpus: Corpus, taps: tuple[int, ...]) -> HiddenStateSource:
        cached = None if self.caching == "online" else corpus
        return open_source(self.extraction, self.target, cached, taps)

    def _read(self, texts: Sequence[np.ndarray], taps: Sequence[int]) -> Iterator[np.ndarray]:
        self.engine.choose(taps)
        return self.engine.read([Passage(n, tokens[:-1]) for n, tokens in enumerate(texts)])

    def record(
        self,
        requests: Sequence[Request],
        decoding: Decoding,
        taps: Sequence[int],
        ledger: RowLedger,
    ) -> Iterator[Record]:
        self.engine.choose(taps)  # If it lacks a layer, before anything is answered.
        answerer, layers = self._answerer(decoding, ledger), (*taps, self.target.config.layers)
        size, has_final = 4 * self.extraction.prefetch, self.engine.has_final
        for first in range(0, len(requests), size):  # A failure loses at most so many answers.
            turns = {r.number: _turn(r.number, r.prompt) for r in requests[first : first + size]}
            texts = {
                number: np.concatenate([turns[number].prompt, tokens], dtype=np.int32)
                for number, tokens, _ in answerer.answer(turns)
                if len(tokens)
            }
            states = self._read([*texts.values()], taps)
            for (number, tokens), own in zip(texts.items(), states, strict=True):
                start = len(turns[number].prompt)
                whole = replay.recorded(
                    self.target, number, tokens, start, layers, own, decoding, has_final
                )
                yield whole._replace(taps={tap: whole.taps[tap] for tap in taps})

    def with_taps(self, record: Record, taps: Sequence[int]) -> Record:
        (states,) = self._read([record.tokens], taps)
        added = {tap: states[:, i].astype(self.target.dtype) for i, tap in enumerate(taps)}
        return record._replace(taps={**record.taps, **added})

    def close(self) -> None:
        if "engine" in vars(self):
            self.engine.close()


def require_measured(record: Record) -> Record:
    """For sampled drafts, which are judged by the target's probability of each token."""
    require(
        not np.isnan(record.probability).any(),
        "Sampled drafts need the target's final hidden state, which SGLang does not give. Give "
        "--temperatures=0/0,1/0, or take the hidden states from vLLM.",
    )
    return record
