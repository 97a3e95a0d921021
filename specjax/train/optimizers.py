"""The learning rate's schedule, AdamW and Muon."""

from typing import Any

import jax
import optax

from specjax.drafters.settings import Optimizer

_WARM_UP = 0.04
_TABLES = ("lm_head", "markov_w", "successors", "embed_proj.2", "confidence_head", "layer_fusion")
Parameters = dict[str, jax.Array]


def schedule(peak: float, steps: int) -> optax.Schedule:
    warm_up = max(1, round(_WARM_UP * steps))
    return optax.warmup_cosine_decay_schedule(
        peak / warm_up, peak, warm_up, max(steps, warm_up + 1)
    )


def _is_matrix(name: str, x: jax.Array) -> bool:
    return x.ndim == 2 and "weight" in name and not any(table in name for table in _TABLES)


def _muon(rate: optax.Schedule, band: int) -> optax.GradientTransformation:
    """Orthogonalises each `band` rows of a matrix apart, if they divide it.

    Whole matrices take as long on a CPU as the rest of a step. The state keeps their shapes.
    """

    def whole(parameters: Parameters) -> optax.GradientTransformation:
        axes = optax.contrib.MuonDimensionNumbers(-1, -2)
        matrices = {name: axes if _is_matrix(name, x) else None for name, x in parameters.items()}
        return optax.contrib.muon(
            rate,
            ns_steps=4,  # Preconditioned, so one fewer than usual.
            beta=0.9,
            preconditioning="aol",
            consistent_rms=0.2,  # So that it shares AdamW's learning rate.
            muon_weight_dimension_numbers=lambda _: matrices,
        )

    def in_bands(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.Array:
        is_cut = band and _is_matrix(jax.tree_util.keystr(path), x) and len(x) % band == 0
        return x.reshape(-1, band, x.shape[1]) if is_cut else x

    def update(gradients: Any, state: Any, parameters: Any = None) -> tuple[Any, Any]:
        banded = jax.tree.map_with_path(in_bands, (gradients, state, parameters))
        results = whole(gradients).update(*banded)
        return jax.tree.map(lambda x, like: x.reshape(like.shape), results, (gradients, state))

    return optax.GradientTransformation(lambda own: whole(own).init(own), update)


def optimizer(name: Optimizer, rate: optax.Schedule, band: int = 0) -> optax.GradientTransformation:
    update = _muon(rate, band) if name == "muon" else optax.adamw(rate, weight_decay=0)
    return optax.chain(optax.clip_by_global_norm(1.0), update)
