"""A new drafter's first weights."""

import functools
import zlib

import jax.numpy as jnp
import numpy as np

from specjax.drafters.blueprint import Blueprint
from specjax.ops.mesh import to_host
from specjax.ops.weights import Reader
from specjax.target.loading import Target
from specjax.train.batches import Batcher, anchor_positions, with_hidden_states

# Standard deviations by the ending of a tensor's name. A head starts out correcting nothing.
_SPREADS = {
    ".bias": 0,
    "markov_w2.weight": 0,
    "embed_proj.2.weight": 0,
    "successors.weight": 0,
    "static_taps": 0,
    "dynamic_taps.weight": 0,
    "markov_w1.weight": 1,
    "predecessors": 1,
    "slot_offsets": 0.5,
    "": 0.02,
}
# A short run never unlearns the noise in what is added to the residual stream.
_QUIET = {"o_proj.weight": 0, "down_proj.weight": 0, "fc.weight": 1e-3, "primer.proj.weight": 1e-3}


def _tap_statistics(batcher: Batcher) -> dict[str, np.ndarray]:
    """Over answers alone: a sequence's first token has activations a thousand times the rest."""
    rows, some = [], batcher.examples.training[:32]
    layout = batcher.unpacked(some)
    for index in some:
        positions = anchor_positions(batcher.examples.samples[index])
        batch = batcher.gather([index], [positions], layout)
        states = with_hidden_states(batch, batcher.forward).hidden_states
        rows.append(to_host(states)[0, positions, :-1].astype(np.float32))
    taps = np.concatenate(rows)
    deviation = taps.std(0)
    floor = 0.1 * np.sqrt(np.mean(taps**2, axis=(0, 2)))[:, None]  # For channels that hardly vary.
    return {"tap_mean": taps.mean(0), "tap_scale": 1 / np.maximum(deviation, floor)}


def initial_weights(
    blueprint: Blueprint, target: Target, batcher: Batcher, seed: int, is_quiet: bool = False
) -> Reader:
    spreads = _QUIET | _SPREADS if is_quiet else _SPREADS
    statistics = functools.cache(lambda: _tap_statistics(batcher))

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name in ("tap_mean", "tap_scale"):  # Rounded now as they will be when stored.
            return statistics()[name].astype(jnp.bfloat16)
        if name == "lm_head.weight":
            rows = slice(None) if blueprint.ids is None else blueprint.ids
            return target.ends.head.matrix()[rows]
        if name == "norm.weight":  # The head is bare, so this gives the logits the target's scale.
            return np.full(shape, target.architecture.conventions.logit_scale, np.float32)
        if name.endswith(("norm.weight", "slot_gains")):
            return np.ones(shape, np.float32)
        if name == "layer_fusion_weights":  # DFlare starts each layer near one tap.
            layers, taps = shape
            return 2 * np.eye(taps, dtype=np.float32)[np.arange(layers) * taps // layers]
        spread = next(value for ending, value in spreads.items() if name.endswith(ending))
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        return spread * rng.standard_normal(shape, np.float32)

    return read
