"""A model's own multi-token prediction head (arXiv 2412.19437), as a drafter.

With h the target's last hidden state after its final norm, and e the next token's embedding,

    z = N(Layer(W [N(e); N(h)])),   logits = U z,

and z is the next row's h. The layer is one of the target's own kind, and U is the target's head.
"""

from typing import Any

import jax
import jax.numpy as jnp

from specjax.drafters.autoregressive import Autoregressive, Count, RowNetwork
from specjax.drafters.blueprint import Blueprint, MtpConfig
from specjax.io.errors import require
from specjax.ops.linear import Linear
from specjax.ops.norm import Norm
from specjax.ops.weights import Reader, Source
from specjax.target.architecture import Architecture
from specjax.target.ends import with_gains
from specjax.target.layers import DecoderLayer
from specjax.target.loading import Target
from specjax.target.mtp import HEAD_LAYOUTS


class MtpNetwork(RowNetwork):
    def __init__(self, source: Source, config: MtpConfig, target: Architecture) -> None:
        source = with_gains(source, target.conventions)
        self.config, width, epsilon = config, config.decoder.width, config.decoder.epsilon
        self.embedding_norm = Norm(source, "pre_fc_norm_embedding", width, epsilon)
        self.feature_norm = Norm(source, "pre_fc_norm_hidden", width, epsilon)
        self.fuse = Linear(source, {"fc": width}, 2 * width)
        self.layer = DecoderLayer(source.scope("layers.0"), target.mtp_layer, width, epsilon)
        self.norm = Norm(source, "norm", width, epsilon)

    def read(self, hidden_states: jax.Array, count: Count = None) -> jax.Array:
        return hidden_states[:, :, 0]

    def project(
        self, feature: jax.Array, embedded: jax.Array, positions: jax.Array, count: Count = None
    ) -> tuple[jax.Array, Any]:
        if HEAD_LAYOUTS[self.config.layout].hides_first_token:
            embedded = jnp.where(positions[..., None] == 0, 0, embedded)
        pair = jnp.concatenate([self.embedding_norm(embedded), self.feature_norm(feature)], -1)
        x = self.fuse(pair, count)
        qkv, gates = self.layer.mixer.project(x, self.layer.attention_norm, positions, count)
        return qkv, (x, gates)

    def finish(
        self, carried: Any, mixed: jax.Array, count: Count = None
    ) -> tuple[jax.Array, jax.Array]:
        x, gates = carried
        z = self.norm(self.layer.finish(x, self.layer.mixer.finish(mixed, gates), count))
        return z, z


class MtpDrafter(Autoregressive):
    def __init__(
        self, blueprint: Blueprint, read: Reader, target: Target, trainable: bool = False
    ) -> None:
        super().__init__(blueprint, read, target, trainable)
        config = blueprint.network
        assert isinstance(config, MtpConfig)
        require(
            config.layout == target.architecture.mtp_layout,
            f"This MTP head is in {config.layout}'s layout, for another family than that of "
            f"{target.identity.name}.",
        )
        self.network = MtpNetwork(target.source(read, trainable), config, target.architecture)
