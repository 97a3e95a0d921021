"""A model's two ends, which are all that a drafter borrows of its weights."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from specjax.ops.linear import Embedding, Linear
from specjax.ops.norm import LayerNorm, Norm
from specjax.ops.weights import Source
from specjax.target.architecture import Conventions
from specjax.target.shape import DecoderConfig

EMBEDDING, NORM, HEAD = "model.embed_tokens", "model.norm", "lm_head"


def with_gains(source: Source, conventions: Conventions) -> Source:
    return dataclasses.replace(source, gain_offset=float(conventions.gains_less_one))


class OutputHead(Linear):
    """From the final hidden state to logits, scaled and capped as the family does."""

    def __init__(
        self, source: Source, name: str, tokens: int, width: int, conventions: Conventions
    ) -> None:
        super().__init__(source, {name: tokens}, width)
        self.conventions = conventions

    def __call__(self, x: jax.Array, count: jax.Array | None = None, **fused: Any) -> jax.Array:
        logits, own = super().__call__(x, count, **fused), self.conventions
        if own.logit_scale != 1:
            logits *= own.logit_scale
        return own.soft_cap * jnp.tanh(logits / own.soft_cap) if own.soft_cap else logits

    def over(self, tokens: np.ndarray, source: Source) -> "OutputHead":
        """A head for only those `tokens`, in the type and for the back end of `source`."""
        source = dataclasses.replace(source, read=lambda *_: self.matrix()[tokens])
        return OutputHead(source, HEAD, len(tokens), self.inputs, self.conventions)


class Ends(nnx.Module):
    """The embedding, the final norm and the output head."""

    def __init__(self, source: Source, config: DecoderConfig, conventions: Conventions) -> None:
        self.config, self.mesh, self.backend = config, source.mesh, source.backend
        source, tokens, width = with_gains(source, conventions), config.vocabulary, config.width
        self.embedding = Embedding(source, tokens, width, EMBEDDING, conventions.embedding_scale)
        norm = LayerNorm if conventions.centered else Norm
        self.norm = norm(source, NORM, width, config.epsilon)
        name = EMBEDDING if config.tied_head else HEAD
        self.head = OutputHead(source, name, tokens, width, conventions)
