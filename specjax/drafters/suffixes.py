"""What followed each ending of a text in earlier answers: suffix decoding (arXiv 2411.04975).

The paper counts continuations in suffix trees on the host. We keep one hash table of a fixed size
on the device, so that the compiled loop can look again after every draft. For each of `ORDERS`, an
ending of that many tokens has a slot, with the token that usually followed and a running mean of
how often it did. The most trusted of a text's endings gives the candidate.

The request's salt is part of every hash, so other salts' answers are never found.
"""

import functools
import hashlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

ORDERS = (2, 3, 4, 6, 8, 12, 16)
SLOTS = 2**20  # Of 16 bytes. A token takes one for each order, from whatever ending had it.
_FIRST_TRUST = (0.2, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85)  # In an ending that was seen once.
_MEMORY = 16  # Occurrences that the running mean is over.
_WEIGHTS = np.frombuffer(hashlib.shake_128().digest(8 * ORDERS[-1]), np.uint32).reshape(2, -1) | 1


class _Slots(NamedTuple):
    """Rows of the table. It is one array [SLOTS,4], since XLA would copy several at each write."""

    check: jax.Array  # A second hash, of the ending that has the slot.
    token: jax.Array
    trust: jax.Array
    seen: jax.Array

    @classmethod
    def read(cls, table: jax.Array, slot: jax.Array) -> "_Slots":
        check, token, trust, seen = jnp.unstack(table[slot], axis=-1)
        return cls(check, token, trust.view(jnp.float32), seen)

    def written(self, table: jax.Array, slot: jax.Array) -> jax.Array:
        return table.at[slot].set(jnp.stack([field.view(jnp.int32) for field in self], -1))


class Earlier(NamedTuple):
    """The earlier answers that each row may draw on."""

    table: jax.Array
    salts: Any  # [B,2]: from `hashed`.


def new_table(slots: int = SLOTS) -> jax.Array:
    return jnp.zeros((slots, len(_Slots._fields)), jnp.int32)


def hashed(salt: str) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(salt.encode(errors="surrogatepass")).digest(), np.uint32, 2)


def last_tokens(tokens: jax.Array, length: jax.Array, count: int) -> jax.Array:
    """[B,count]: the end of the first `length` [B] of `tokens` [B,S], with −1 before them."""
    places = length[:, None] + jnp.arange(-count, 0)
    return jnp.where(places >= 0, jnp.take_along_axis(tokens, places, axis=1, mode="clip"), -1)


def _hashes(recent: jax.Array, salt: jax.Array, slots: int) -> tuple[jax.Array, jax.Array]:
    """The slot and the check [...,orders] of each ending of `recent` [...,R]."""
    within = np.arange(ORDERS[-1], 0, -1) <= np.array(ORDERS)[:, None]
    ending = (recent[..., None, None, -ORDERS[-1] :] + 2).astype(jnp.uint32)
    sums = (ending * (_WEIGHTS[:, None] * within)).sum(-1, dtype=jnp.uint32) + salt[..., None]
    first, second = jnp.unstack(sums, axis=-2)
    return ((first ^ (first >> 16)) % slots).astype(jnp.int32), second.view(jnp.int32)


def recall(earlier: Earlier, recent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The candidate [B,N] after each `recent` [B,N,R], and its probability: 0 if there is none."""
    slot, check = _hashes(recent, earlier.salts[:, None], len(earlier.table))
    found = _Slots.read(earlier.table, slot)
    trust, token = (jnp.where(found.check == check, x, 0) for x in (found.trust, found.token))
    return jnp.take_along_axis(token, trust.argmax(-1, keepdims=True), -1)[..., 0], trust.max(-1)


@functools.partial(jax.jit, donate_argnums=0)
def remember(table: jax.Array, salt: Any, tokens: Any, start: Any, end: Any) -> jax.Array:
    """Takes in the answer from `start` to `end` of `tokens` [S]."""

    def learn(position: jax.Array, table: jax.Array) -> jax.Array:
        recent, token = last_tokens(tokens[None], position[None], ORDERS[-1])[0], tokens[position]
        slot, check = _hashes(recent, salt, len(table))
        old = _Slots.read(table, slot)
        is_known = old.check == check
        seen = jnp.where(is_known, jnp.minimum(old.seen + 1, _MEMORY), 1)
        mean = old.trust + ((old.token == token) - old.trust) / seen
        trust = jnp.where(is_known, mean, jnp.array(_FIRST_TRUST))
        usual = jnp.where(is_known & (trust > 0.5), old.token, token)
        return _Slots(check, usual, trust, seen).written(table, slot)

    return jax.lax.fori_loop(start, end, learn, table)
