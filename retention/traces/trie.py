"""Numbers the distinct prefixes of a log, 0 to N - 1, in order of first sight.

Once a request leaves the known prefixes, all its later blocks are new and get consecutive
numbers. So the successor of block b is nearly always b + 1, and only the points where requests
branch need a hash table: one entry for a request, not one for a block.
"""

from collections.abc import Callable

import numpy as np

from retention.compiling import compiled
from retention.traces.ids import MULTIPLIERS
from specjax.io.errors import UserError, require

_FIRST, _SECOND = (np.uint64(multiplier) for multiplier in MULTIPLIERS)


def number_blocks(
    ids: np.ndarray,  # [M] uint64; overwritten
    offsets: np.ndarray,  # [R+1]
    salts: np.ndarray,  # [R] uint64
    content: bool,
    place: Callable[[int], str],
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each lookup's block [M] and each block's key [N]. `place` names a request's line."""
    require(len(ids) < 2**31, "The log has over two billion lookups. Give fewer files.")
    blocks = np.empty(len(ids), np.int32)
    count = _walk(ids, offsets, salts, content, blocks, np.zeros(len(ids) + 1, np.bool_))
    keys = ids[:count]
    if not content:
        _check_predecessors(keys, blocks, offsets, salts, place)
    return blocks, keys.copy()


@compiled
def _walk(
    ids: np.ndarray,
    offsets: np.ndarray,
    salts: np.ndarray,
    content: bool,
    blocks: np.ndarray,
    follows: np.ndarray,  # Whether block b is a successor of block b - 1.
) -> int:
    keys = ids  # Block b is first seen at lookup b or later, so its key can take that place.
    branches = {(-2, np.uint64(0)): -1}  # (predecessor, key) → block. This entry sets the types.
    count = 0
    for request in range(len(salts)):
        block, key, new = -1, salts[request], False
        for lookup in range(offsets[request], offsets[request + 1]):
            if content:
                key = (key + np.uint64(1)) * _FIRST + ids[lookup]
                key = (key ^ key >> np.uint64(32)) * _SECOND
                key ^= key >> np.uint64(29)
            else:
                key = ids[lookup] + salts[request]
            if follows[block + 1] and keys[block + 1] == key:
                block += 1
            elif not new and (block, key) in branches:
                block = branches[block, key]
            else:
                if not new:
                    branches[block, key] = count
                keys[count], follows[count] = key, new
                block, count, new = count, count + 1, True
            blocks[lookup] = block
    return count


def _check_predecessors(
    keys: np.ndarray,
    blocks: np.ndarray,
    offsets: np.ndarray,
    salts: np.ndarray,
    place: Callable[[int], str],
) -> None:
    """An id that names a whole prefix can stand at only one place in the trie."""
    ranked = np.sort(keys)
    if (ranked[1:] != ranked[:-1]).all():
        return
    order = np.argsort(keys, kind="stable")
    second = order[1:][ranked[1:] == ranked[:-1]].min()
    first = np.argmax(keys == keys[second])
    here, there = (
        int(np.searchsorted(offsets, np.argmax(blocks == block), side="right")) - 1
        for block in (second, first)
    )
    depth = np.argmax(blocks == second) - offsets[here] + 1
    block_id = (int(keys[second]) - int(salts[here])) % 2**64
    raise UserError(
        f"{place(here)}: block {depth} (id {block_id}) has a different predecessor than the same "
        f"id has at {place(there)}, so the ids do not name whole prefixes. If they hash each "
        "block's content alone, give --ids=content."
    )
