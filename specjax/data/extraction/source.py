"""What all engines' hidden states need: checks, the final norm, and asking ahead.

Layers are numbered as our taps are: layer l is the output of zero-based block l, and −1 is the
embedding. An engine's last layer, L − 1, is before the final norm.
"""

import abc
import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax.data.hidden_states import HiddenStateSource, Passage
from specjax.io.errors import UserError, require
from specjax.io.http import Server
from specjax.ops.mesh import to_host
from specjax.ops.pieces import bucket
from specjax.target.ends import Ends
from specjax.target.loading import Target

SCORED = 16  # The most positions whose logits a check makes at a time.


class Extracted(NamedTuple):
    states: np.ndarray  # [n,layers,D], in the engine's own type.
    greedy: Sequence[int] = ()  # The token that the engine chose after each of the last rows.


@jax.jit
def _normalize(ends: Ends, last: jax.Array) -> jax.Array:
    return ends.norm(last)


@jax.jit
def _logits(ends: Ends, last: jax.Array, count: jax.Array) -> jax.Array:
    final = ends.norm(last).astype(ends.embedding.dtype)
    return ends.head(final[None], count[None])[0].astype(jnp.float32)


def _padded(rows: np.ndarray, size: int) -> np.ndarray:
    return np.pad(rows.astype(np.float32), ((0, size - len(rows)), (0, 0)))


def layers_for(taps: Iterable[int], target: Target) -> list[int]:
    """Those that give `taps` and the final hidden state."""
    last = target.config.layers - 1
    return sorted({min(tap, last) for tap in taps} | {last})


class FromEngine(HiddenStateSource):
    """A subclass sets `layers` when it opens, and extracts one sequence at a time."""

    layers: tuple[int, ...]  # Ascending.
    server: Server | None = None  # If it is running, and so can answer prompts too.

    def __init__(self, target: Target, title: str, prefetch: int) -> None:
        require(
            jax.process_count() == 1,
            "Several hosts cannot take hidden states from an engine. Cache them first, with "
            "`specjax data --hidden_states --features=cached` on one host.",
        )
        self.target, self.title, self.taps = target, title, ()
        self._prefetch, self._pool = prefetch, ThreadPoolExecutor(prefetch)
        self._expected: dict[bytes, Future[Extracted]] = {}
        self._is_closed = False

    @abc.abstractmethod
    def extract(self, tokens: np.ndarray) -> Extracted:
        """Called from several threads at once."""

    @abc.abstractmethod
    def remedy(self, taps: Sequence[int]) -> str:
        """How to get hidden states that include `taps`."""

    def choose(self, taps: Sequence[int]) -> None:
        """Settles what `read` gives."""
        depth = self.target.config.layers
        available = {*self.layers, depth} if self.has_final else set(self.layers)
        if lacking := sorted(set(taps) - available):
            raise UserError(
                f"{self.title} has the hidden states after layers {list(self.layers)}, and those "
                f"after {lacking} are needed. {self.remedy(taps)}"
            )
        self.taps = tuple(taps)

    def require_sound(self, states: np.ndarray, tokens: int) -> None:
        width, name = self.target.config.width, self.target.identity.name
        require(
            states.ndim == 3 and states.shape[-1] == width,
            f"{self.title} has hidden states of shape {list(states.shape)}, and those of {name} "
            f"are {width} wide. It has another model: check --target.",
        )
        require(
            states.shape[1] == len(self.layers),
            f"{self.title} gave the hidden states of {states.shape[1]} layers, not of the "
            f"{len(self.layers)} that it is said to have. {self.remedy(self.taps or self.layers)}",
        )
        cure = (
            "Engines do that with prefix caching, and with some hybrid models or float16. Turn "
            "prefix caching and chunked prefill off, and use bfloat16."
        )
        require(
            len(states) == tokens,
            f"{self.title} gave {len(states)} rows of hidden states for {tokens} tokens. {cure}",
        )
        faults = {"NaN or infinite": ~np.isfinite(states).all(-1), "all zeros": ~states.any(-1)}
        for fault, found in faults.items():
            if found.any():
                row, column = np.argwhere(found)[0]
                raise UserError(
                    f"{self.title} gave a hidden state that is {fault}, at token {row + 1} of "
                    f"{tokens} after layer {self.layers[column]}. {cure}"
                )

    def logits(self, states: np.ndarray) -> np.ndarray:
        """[n,V]: of our norm and head, on n ≤ `SCORED` rows of the engine's hidden states."""
        last = _padded(states[:, -1], SCORED)
        return to_host(_logits(self.target.ends, last, np.int32(len(states))))[: len(states)]

    def mismatch(self, evidence: str) -> UserError:
        return UserError(
            f"{self.title} does not agree with the final norm and head of "
            f"{self.target.identity.name}: {evidence}. It has another model, or its last layer is "
            "not the model's last, or we misread this family's norm or logits. Check --target, "
            "--served_model and --layer_ids."
        )

    def require_greedy(self, extracted: Extracted) -> None:
        """The engine's greedy tokens must be the best of our head, but for rounding."""
        if count := len(extracted.greedy):
            logits = self.logits(extracted.states[-count:])
            tokens = np.array(extracted.greedy)
            if tokens.max() >= logits.shape[1]:
                raise self.mismatch(f"it chose token {tokens.max()}, which the head lacks")
            gaps = logits.max(-1) - logits[np.arange(count), tokens]
            if not (gaps <= 0.25 + 0.02 * np.abs(logits).max(-1)).all():
                raise self.mismatch(f"the logit of its greedy token is {gaps.max():.2g} below best")

    def _as_ours(self, extracted: Extracted) -> np.ndarray:
        """[n,F+1,D], as `HiddenStateSource.read` gives them."""
        self.require_greedy(extracted)
        states = extracted.states
        columns = dict(zip(self.layers, states.swapaxes(0, 1), strict=True))
        final = np.zeros_like(states[:, 0])
        if self.has_final:
            last = _padded(states[:, -1], bucket(len(states), 256))
            final = to_host(_normalize(self.target.ends, last))[: len(states)]
        chosen = [*(columns.get(tap, final) for tap in self.taps), final]
        return np.stack([column.astype(jnp.bfloat16) for column in chosen], 1)

    def _ask(self, passage: Passage) -> Future[Extracted]:
        asked = self._expected.pop(passage.tokens.tobytes(), None)
        return asked or self._pool.submit(self.extract, passage.tokens)

    def expect(self, passages: Sequence[Passage]) -> None:
        for passage in passages:
            self._expected[passage.tokens.tobytes()] = self._ask(passage)

    def read(self, passages: Sequence[Passage]) -> Iterator[np.ndarray]:
        asking = map(self._ask, passages)
        waiting = collections.deque(itertools.islice(asking, self._prefetch))
        while waiting:
            extracted = waiting.popleft().result()
            waiting.extend(itertools.islice(asking, 1))
            yield self._as_ours(extracted)

    def require_open(self) -> None:
        """Ends the retries of a request that nobody waits for."""
        require(not self._is_closed, f"{self.title} is no longer asked.")

    def close(self) -> None:
        """Waits for the requests that were sent, so that their files are removed."""
        self._is_closed = True
        self._pool.shutdown(cancel_futures=True)
        self._expected.clear()
