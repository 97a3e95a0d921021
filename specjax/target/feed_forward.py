"""The sublayers that take each token alone: an MLP, a mixture of experts, or both."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.ops.linear import Linear
from specjax.ops.matrices import unit_rms
from specjax.ops.norm import Norm
from specjax.ops.weights import Constant, Source
from specjax.target.architecture import ExpertsSpec, GroupedExpertsSpec, MlpAndExpertsSpec, MlpSpec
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
    if spec.normalized:
        shares /= shares.sum(-1, keepdims=True)
    return chosen, shares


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


class GroupedExperts(FeedForward):
    """DeepSeek-V3's (arXiv 2412.19437). A bias sways the choice of experts, not their shares."""

    def __init__(
        self, source: Source, spec: GroupedExpertsSpec, width: int, epsilon: float
    ) -> None:
        source, self.spec = source.scope("mlp"), spec
        exact = dataclasses.replace(source, dtype=jnp.float32)
        self.router = Linear(exact, {"gate": spec.experts}, width)
        self.bias = exact.variable("gate.e_score_correction_bias", spec.experts, kind=Constant)
        self.experts = Experts(source.scope("experts"), spec, width)
        self.shared = (
            Mlp(source.scope("shared_experts"), spec.shared, width) if spec.shared else None
        )

    def _choices(self, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        spec, scores = self.spec, jax.nn.sigmoid(logits)
        grouped = (scores + self.bias[...]).reshape(*scores.shape[:-1], spec.groups, -1)
        best_groups = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(-1), spec.active_groups)[1]
        is_open = (best_groups[..., None] == jnp.arange(spec.groups)).any(-2)
        offers = jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(scores.shape)
        chosen = jax.lax.top_k(offers, spec.active)[1]
        shares = jnp.take_along_axis(scores, chosen, axis=-1)
        if spec.normalized:
            shares /= shares.sum(-1, keepdims=True) + 1e-20
        return chosen, shares * spec.scale

    def __call__(
        self, x: jax.Array, norm: Norm, count: jax.Array | None, residual: jax.Array | None
    ) -> jax.Array:
        x = norm(x)
        y = self.experts(x, *self._choices(self.router(x.astype(jnp.float32), count)), count)
        return _added(self.shared(x, count, residual=y) if self.shared else y, residual)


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
    GroupedExpertsSpec: GroupedExperts,
    MlpAndExpertsSpec: MlpAndExperts,
}
