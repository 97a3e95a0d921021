"""Light heads that run along a block, so that draft k can depend on the token y before it.

Each adds W r_k to the base logits, for a short vector r_k. With z_k the block's state:

    gru               g_k = GRU(g_{k−1}, E y), r_k = SiLU(W₁ [z_k; g_k]). The first `plain_drafts`
                      are left as they are. From Domino (arXiv 2605.29707).
    markov            r_k = m_k, a learned embedding of y. From DSpark (arXiv 2607.05147), as are
    gated_markov      r_k = σ(G [z_k; m_k] + b) ⊙ m_k, and
    recurrent_markov  (g, c, o) = J [s; m_k; z_k] + b, s ← σ(g) s + (1 − σ(g)) tanh c, r_k = tanh o.
    selector          r_k = m_k ⊙ H z_k. From DFlash2. Engines rescore only the best `candidates`.

DSpark's confidence head estimates acceptance as σ((w · [z_k; m_k] + b) / T_k).
"""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.ops.linear import Linear
from specjax.ops.norm import Norm
from specjax.ops.weights import Source
from specjax.target.config import DecoderConfig


@dataclasses.dataclass(frozen=True)
class HeadConfig:
    kind: str = "none"
    rank: int = 0  # The width of r_k.
    memory: int = 0  # The width of the GRU's state.
    plain_drafts: int = 0
    normed_memory: bool = False  # Domino's use_bias_norm...
    gated: bool = False  # ...and use_bias_gate.
    confidence: bool = False
    confidence_reads_token: bool = False  # Whether the confidence head reads m_k.
    temperatures: tuple[float, ...] = ()  # T_k. Uncalibrated, they are 1.
    candidates: int = 0  # Unless 0, only this many of the best base logits can be drafted.


@dataclasses.dataclass(frozen=True)
class HeadInput:
    depth: jax.Array  # []: k − 1.
    state: jax.Array  # [B,N,D]: z_k.
    token: jax.Array  # [B,N]: y.
    embedded: jax.Array  # [B,N,D]: the target's embedding of y.
    count: jax.Array | None = None  # [B]: for `Linear`.


class Head(nnx.Module):
    """Built from (source, HeadConfig, the layers' DecoderConfig, the number of logits)."""

    project: Linear  # W.
    memory_width: int = 0

    def __call__(self, memory: jax.Array, given: HeadInput) -> tuple[jax.Array, jax.Array]:
        """From `memory` [B,N,memory_width], which starts at zero: its next value, and r_k."""
        raise NotImplementedError


def _joined(*parts: jax.Array) -> jax.Array:
    return jnp.concatenate(parts, axis=-1)


class Gru(Head):
    def __init__(
        self, source: Source, config: HeadConfig, shape: DecoderConfig, outputs: int
    ) -> None:
        width, memory, rank = shape.width, config.memory, config.rank
        self.memory_width, self.plain_drafts = memory, config.plain_drafts
        self.from_token = Linear(source, {"prefix_gru": 3 * memory}, width, suffix=".weight_ih_l0")
        self.from_memory = Linear(
            source, {"prefix_gru": 3 * memory}, memory, suffix=".weight_hh_l0"
        )
        self.norm = (
            Norm(source, "bias_norm", memory, shape.epsilon) if config.normed_memory else None
        )
        self.narrow = Linear(source, {"embed_proj.0": rank}, width + memory)
        self.project = Linear(source, {"embed_proj.2": outputs}, rank)
        self.gate_in = Linear(source, {"bias_gate.0": rank}, width) if config.gated else None
        self.gate_out = Linear(source, {"bias_gate.2": 1}, rank, True) if config.gated else None

    def __call__(self, memory: jax.Array, given: HeadInput) -> tuple[jax.Array, jax.Array]:
        new = jnp.split(self.from_token(given.embedded, given.count), 3, axis=-1)
        old = jnp.split(self.from_memory(memory, given.count), 3, axis=-1)
        reset, keep = jax.nn.sigmoid(new[0] + old[0]), jax.nn.sigmoid(new[1] + old[1])
        memory = (1 - keep) * jnp.tanh(new[2] + reset * old[2]) + keep * memory
        read = self.norm(memory) if self.norm else memory
        correction = jax.nn.silu(self.narrow(_joined(given.state, read), given.count))
        if self.gate_in and self.gate_out:
            correction *= jax.nn.sigmoid(self.gate_out(jax.nn.silu(self.gate_in(given.state))))
        return memory, jnp.where(given.depth < self.plain_drafts, 0, correction)


class Markov(Head):
    def __init__(
        self, source: Source, config: HeadConfig, shape: DecoderConfig, outputs: int
    ) -> None:
        source, width, rank = source.scope("markov_head"), shape.width, config.rank
        gated, recurrent = config.kind == "gated_markov", config.kind == "recurrent_markov"
        self.table = source.variable("markov_w1.weight", shape.vocabulary, rank)
        self.project = Linear(source, {"markov_w2": outputs}, rank)
        self.gate = Linear(source, {"gate_proj": rank}, width + rank, True) if gated else None
        self.joint = (
            Linear(source, {"joint_proj": 3 * rank}, 2 * rank + width, True) if recurrent else None
        )
        self.memory_width = rank * recurrent

    def embed(self, token: jax.Array) -> jax.Array:
        return jnp.take(self.table[...], token, axis=0, mode="clip")

    def __call__(self, memory: jax.Array, given: HeadInput) -> tuple[jax.Array, jax.Array]:
        own = self.embed(given.token).astype(given.state.dtype)
        if self.gate:
            return memory, jax.nn.sigmoid(self.gate(_joined(given.state, own), given.count)) * own
        if self.joint:
            joint = self.joint(_joined(memory, own, given.state), given.count)
            keep, new, output = jnp.split(joint, 3, axis=-1)
            keep = jax.nn.sigmoid(keep)
            return keep * memory + (1 - keep) * jnp.tanh(new), jnp.tanh(output)
        return memory, own


class Selector(Head):
    def __init__(
        self, source: Source, config: HeadConfig, shape: DecoderConfig, outputs: int
    ) -> None:
        source = source.scope("selector")
        self.table = source.variable("predecessors", shape.vocabulary, config.rank)
        self.narrow = Linear(source, {"state_proj": config.rank}, shape.width)
        self.project = Linear(source, {"successors": outputs}, config.rank)

    def __call__(self, memory: jax.Array, given: HeadInput) -> tuple[jax.Array, jax.Array]:
        own = jnp.take(self.table[...], given.token, axis=0, mode="clip").astype(given.state.dtype)
        return memory, own * self.narrow(given.state, given.count)


HEADS: dict[str, type[Head]] = {
    "gru": Gru,
    "markov": Markov,
    "gated_markov": Markov,
    "recurrent_markov": Markov,
    "selector": Selector,
}


class Confidence(nnx.Module):
    def __init__(self, source: Source, config: HeadConfig, shape: DecoderConfig) -> None:
        self.reads_token = config.confidence_reads_token
        inputs = shape.width + config.rank * self.reads_token
        self.project = Linear(source, {"confidence_head.proj": 1}, inputs, bias=True)

    def __call__(self, head: Head | None, state: jax.Array, token: jax.Array) -> jax.Array:
        """Logits [...] before calibration, from z_k [...,D] and the tokens before [...]."""
        if self.reads_token and isinstance(head, Markov):
            state = _joined(state, head.embed(token).astype(state.dtype))
        return self.project(state)[..., 0].astype(jnp.float32)
