"""Where training gets the target's hidden states: our decoder, a cache on disk, or an engine.

For n tokens they are [n, F + 1, D] in bfloat16. Row t is the state after reading token t: the
outputs of the F chosen layers, which the code calls taps, and then the final hidden state, after
the target's last norm, from which its output head makes the teacher's logits.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax.ops.mesh import to_host
from specjax.ops.pieces import bucket
from specjax.target.decoder import Decoder
from specjax.target.loading import Target
from specjax.target.shape import DecoderConfig

# A pytree that a compiled step can call: from the arguments of `Decoder.read` to [B,T,F+1,D].
Forward = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


class Passage(NamedTuple):
    """The beginning of one of a corpus's samples."""

    number: int  # The sample's place in the corpus.
    tokens: np.ndarray  # [n]


class HiddenStateSource(abc.ABC):
    taps: tuple[int, ...]
    has_final = True  # If not, the final hidden state is zeros, and there is no teacher.

    @abc.abstractmethod
    def read(self, passages: Sequence[Passage]) -> Iterable[np.ndarray]:
        """The hidden states of each, in order, on the host.

        Training asks for a batch while the devices work on the one before. The cache asks for a
        shard, and keeps it.
        """

    def forward(self) -> Forward | None:
        """If they can be computed on the devices, training does so in its step, and reads none."""
        return None

    def expect(self, passages: Sequence[Passage]) -> None:  # noqa: B027  Few need it.
        """These will be read next, so a slow source may begin on them."""

    def close(self) -> None:  # noqa: B027
        """Nothing more will be read."""


def with_final(taps: tuple[int, ...], config: DecoderConfig) -> tuple[int, ...]:
    """One past the last layer is the tap of the final hidden state."""
    return (*taps, config.layers)


@functools.partial(jax.jit, static_argnames="taps")
def compute(
    decoder: Decoder,
    tokens: jax.Array,  # [B,T]
    length: jax.Array,  # [B]
    taps: tuple[int, ...],
    positions: jax.Array | None = None,  # [B,T], if rows are packed.
) -> jax.Array:
    """[B,T,F+1,D], rounded to bfloat16 so that they are the same from any source."""
    states = decoder.read(tokens, length, with_final(taps, decoder.config), positions)
    return states.astype(jnp.bfloat16)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DecoderForward:
    decoder: Decoder
    taps: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def __call__(self, tokens: jax.Array, length: jax.Array, positions: jax.Array) -> jax.Array:
        return compute(self.decoder, tokens, length, self.taps, positions)


class FromDecoder(HiddenStateSource):
    """Runs the target here. Nothing else in training touches its layers."""

    def __init__(self, target: Target, taps: tuple[int, ...]) -> None:
        self._target, self.taps = target, taps

    def forward(self) -> Forward:
        return DecoderForward(self._target.decoder, self.taps)

    def read(self, passages: Sequence[Passage]) -> Iterable[np.ndarray]:
        unit = self._target.backend.tuning.capacity_step
        for _, tokens in passages:
            length = len(tokens)
            padded = np.pad(tokens, (0, bucket(length, unit) - length))[None]
            states = compute(self._target.decoder, padded, np.array([length], np.int32), self.taps)
            yield to_host(states)[0, :length]
