"""One decoder for every family, built from its table of layers."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.ops.span import Kept, Span, chain
from specjax.ops.state import LayerState
from specjax.ops.weights import Source
from specjax.target.architecture import Architecture, plain_architecture
from specjax.target.ends import Ends, with_gains
from specjax.target.layers import DecoderLayer, LayerEmbeddings
from specjax.target.mixer import ForwardPass
from specjax.target.shape import DecoderConfig


class Decoded(NamedTuple):
    final: jax.Array  # [B,T,D]: the last hidden state, after the final norm.
    hidden_states: jax.Array  # [B,T,F,D]: of the tapped layers.
    states: list[LayerState]  # Not yet committed.


def _tapped(streams: list[jax.Array], taps: tuple[int, ...]) -> jax.Array:
    """[B,T,F,D], of `streams` [B,T,D] that begin with the embedding. F may be 0."""
    if not taps:
        return streams[0][:, :, None][:, :, :0]
    return jnp.stack([streams[tap + 1] for tap in taps], 2)


class Decoder(Ends):
    def __init__(
        self, source: Source, config: DecoderConfig, architecture: Architecture | None = None
    ) -> None:
        """Without an `architecture`, it is the plain one that `config` describes."""
        architecture = architecture or plain_architecture(config)
        super().__init__(source, config, architecture.conventions)
        body = with_gains(source, architecture.conventions).scope("model")
        specs = architecture.layers
        self.layers = nnx.List(
            DecoderLayer(
                body.scope(f"layers.{index}"), spec, config.width, config.epsilon, index=index
            )
            for index, spec in enumerate(specs)
        )
        own = specs[0].own_embedding
        self.layer_embeddings = (
            LayerEmbeddings(body, config, architecture.layer_vocabulary, own) if own else None
        )
        # For each layer, the one whose state it uses. Those that borrow come last.
        self.owners = tuple(
            index if spec.lender is None else spec.lender for index, spec in enumerate(specs)
        )

    def new_states(self, batch: int, capacity: int) -> list[LayerState]:
        owning = (self.layers[index] for index in sorted(set(self.owners)))
        states = (layer.mixer.new_state(batch, capacity, self.embedding.dtype) for layer in owning)
        return [state.sharded(self.mesh) for state in states]

    def commit(self, states: list[LayerState], kept: Kept) -> list[LayerState]:
        return [state.commit(kept, self.backend) for state in states]

    def __call__(
        self, tokens: jax.Array, span: Span, states: list[LayerState], taps: tuple[int, ...] = ()
    ) -> Decoded:
        """Runs new tokens [B,T]: a prompt, one token or a draft.

        Tap l is the hidden state after zero-based layer l. One past the last is `final`, and −1 is
        the embedding.
        """
        x, forward, states = self.embedding(tokens), ForwardPass(span), list(states)
        embedded = self.layer_embeddings(tokens, x, span.count) if self.layer_embeddings else None
        streams = [x]
        for index, (layer, owner) in enumerate(zip(self.layers, self.owners, strict=True)):
            own = None if embedded is None else embedded[:, :, index]
            x, states[owner] = layer(x, states[owner], forward, own)
            streams.append(x)
        streams.append(self.norm(x))
        return Decoded(streams[-1], _tapped(streams, taps), states)

    def read(
        self,
        tokens: jax.Array,  # [B,T]
        length: jax.Array,  # [B]
        taps: tuple[int, ...],
        positions: jax.Array | None = None,  # [B,T], if rows are packed. Recurrent layers' are not.
    ) -> jax.Array:
        """The hidden states [B,T,F,D] of whole sequences."""
        batch, size = tokens.shape
        span = dataclasses.replace(chain(jnp.zeros(batch, jnp.int32), length, size), whole=True)
        span = span if positions is None else dataclasses.replace(span, positions=positions)
        independent = not self.layer_embeddings and len(set(self.owners)) == len(self.layers)
        if not (self.mesh and self.mesh.fully_sharded and independent):
            return self(tokens, span, self.new_states(batch, size), taps).hidden_states

        # Unrolled, XLA may gather every layer's weights at once. A scan gathers one at a time.
        def run(structure: Any, x: jax.Array, weights: list) -> tuple[jax.Array, jax.Array]:
            layer = jax.tree.unflatten(structure, weights)
            x, _ = layer(x, layer.mixer.new_state(batch, size, x.dtype), ForwardPass(span))
            return x, x

        streams = [self.embedding(tokens)]
        for _, group in itertools.groupby(self.layers, lambda layer: layer.spec):
            weights, structures = zip(*map(jax.tree.flatten, group), strict=True)
            stacked = list(map(jnp.stack, zip(*weights, strict=True)))
            _, outputs = jax.lax.scan(functools.partial(run, structures[0]), streams[-1], stacked)
            streams += jnp.unstack(outputs)
        streams.append(self.norm(streams[-1]))
        return _tapped(streams, taps)
