"""The sublayers that take each token alone: an MLP, a mixture of experts, or both."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.ops.linear import Linear
from specjax.ops.matrices import unit_rms
from specjax.ops.norm import Norm
from specjax.ops.weights import Source
from specjax.target.architecture import ExpertsSpec, MlpAndExpertsSpec, MlpSpec
from specjax.target.experts import Experts
from specjax.target.mlp import Mlp


class FeedForward(nnx.Module):
    """Built from (a layer's source, its spec, the width, epsilon)."""

    def __call__(
        self, x: jax.Array, norm: Norm, count: jax.Array | None, residual: jax.Array | None
    ) -> jax.Array:
        """Of `x` [B,T,D], which it normalises first. A `residual` is added to the result."""
        raise NotImplementedError


def _added(y: jax.Array, residual: jax.Array | None) -> jax.Array:
    return y if residual is None else residual + y


def _choices(logits: jax.Array, spec: ExpertsSpec) -> tuple[jax.Array, jax.Array]:
    """Each token's experts [B,T,A], and their shares."""
    shares, chosen = jax.lax.top_k(jax.nn.softmax(logits.astype(jnp.float32)), spec.active)
    return chosen, shares / shares.sum(-1, keepdims=True) if spec.normalized else shares


class DenseMlp(FeedForward):
    def __init__(self, source: Source, spec: MlpSpec, width: int, epsilon: float) -> None:
        self.mlp = Mlp(source.scope("mlp"), spec, width)

    def __call__(
        self, x: jax.Array, norm: Norm, count: jax.Array | None, residual: jax.Array | None
    ) -> jax.Array:
        return self.mlp(x, count, norm, residual)


class MixtureOfExperts(FeedForward):
    """Qwen's."""

    def __init__(self, source: Source, spec: ExpertsSpec, width: int, epsilon: float) -> None:
        source, self.spec = source.scope("mlp"), spec
        self.router = Linear(source, {"gate": spec.experts}, width)
        self.experts = Experts(source.scope("experts"), spec, width)
        if spec.shared:
            self.shared = Mlp(source.scope("shared_expert"), spec.shared, width)
            self.shared_gate = Linear(source, {"shared_expert_gate": 1}, width)

    def __call__(
        self, x: jax.Array, norm: Norm, count: jax.Array | None, residual: jax.Array | None
    ) -> jax.Array:
        x = norm(x)
        y = self.experts(x, *_choices(self.router(x, count), self.spec), count)
        if self.spec.shared:
            y += jax.nn.sigmoid(self.shared_gate(x, count)) * self.shared(x, count)
        return _added(y, residual)


class MlpAndExperts(FeedForward):
    """Gemma 4's."""

    def __init__(self, source: Source, spec: MlpAndExpertsSpec, width: int, epsilon: float) -> None:
        self.spec, self.epsilon, router = spec.experts, epsilon, source.scope("router")
        self.mlp = Mlp(source.scope("mlp"), spec.mlp, width)
        self.experts = Experts(source.scope("experts"), spec.experts, width)
        self.router = Linear(router, {"proj": self.spec.experts}, width)
        self.router_gain = router.variable("scale", width)
        self.expert_gains = router.variable("per_expert_scale", self.spec.experts)
        self.after_mlp = Norm(source, "post_feedforward_layernorm_1", width, epsilon)
        self.before_experts = Norm(source, "pre_feedforward_layernorm_2", width, epsilon)
        self.after_experts = Norm(source, "post_feedforward_layernorm_2", width, epsilon)

    def __call__(
        self, x: jax.Array, norm: Norm, count: jax.Array | None, residual: jax.Array | None
    ) -> jax.Array:
        routed = unit_rms(x, self.epsilon) * self.router_gain[...] * x.shape[-1] ** -0.5
        chosen, shares = _choices(self.router(routed, count), self.spec)
        shares *= self.expert_gains[...][chosen]
        sparse = self.after_experts(self.experts(self.before_experts(x), chosen, shares, count))
        return _added(self.after_mlp(self.mlp(x, count, norm)) + sparse, residual)


FEED_FORWARDS: dict[type, Any] = {
    MlpSpec: DenseMlp,
    ExpertsSpec: MixtureOfExperts,
    MlpAndExpertsSpec: MlpAndExperts,
}
