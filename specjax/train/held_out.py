"""The acceptance length of a drafter on held-out answers, without running the target.

A greedy draft is accepted while it equals the recorded answer, so walking from round to round
through the teacher-forced drafts gives what live greedy decoding would. A falling loss does not
promise a longer acceptance, which is why checkpoints are chosen by this.
"""

import jax
import jax.numpy as jnp
import numpy as np

from specjax.drafters.block import BlockDrafter
from specjax.ops.sampling import argmax
from specjax.train.batches import Batch, Batcher, anchor_positions
from specjax.train.step import targets

_MAX_ANCHORS = 256  # In one call.


@jax.jit
def _accepted(drafter: BlockDrafter, batch: Batch) -> jax.Array:
    """[A]: how many drafts of each block of the one sequence are right."""
    logits = drafter.teacher_forced(batch.tokens, batch.features[:, :, :-1], batch.anchors)
    positions, mask = targets(batch, logits.shape[2])
    right = mask & (drafter.ids[...][argmax(logits)] == batch.tokens[0][positions])
    return jnp.cumprod(right, axis=-1).sum(-1)[0]


def acceptance_length(drafter: BlockDrafter, batcher: Batcher) -> float:
    examples = batcher.examples
    anchors = {index: anchor_positions(examples.samples[index]) for index in examples.held_out}
    chunk = min(_MAX_ANCHORS, max(map(len, anchors.values())))
    rounds = 0
    for index, positions in anchors.items():
        pieces = np.split(positions, range(chunk, len(positions), chunk))
        accepted = np.concatenate(
            [_accepted(drafter, batcher.gather([index], [p], chunk)) for p in pieces]
        )
        place = 0
        while place < len(positions):
            place += accepted[place] + 1
            rounds += 1
    return sum(map(len, anchors.values())) / rounds
