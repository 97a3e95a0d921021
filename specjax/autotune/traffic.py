"""A log as requests: how much of it a prefix cache would save, and which of it is held out."""

import collections
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from specjax.data.corpus import Dating
from specjax.data.settings import PromptSource
from specjax.data.turns import Renderer, Turn
from specjax.io.ledger import RowLedger
from specjax.target.card import ModelCard

BLOCK = 16  # Tokens, as vLLM caches them by default.
HELD_OUT = 8  # One conversation in so many.


def read_turns(
    source: PromptSource,
    card: ModelCard,
    thinking: bool,
    dating: Dating,
    most_rows: int | None = None,
) -> tuple[list[Turn], int]:
    """The request for each assistant turn of the first rows, in order; and how many the log has."""
    ledger = RowLedger(source.skip_bad_rows)
    conversations = source.conversations(ledger)
    rendered = conversations[:most_rows]
    turns = Renderer(card, ledger, card.context, thinking=thinking, dating=dating).turns(rendered)
    ledger.warn()
    return turns, len(turns) * len(conversations) // len(rendered)


def cached_tokens(turns: Sequence[Turn], end_tokens: Collection[int]) -> np.ndarray:
    """For each prompt, how much a prefix cache that never evicts would hold when it arrives.

    That is the whole blocks which it shares with an earlier request of its `cache_salt`. Where it
    goes on from an earlier prompt, the answer to that one was cached too.
    """
    blocks: set[int] = set()  # Each is a hash of all the tokens up to its end.
    prompt_tails: dict[int, set[bytes]] = collections.defaultdict(set)  # By their last whole block.
    cached = []
    for turn in turns:
        prompt, whole = turn.prompt, len(turn.prompt) // BLOCK
        keys = [hash(turn.settings.cache_scope)]
        for block in prompt[: whole * BLOCK].reshape(whole, BLOCK):
            keys.append(hash((keys[-1], block.tobytes())))
        shared = len(list(itertools.takewhile(blocks.__contains__, keys[1:])))
        known, tails = shared * BLOCK, prompt_tails.get(keys[shared], ())
        for end in range(known, min(known + BLOCK, len(prompt))):
            if prompt[shared * BLOCK : end].tobytes() in tails:
                answer = np.flatnonzero(np.isin(prompt[end:], list(end_tokens)))
                known = end + int(answer[0]) if len(answer) else end
        cached.append(min(known, len(prompt) - 1) // BLOCK * BLOCK)  # The last token is always run.
        blocks.update(keys[1:])
        prompt_tails[keys[-1]].add(prompt[whole * BLOCK :].tobytes())
    return np.array(cached)


class Split(NamedTuple):
    training: list[Turn]
    test: list[Turn]  # One turn of each held-out conversation.


def split(turns: Sequence[Turn], seen: Collection[int] = ()) -> Split:
    """By a hash of each conversation, so that one is on the same side in every later log.

    The hash also orders them, so that any first part is a fair sample, but for the conversations
    in `seen`, which come last.
    """
    conversations: dict[int, list[Turn]] = collections.defaultdict(list)
    for turn in turns:
        conversations[turn.group].append(turn)
    training, test = [], []
    for group in sorted(conversations, key=lambda group: (group in seen, group)):
        own = conversations[group]
        if group % HELD_OUT:
            training += own
        else:
            test.append(own[group // HELD_OUT % len(own)])
    return Split(training, test)
