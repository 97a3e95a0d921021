"""EAGLE-3 (arXiv 2503.01840): one layer that drafts a token at a time.

Row t pairs a feature f = W [h_t¹; …; h_tᶠ] of the target's hidden states with the embedding e of
token t + 1, and predicts token t + 2:

    u = f + W_O Attention([N(e); N(f)]),   f′ = u + SwiGLU(N(u)),   logits = U N(f′).

The next row takes f′ and the drafted token.

Three options are ours, for small targets and short training. `standardized` centres and scales each
tapped channel, and `rescaled` does so by a linear map. `primed` adds P N(e) to u: otherwise a row
learns which token it follows only through the target's few, narrow value heads.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.drafters.autoregressive import Autoregressive, Count, RowNetwork
from specjax.drafters.blueprint import Blueprint, EagleConfig
from specjax.drafters.learned import new_standardizer
from specjax.ops.linear import Linear
from specjax.ops.norm import Norm
from specjax.ops.weights import Reader, Source
from specjax.target.layers import Layer
from specjax.target.loading import Target


class EagleNetwork(RowNetwork):
    layer: Layer

    def __init__(self, source: Source, config: EagleConfig) -> None:
        self.config, shape = config, config.decoder
        width, epsilon, taps = shape.width, shape.epsilon, len(config.taps)
        self.standardize = new_standardizer(source, config)
        self.joint_norm = (
            Norm(source, "input_norm", taps * width, epsilon) if config.joint_norm else None
        )
        self.tap_norms = nnx.List(
            Norm(source, f"fc_norm.{tap}", width, epsilon) for tap in range(taps * config.tap_norms)
        )
        self.fuse = Linear(source, {"fc": width}, taps * width)
        self.layer = Layer(source.scope("layers.0"), shape, shape.windows[0], inputs=2 * width)
        self.primer = Linear(source, {"primer.proj": width}, width) if config.primed else None
        self.feature_norm = Norm(source, "layers.0.hidden_norm", width, epsilon)
        self.norm = Norm(source, "norm", width, epsilon)

    def read(self, hidden_states: jax.Array, count: Count = None) -> jax.Array:
        x = self.standardize(hidden_states) if self.standardize else hidden_states
        x = x.reshape(*x.shape[:2], -1)
        x = self.joint_norm(x) if self.joint_norm else x
        if self.tap_norms:
            parts = zip(self.tap_norms, jnp.split(x, len(self.tap_norms), axis=-1), strict=True)
            x = jnp.concatenate([norm(part) for norm, part in parts], axis=-1)
        return self.fuse(x, count)

    def _pair(self, feature: jax.Array, embedded: jax.Array) -> jax.Array:
        return jnp.concatenate(
            [self.layer.attention_norm(embedded), self.feature_norm(feature)], -1
        )

    def project(
        self, feature: jax.Array, embedded: jax.Array, positions: jax.Array, count: Count = None
    ) -> tuple[jax.Array, Any]:
        return self.layer.qkv(self._pair(feature, embedded), count), (feature, embedded)

    def keys_and_values(
        self, feature: jax.Array, embedded: jax.Array, positions: jax.Array, count: Count = None
    ) -> jax.Array:
        return self.layer.qkv(self._pair(feature, embedded), count, skip=1)

    def finish(
        self, carried: Any, mixed: jax.Array, count: Count = None
    ) -> tuple[jax.Array, jax.Array]:
        feature, embedded = carried
        residual = self.feature_norm(feature) if self.config.normed_residual else feature
        if self.primer:
            residual = self.primer(
                embedded, count, norm=self.layer.attention_norm, residual=residual
            )
        x = self.layer.finish(residual, mixed, count)
        normed = self.norm(x)
        return (
            normed if self.config.normed_feedback else x,
            normed if self.config.output_norm else x,
        )


class EagleDrafter(Autoregressive):
    def __init__(
        self, blueprint: Blueprint, read: Reader, target: Target, trainable: bool = False
    ) -> None:
        super().__init__(blueprint, read, target, trainable)
        assert isinstance(blueprint.network, EagleConfig)
        self.network = EagleNetwork(target.source(read, trainable), blueprint.network)
