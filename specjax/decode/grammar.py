"""Decoding under a grammar, which only the host can follow.

Before each round the host sees a row's drafts. It drops those that the grammar forbids, puts in
the tokens that it forces, and works out which tokens may follow each node. decode/walk.py then
chooses among those alone, so the text is what plain decoding gives under the same masks.
"""

import heapq
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from specjax.drafters.interface import Proposal


class Matcher(Protocol):
    """A place in a grammar: llguidance's `LLMatcher`. One that fails stays failed."""

    def deep_copy(self) -> Self: ...
    def consume_tokens(self, tokens: list[int], /) -> bool: ...
    def rollback(self, count: int, /) -> bool: ...
    def compute_bitmask(self) -> bytes: ...
    def compute_ff_tokens(self) -> list[int]: ...
    def get_error(self) -> str: ...


def allowed_next(matcher: Matcher | None, vocabulary: int) -> np.ndarray:
    """[V/8]: a bit for each token, the lowest first."""
    size = (vocabulary + 7) // 8
    if matcher is None:
        return np.full(size, 255, np.uint8)
    return np.frombuffer(matcher.compute_bitmask(), np.uint8)[:size]


def masked(logits: jax.Array, allowed: jax.Array) -> jax.Array:
    bits = jnp.unpackbits(allowed, axis=-1, count=logits.shape[-1], bitorder="little")
    return jnp.where(bits, logits, -jnp.inf)


class Guide(NamedTuple):
    """The host's drafts for some rows, in place of the drafter's, laid out as in `Proposal`."""

    rows: Any  # [B]: which.
    tokens: Any  # [B,K]
    length: Any  # [B]
    confidence: Any  # [B,K]
    parents: Any  # [B,K]
    allowed: Any  # [B,K+1,V/8]: after each node.

    @classmethod
    def none(cls, rows: int, drafts: int, vocabulary: int) -> "Guide":
        return cls(
            np.zeros(rows, bool),
            np.zeros((rows, drafts), np.int32),
            np.zeros(rows, np.int32),
            np.zeros((rows, drafts), np.float32),
            np.tile(np.arange(drafts, dtype=np.int32), (rows, 1)),
            np.tile(allowed_next(None, vocabulary), (rows, drafts + 1, 1)),
        )

    def over(self, proposal: Proposal) -> Proposal:
        rows, parents = self.rows[:, None], proposal.parents
        return proposal._replace(
            tokens=jnp.where(rows, self.tokens, proposal.tokens),
            length=jnp.where(self.rows, self.length, proposal.length),
            confidence=jnp.where(rows, self.confidence, proposal.confidence),
            parents=None if parents is None else jnp.where(rows, self.parents, parents),
        )


class _Node(NamedTuple):
    doubt: float  # Minus its probability of acceptance, so that the likeliest leaves a heap first.
    path: list[int]  # The tokens from the anchor to it.
    parent: int
    confidence: float
    drafted: int | None  # Its number in the drafter's proposal, if it is there.


def fill(
    guide: Guide, row: int, matcher: Matcher, proposal: Proposal, end_tokens: Collection[int]
) -> None:
    """Writes one row of `guide`, the likeliest drafts first. A chain stays a chain."""
    drafts, length = guide.tokens.shape[1], int(proposal.length[row])
    tokens, confidence = proposal.tokens[row].tolist(), proposal.confidence[row].tolist()
    parents = range(drafts) if proposal.parents is None else proposal.parents[row].tolist()
    guide.rows[row], waiting = True, [_Node(-1.0, [], 0, 1.0, 0)]
    for number in range(drafts + 1):
        if not waiting:
            return
        node = heapq.heappop(waiting)
        if number:
            place, guide.length[row] = (row, number - 1), number
            guide.tokens[place], guide.parents[place] = node.path[-1], node.parent
            guide.confidence[place] = node.confidence
        matcher.consume_tokens(node.path)
        forced = matcher.compute_ff_tokens()[:1]
        allowed = guide.allowed[row, number] = allowed_next(matcher, 8 * guide.allowed.shape[-1])
        matcher.rollback(len(node.path))

        children = {tokens[k]: k + 1 for k in range(length) if parents[k] == node.drafted}
        for token in forced or children:
            if allowed[token // 8] >> token % 8 & 1 and token not in end_tokens:
                own = 1.0 if forced else confidence[children[token] - 1]
                child = _Node(
                    node.doubt * own, [*node.path, token], number, own, children.get(token)
                )
                heapq.heappush(waiting, child)
