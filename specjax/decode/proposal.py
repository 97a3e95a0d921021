"""What a drafter proposes after a given text, on the host, to compare or inspect."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from specjax.decode.replay import propose_on
from specjax.decode.requests import Request
from specjax.decode.runner import Runner, choose_budget
from specjax.drafters.interface import Drafter
from specjax.io.errors import require
from specjax.ops.mesh import to_host
from specjax.settings import Decoding
from specjax.target.loading import Target


@dataclasses.dataclass(frozen=True)
class FirstProposal:
    tokens: np.ndarray  # [K]
    # [K,V]; −inf for tokens that the drafter cannot propose. A tree's drafts score only themselves.
    logits: np.ndarray
    confidence: np.ndarray  # [K]: each draft's probability of acceptance, given those above it.
    parents: np.ndarray  # [K]: 0 for the anchor, and k + 1 for draft k.


def propose_after(
    target: Target,
    drafter: Drafter,
    tokens: Sequence[int],
    budget: int | None = None,
    hidden_states: Mapping[int, np.ndarray] | None = None,  # [n − 1,D] by layer, for the target's.
) -> FirstProposal:
    """The K = budget − 1 greedy drafts after `tokens`, whose last is the anchor."""
    require(len(tokens) > 1, "first_proposal needs at least one token before the anchor.")
    if hidden_states is None:
        decoding = Decoding(1, min_confidence=0)
        runner = Runner(target, drafter, decoding, longest_prompt=len(tokens), budget=budget)
        proposal = runner.propose(runner.prefill(Request(0, tokens), anchored=True))
    else:
        taps = np.stack([hidden_states[tap] for tap in drafter.taps], 1)
        proposal = propose_on(target, drafter, tokens, taps, choose_budget(drafter, budget))
    proposal = jax.tree.map(to_host, proposal)
    scores = proposal.logits[0]
    logits = np.full((len(scores), target.config.vocabulary), -np.inf, np.float32)
    ids = np.broadcast_to(proposal.ids, proposal.logits.shape)[0]
    np.maximum.at(logits, (np.arange(len(scores))[:, None], ids), scores)
    parents = np.arange(len(scores)) if proposal.parents is None else proposal.parents[0]
    return FirstProposal(proposal.tokens[0], logits, proposal.confidence[0], parents)
