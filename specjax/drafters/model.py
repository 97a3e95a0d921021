"""The classic drafter (arXiv 2211.17192): a smaller model with the target's tokenizer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from specjax.drafters.interface import Commit, History
from specjax.drafters.stepwise import Cursor, Level, Scores, Stepwise
from specjax.ops.span import Kept, chain
from specjax.ops.state import LayerState
from specjax.target.decoder import Decoder


class ModelState(NamedTuple):
    layers: list[LayerState]
    known: jax.Array  # [B]: earlier positions are cached, and right as far as drafts are accepted.


class ModelDrafter(Stepwise):
    budget, max_budget, branches = 5, None, False

    def __init__(self, decoder: Decoder, vocabulary: int) -> None:
        """`vocabulary` is the target's: models of one family pad their tables differently."""
        self.decoder, self.vocabulary = decoder, min(vocabulary, decoder.config.vocabulary)

    def start(self, batch: int, capacity: int) -> ModelState:
        return ModelState(self.decoder.new_states(batch, capacity), jnp.zeros(batch, jnp.int32))

    def observe(self, state: ModelState, commit: Commit) -> ModelState:
        """Runs what drafting has not: the prompt, or the last draft of a round that took all."""
        end = commit.start + commit.count

        def catch_up(state: ModelState) -> ModelState:
            span = chain(state.known, end - state.known, commit.tokens.shape[1] - 1)
            places = span.positions - commit.start[:, None]
            tokens = jnp.take_along_axis(commit.tokens, places, axis=1, mode="clip")
            layers = self.decoder(tokens, span, state.layers).states
            return ModelState(self.decoder.commit(layers, Kept(span.start, span.count)), end)

        # A loop that runs at most once. Unlike a branch, it does not copy the caches.
        state = state._replace(known=jnp.clip(state.known, commit.start, end))
        return jax.lax.while_loop(lambda state: (state.known < end).any(), catch_up, state)

    def begin(self, state: ModelState, history: History, depth: int, width: int) -> Cursor:
        """Drafts go into copies of the states that could not take them back, by their index."""
        copies = {index: own for index, own in enumerate(state.layers) if not own.rewinds}
        return Cursor(state, copies, ())

    def expand(self, cursor: Cursor, history: History, level: Level) -> tuple[Scores, Cursor]:
        (before, known), copies = cursor.state, cursor.shared
        span = chain(history.length - 1 + level.depth, level.count, 1)
        decoded = self.decoder(
            level.tokens, span, [copies.get(i, own) for i, own in enumerate(before)]
        )
        after = self.decoder.commit(decoded.states, Kept(span.start, span.count))
        layers = [before[index] if index in copies else own for index, own in enumerate(after)]
        # If drafts go into copies, `observe` has to run the accepted ones again.
        state = ModelState(layers, known if copies else known + level.count)
        logits = self.decoder.head(decoded.final, level.count)[..., : self.vocabulary]
        scores = Scores(logits.astype(jnp.float32), jnp.arange(self.vocabulary))
        return scores, Cursor(state, {index: after[index] for index in copies}, ())
