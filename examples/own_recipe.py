"""A recipe of one's own, with a new head and a new weighting. From the repository's root:

specjax check --conformance --recipe=examples.own_recipe:bottleneck
specjax train --recipe=examples.own_recipe:bottleneck --data=CORPUS --output=RUN
specjax eval  --recipe=examples.own_recipe:bottleneck --drafters=RUN
"""

import jax
import jax.numpy as jnp

from specjax.custom import DecoderConfig, Head, HeadConfig, HeadInput, Linear, Recipe, Source, Terms


class Bottleneck(Head):
    """Corrects a draft from its state and the target's embedding of the token before it."""

    def __init__(
        self, source: Source, config: HeadConfig, shape: DecoderConfig, outputs: int
    ) -> None:
        self.narrow = Linear(source, {"bottleneck.narrow": config.rank}, 2 * shape.width)
        self.project = Linear(source, {"bottleneck.project": outputs}, config.rank)

    def __call__(self, memory: jax.Array, given: HeadInput) -> tuple[jax.Array, jax.Array]:
        both = jnp.concatenate([given.state, given.embedded], axis=-1)
        return memory, jax.nn.silu(self.narrow(both, given.count))


def harmonic(terms: Terms, mask: jax.Array) -> jax.Array:
    """Draft k weighs 1/k."""
    return mask / (1 + jnp.arange(mask.shape[-1]))


bottleneck = Recipe(head=Bottleneck, shifted=True, loss="kl", weighting=harmonic)
