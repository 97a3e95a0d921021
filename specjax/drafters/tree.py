"""The likeliest tree of any stepwise drafter, as in EAGLE-2 (arXiv 2406.16858).

At each depth the `width` likeliest nodes are given their `width` likeliest children, and the K
likeliest of all are proposed. A node's survival is the product of the probabilities along its path.
For a block drafter without a head, and a width of at least K, this is DDTree (arXiv 2604.12989).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from specjax.drafters.interface import Commit, Drafter, Drafting, History, Noise, Proposal, State
from specjax.drafters.stepwise import Cursor, Level, Scores, Stepwise
from specjax.ops.trees import take

# The weight of sampling's noise beside a drafter's logits, and the noise that the best of the
# tokens that were not scored is taken to have. Both were chosen on held-out answers.
_HEED, _LUCK = 0.75, 1.9


def default_width(drafts: int) -> int:
    """The study's: 4 at a budget of 8, and 10 at 16 and beyond."""
    return 4 if drafts < 8 else 10


class _Nodes(NamedTuple):
    tokens: jax.Array  # [B,N]
    survival: jax.Array  # [B,N]
    number: jax.Array  # [B,N]: among all of the round's candidates, or −1 for the anchor.


class _Growth(NamedTuple):
    level: jax.Array  # []
    cursor: Cursor
    nodes: _Nodes  # Of this level, the likeliest first.
    ancestry: jax.Array  # As `Level` has it.
    found: _Nodes  # [B,depth,N²]: every candidate so far, with the number of its parent.


def _with_noise(scores: Scores, level: Level, noise: Noise | None) -> Scores:
    """The target will take the largest of its noisy logits, so that is what must be foreseen."""
    if noise is None:
        return scores
    best, scale = scores.best(level.keep, level.count), _HEED * noise.temperature[:, None]
    gumbel = noise.gumbel(level.depth, best.ids.reshape(len(scale), -1)).reshape(best.ids.shape)
    noisy = best.log_acceptance + scale[..., None] * gumbel
    others = jnp.log(jnp.maximum(1 - jnp.exp(best.log_acceptance).sum(-1), 0)) + scale * _LUCK
    total = jnp.logaddexp(jax.nn.logsumexp(noisy, -1), others)
    return Scores(noisy, best.ids, jnp.exp(noisy.max(-1) - total))


def _children(scores: Scores, level: Level, count: int) -> tuple[jax.Array, jax.Array]:
    """The `count` best tokens after each node [B,N,count], and their probabilities."""
    best = scores.best(count, level.count)
    tokens, likely = best.ids, jnp.nan_to_num(jnp.exp(best.log_acceptance))
    likely = jnp.minimum(likely, 1 - 2**-20)  # Less likely than its parent, even after rounding.
    padding = ((0, 0), (0, 0), (0, count - tokens.shape[-1]))
    return jnp.pad(tokens, padding), jnp.pad(likely, padding)


class Tree(Drafter):
    """It goes as deep as its drafter's own chain does."""

    max_budget = None

    def __init__(
        self, inner: Stepwise, width: int | None = None, budget: int | None = None
    ) -> None:
        self.inner, self.width, self.looks_up = inner, width, inner.looks_up
        self.taps, self.budget = inner.taps, budget or inner.budget
        self.scratch = max(inner.scratch, inner.budget * (width or default_width(8)))

    def start(self, batch: int, capacity: int) -> State:
        return self.inner.start(batch, capacity)

    def observe(self, state: State, commit: Commit) -> State:
        return self.inner.observe(state, commit)

    def propose(
        self,
        state: State,
        history: History,
        drafting: Drafting,
        keys: jax.Array,
        forced: jax.Array | None = None,
    ) -> tuple[Proposal, State]:
        batch, drafts = len(history.length), drafting.drafts
        depth = min(drafts, self.inner.budget - 1)
        width = min(self.width or default_width(drafts), drafts)
        node = jnp.arange(width)

        def worthy(nodes: _Nodes) -> jax.Array:
            return (nodes.survival > 0) & (nodes.survival >= drafting.floor[:, None])

        def grow(growth: _Growth) -> _Growth:
            level, cursor, nodes, ancestry, found = growth
            live = worthy(nodes)
            # Twice the width, since lookup may promote a token.
            count = live.sum(1, dtype=jnp.int32)
            asked = Level(level, nodes.tokens, count, ancestry, 2 * width, drafting.earlier)
            scores, cursor = self.inner.expand(cursor, history, asked)
            tokens, probabilities = _children(
                _with_noise(scores, asked, drafting.noise), asked, width
            )
            survivals = probabilities * (nodes.survival * live)[..., None]
            tokens, survivals = tokens.reshape(batch, -1), survivals.reshape(batch, -1)
            new = _Nodes(tokens, survivals, jnp.repeat(nodes.number, width, axis=1))
            survival, best = jax.lax.top_k(survivals, width)
            parent, children = best // width, (level + 1) * width + node
            inherited = take(ancestry, level * width + parent)
            return _Growth(
                level + 1,
                cursor._replace(nodes=jax.tree.map(lambda x: take(x, parent), cursor.nodes)),
                _Nodes(take(tokens, best), survival, level * width**2 + best),
                ancestry.at[:, children].max(inherited, mode="drop"),
                jax.tree.map(lambda old, own: old.at[:, level].set(own), found, new),
            )

        roots = _Nodes(
            jnp.repeat(history.anchor[:, None], width, axis=1),
            (history.active[:, None] & (node == 0)).astype(jnp.float32),
            jnp.full((batch, width), -1, jnp.int32),
        )
        first = _Growth(
            jnp.int32(0),
            self.inner.begin(state, history, depth, width),
            roots,
            jnp.tile(jnp.eye(depth * width, dtype=bool), (batch, 1, 1)),
            jax.tree.map(lambda x: jnp.zeros((batch, depth, width**2), x.dtype), roots),
        )
        last = jax.lax.while_loop(lambda g: (g.level < depth) & worthy(g.nodes).any(), grow, first)
        padding = ((0, 0), (0, max(0, drafts - depth * width**2)))
        tokens, survivals, above = (jnp.pad(x.reshape(batch, -1), padding) for x in last.found)
        survival, chosen = jax.lax.top_k(survivals, drafts)  # So parents come first.
        is_parent = take(above, chosen)[..., None] == chosen[:, None]
        parents = (is_parent * (1 + jnp.arange(drafts))).sum(-1) * (survival > 0)
        before = take(jnp.pad(survival, ((0, 0), (1, 0)), constant_values=1), parents)
        tokens, length = take(tokens, chosen), (survival > 0).sum(1)
        logits, ids = jnp.log(survival)[..., None], tokens[..., None]
        proposal = Proposal(tokens, length, survival / before, logits, ids, None, parents)
        return proposal, last.cursor.state
