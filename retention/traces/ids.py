"""Block ids as 64-bit keys. Plain Python, because a live server needs the same keys as the log."""

import array
import hashlib
import re
from collections.abc import Iterable
from typing import Any

from specjax.io.errors import UserError, require
from specjax.io.keywords import checked

MASK = 2**64 - 1
MULTIPLIERS = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9)  # Odd, with well-spread bits.

_DECIMAL = re.compile(r"-?[0-9]{1,20}")


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def key_of(block_id: Any) -> int:
    """The key of an id. A whole number is its own key, however written; other text is hashed."""
    if isinstance(block_id, str) and block_id:
        if not _DECIMAL.fullmatch(block_id):
            return digest(block_id.encode(errors="surrogatepass"))
        block_id = int(block_id)
    if isinstance(block_id, bytes):
        return digest(block_id)
    if isinstance(block_id, float) and block_id.is_integer() and abs(block_id) < 2**53:
        block_id = int(block_id)
    if isinstance(block_id, bool) or not hasattr(block_id, "__index__"):
        raise ValueError(f"the block id {block_id!r} is neither a 64-bit integer nor text")
    number = int(block_id)
    return number & MASK if -(2**63) <= number <= MASK else digest(str(number).encode())


def salt_of(scope: str) -> int:
    """What is added to keys so that equal ids in different scopes are different blocks."""
    return digest(scope.encode()) if scope else 0


def salted(ids: Iterable[int], scope: str, content: bool) -> list[int]:
    """Ids whose keys are those that `block_keys` gives for `scope`."""
    own, salt = list(ids), salt_of(scope)
    if content:  # As in vLLM, it enters the first block.
        return [(first + salt * MULTIPLIERS[0]) & MASK for first in own[:1]] + own[1:]
    return [(block + salt) & MASK for block in own]


def block_keys(ids: Iterable[Any], *, content: bool = False, scope: str = "") -> list[int]:
    """The keys of one request's blocks. The oracle of `trie.number_blocks`."""
    salt = salt_of(scope)
    if not content:
        return [(key_of(block_id) + salt) & MASK for block_id in ids]
    keys, key = [], salt
    for block_id in ids:
        key = ((key + 1) * MULTIPLIERS[0] + key_of(block_id)) & MASK
        key = ((key ^ key >> 32) * MULTIPLIERS[1]) & MASK
        key ^= key >> 29
        keys.append(key)
    return keys


@checked
def hash_tokens(token_ids: "Iterable[int]", block_size: int) -> list[int]:
    """A content id for each full block of tokens."""
    require(block_size > 0, "block_size should be more than zero.")
    try:  # Much quicker than converting each token.
        data, step = array.array("q", token_ids).tobytes(), 8 * block_size
    except TypeError:
        raise UserError(f"token_ids should be whole numbers; got {token_ids!r:.40}.") from None
    return [digest(data[start : start + step]) for start in range(0, len(data) - step + 1, step)]
