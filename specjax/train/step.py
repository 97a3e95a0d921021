"""One update: the recipe's loss on a batch, and the optimiser."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from specjax.drafters.block import BlockDrafter
from specjax.drafters.recipes import Recipe
from specjax.settings import Optimizer
from specjax.train import losses
from specjax.train.batches import Batch

_WARM_UP = 0.04


class TrainState(NamedTuple):
    parameters: Any  # The backbone's, in float32.
    optimizer: optax.OptState


def targets(batch: Batch, drafts: int) -> tuple[jax.Array, jax.Array]:
    """The positions [B,A,K] that each block predicts, and which of them are in the answer."""
    positions = batch.anchors[..., None] + 1 + jnp.arange(drafts)
    last = batch.length[:, None, None] - 1
    return jnp.minimum(positions, last), positions <= last


def _take(rows: jax.Array, positions: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, where: row[where])(rows, positions)


def batch_loss(drafter: BlockDrafter, batch: Batch, recipe: Recipe) -> jax.Array:
    logits = drafter.teacher_forced(batch.tokens, batch.features[:, :, :-1], batch.anchors)
    positions, mask = targets(batch, logits.shape[2])
    if recipe.loss == "ce":
        ids, labels = drafter.ids[...], _take(batch.tokens, positions)
        columns = jnp.minimum(jnp.searchsorted(ids, labels), len(ids) - 1)
        terms = losses.cross_entropy(logits, jnp.where(ids[columns] == labels, columns, -1))
    else:  # The target predicted each token from the position before it.
        hidden = batch.features[:, :, -1].astype(logits.dtype)
        if positions[0].size < hidden.shape[1]:  # Run the head on whichever rows are fewer.
            teacher = drafter.head(_take(hidden, positions - 1))
        else:
            teacher = _take(drafter.head(hidden), positions - 1)
        terms = losses.soft_labels(logits, teacher.astype(jnp.float32) / recipe.teacher_temperature)
    weights = losses.WEIGHTINGS[recipe.weighting](terms, mask)
    return losses.total(terms, weights, (recipe.loss, recipe.weighting) == ("ce", "dpace"))


def schedule(peak: float, steps: int) -> optax.Schedule:
    warm_up = max(1, round(_WARM_UP * steps))
    return optax.warmup_cosine_decay_schedule(
        peak / warm_up, peak, warm_up, max(steps, warm_up + 1)
    )


def optimizer(name: Optimizer, rate: optax.Schedule) -> optax.GradientTransformation:
    def matrices(parameters: Any) -> Any:
        def choose(path: jax.tree_util.KeyPath, _: jax.Array) -> Any:
            is_matrix = "['weight']" in jax.tree_util.keystr(path)
            return optax.contrib.MuonDimensionNumbers(1, 0) if is_matrix else None

        return jax.tree.map_with_path(choose, parameters)

    # Four preconditioned Newton-Schulz iterations, not five: on a CPU they rival the step itself.
    muon = optax.contrib.muon(
        rate,
        ns_steps=4,
        beta=0.9,
        preconditioning="aol",
        consistent_rms=0.2,  # So that it shares AdamW's learning rate.
        muon_weight_dimension_numbers=matrices,
    )
    update = muon if name == "muon" else optax.adamw(rate, weight_decay=0)
    return optax.chain(optax.clip_by_global_norm(1.0), update)


def with_parameters(drafter: BlockDrafter, parameters: Any) -> BlockDrafter:
    copy = nnx.clone(drafter)
    nnx.update(copy, parameters)
    return copy


def initial_state(drafter: BlockDrafter, transform: optax.GradientTransformation) -> TrainState:
    trained = {"backbone": nnx.to_pure_dict(nnx.state(drafter.backbone, nnx.Param))}
    parameters = jax.tree.map(jnp.copy, trained)  # Steps donate them.
    return TrainState(parameters, transform.init(parameters))


def make_step(
    recipe: Recipe, transform: optax.GradientTransformation
) -> Callable[[TrainState, BlockDrafter, Batch], tuple[TrainState, dict[str, jax.Array]]]:
    def step(
        state: TrainState, drafter: BlockDrafter, batch: Batch
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        def objective(parameters: Any) -> jax.Array:
            return batch_loss(with_parameters(drafter, parameters), batch, recipe)

        loss, gradients = jax.value_and_grad(objective)(state.parameters)
        updates, moments = transform.update(gradients, state.optimizer, state.parameters)
        metrics = {"loss": loss, "gradient_norm": optax.tree.norm(gradients)}
        return TrainState(optax.apply_updates(state.parameters, updates), moments), metrics

    return jax.jit(step, donate_argnums=0)
