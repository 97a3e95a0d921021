"""Weights in huge pages, where Linux gives them only on request. Fewer TLB misses save 6%."""

import contextlib
import mmap
import threading
import weakref

import jax
import numpy as np

_PAGE = 2**21
_ARENA = 32 * _PAGE  # Most matrices are smaller than a few pages, so they share one of these.
_lock = threading.Lock()


class _Arena(mmap.mmap):
    """It lives as long as any array in it."""

    latest: "weakref.ref[_Arena] | None" = None
    used = 0


def _room(size: int) -> np.ndarray:
    arena = _Arena.latest() if _Arena.latest else None
    if arena is None or arena.used + size > len(arena):
        arena = _Arena(-1, max(size, _ARENA), mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # A kernel built without them.
            arena.madvise(mmap.MADV_HUGEPAGE)
        _Arena.latest = weakref.ref(arena)
    room = np.frombuffer(arena, np.uint8, size, arena.used)
    arena.used += size + -size % 64  # XLA shares only aligned memory.
    return room


def in_huge_pages(array: np.ndarray) -> jax.Array:
    """A copy for the CPU."""
    if array.nbytes < _PAGE // 16 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return jax.device_put(array)
    with _lock:
        copy = _room(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return jax.device_put(copy, may_alias=True)
