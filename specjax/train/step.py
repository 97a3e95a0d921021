"""One update: the recipe's loss on a batch, and the optimiser."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from specjax.data.hidden_states import Forward
from specjax.drafters.learned import Learned
from specjax.drafters.settings import Recipe
from specjax.ops.mesh import Mesh
from specjax.ops.pieces import MAX_VALUES, piecewise
from specjax.ops.trees import take
from specjax.ops.weights import gathered
from specjax.train import losses
from specjax.train.batches import TrainingBatch, targets, with_hidden_states
from specjax.train.optimizers import optimizer, schedule


class TrainState(NamedTuple):
    parameters: dict[str, jax.Array]  # By their stored names, in float32.
    optimizer: optax.OptState


def batch_loss(
    drafter: Learned,
    batch: TrainingBatch,
    recipe: Recipe,
    progress: jax.Array | float,
    rematerialize: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """The sums of the weighted losses and of the weights."""
    parts = [(drafter, batch)]
    if batch.shallow:
        anchors, ends = batch.shallow
        parts.append((drafter.for_first_draft(), batch._replace(anchors=anchors, ends=ends)))
    with jax.named_scope("drafter"):
        drafted = [
            (
                own.unroll(batch.tokens, batch.taps, part.anchors, batch.positions, rematerialize),
                *targets(part, own.trained_drafts),
            )
            for own, part in parts
        ]
    drafter = gathered(drafter, drafter.mesh)  # Or each piece of the loss would gather the head.
    most = drafter.target_head.backend.tuning.loss_values
    ids, hidden = drafter.ids[...], batch.final.astype(drafter.embedding.dtype)
    columns = jnp.full(len(drafter.embedding.table), -1).at[ids].set(jnp.arange(len(ids)))
    # Blocks overlap, so the teacher's logits are made once for each position if they fit.
    length, drafts = hidden.shape[1], sum(mask[0].size for *_, mask in drafted)
    is_whole = length < drafts and length * len(ids) <= MAX_VALUES
    rows = drafter.target_head(hidden) if is_whole else hidden

    @jax.named_scope("loss")
    def blocks(some: tuple) -> tuple[jax.Array, jax.Array]:
        unrolled, positions, mask = some
        teacher = take(rows, positions - 1)  # It predicted each token from the position before.
        teacher = (teacher if is_whole else drafter.target_head(teacher)).astype(jnp.float32)
        lesson = losses.Lesson(
            columns[take(batch.tokens, positions)], teacher / recipe.teacher_temperature
        )
        return losses.objective(recipe, drafter.forecast(unrolled), lesson, mask, progress)

    sums = [piecewise(blocks, own, own[-1].shape[-1] * len(ids), most) for own in drafted]
    loss, weight = (jnp.concatenate(own, axis=1).sum() for own in zip(*sums, strict=True))
    return loss, weight


def state_shapes(
    drafter: Learned, transform: optax.GradientTransformation, mesh: Mesh | None
) -> TrainState:
    """Shapes, types and shardings. The optimiser's moments lie as their parameters do."""

    def placed(path: jax.tree_util.KeyPath, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        single = jax.sharding.SingleDeviceSharding(jax.devices()[0])
        sharding = mesh.of_weight(str(getattr(path[-1], "key", "")), x.shape) if mesh else single
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    shapes = jax.eval_shape(lambda p: TrainState(p, transform.init(p)), drafter.tensors(nnx.Param))
    return jax.tree.map_with_path(placed, shapes)


def initial_state(
    drafter: Learned, transform: optax.GradientTransformation, shapes: TrainState
) -> TrainState:
    shardings = jax.tree.map(lambda x: x.sharding, shapes)
    start = jax.jit(lambda p: TrainState(p, transform.init(p)), out_shardings=shardings)
    return start(drafter.tensors(nnx.Param))


def without_parameters(drafter: Learned) -> Learned:
    """What of a drafter stays frozen. The `TrainState` has the rest, so it is not kept twice."""
    return drafter.with_tensors(dict.fromkeys(drafter.tensors(nnx.Param)))


def make_step(
    recipe: Recipe, transform: optax.GradientTransformation, shapes: TrainState, rematerialize: bool
) -> Callable:
    """The update for a batch `in_microbatches`. It does not depend on how many those are."""
    shardings = jax.tree.map(lambda x: x.sharding, shapes)

    def step(
        state: TrainState,
        drafter: Learned,
        forward: Forward | None,
        batch: TrainingBatch,
        progress: jax.Array,
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        def objective(
            parameters: dict[str, jax.Array], microbatch: TrainingBatch
        ) -> tuple[jax.Array, jax.Array]:
            return batch_loss(
                drafter.with_tensors(parameters), microbatch, recipe, progress, rematerialize
            )

        def add(sums: Any, microbatch: TrainingBatch) -> tuple[Any, None]:
            microbatch = with_hidden_states(microbatch, forward)
            values, gradients = jax.value_and_grad(objective, has_aux=True)(
                state.parameters, microbatch
            )
            if drafter.mesh:
                gradients = jax.lax.with_sharding_constraint(gradients, shardings.parameters)
            return optax.tree.add(sums, (values, gradients)), None

        zeros = ((jnp.zeros(()), jnp.zeros(())), optax.tree.zeros_like(state.parameters))
        ((loss, weight), gradients), _ = jax.lax.scan(add, zeros, batch)
        divisor = losses.divisor(recipe, weight, batch.sequences)
        gradients = optax.tree.scale(1 / divisor, gradients)
        with jax.named_scope("optimizer"):
            updates, moments = transform.update(gradients, state.optimizer, state.parameters)
        metrics = {"loss": loss / divisor, "gradient_norm": optax.tree.norm(gradients)}
        return TrainState(optax.apply_updates(state.parameters, updates), moments), metrics

    return jax.jit(step, donate_argnums=0, out_shardings=(shardings, None))


class Trainer:
    """A drafter with its optimiser, from the start or as `restore` reads them."""

    def __init__(
        self,
        drafter: Learned,
        recipe: Recipe,
        learning_rate: float,
        steps: int,
        *,
        rematerialize: bool,
        restore: Callable[[TrainState], TrainState] | None = None,
    ) -> None:
        rate = schedule(learning_rate, steps)
        transform = optimizer(recipe.optimizer, rate, drafter.target_head.backend.tuning.muon_band)
        shapes = state_shapes(drafter, transform, drafter.mesh)
        self.size = sum(x.size for x in shapes.parameters.values())
        self.state = restore(shapes) if restore else initial_state(drafter, transform, shapes)
        self._rate, self._steps = jax.jit(rate), steps
        self._frozen = without_parameters(drafter)
        self._step = make_step(recipe, transform, shapes, rematerialize)

    def drafter(self) -> Learned:
        return self._frozen.with_tensors(self.state.parameters)

    def update(
        self, forward: Forward | None, batch: TrainingBatch, step: int
    ) -> dict[str, jax.Array]:
        """Starts a step, from 1, and returns its metrics without waiting for them."""
        progress, rate = np.float32(step / self._steps), self._rate(step - 1)
        self.state, metrics = self._step(self.state, self._frozen, forward, batch, progress)
        return metrics | {"learning_rate": rate}
