"""Keeps a step's temporaries in the process, for the next step."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

import jax

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # As in glibc's malloc.h.


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    """On a CPU, XLA allocates a program's temporaries at each call.

    glibc maps so large a block afresh, and touching its pages takes a quarter of a training step.
    """
    if platform.libc_ver()[0] != "glibc" or jax.default_backend() != "cpu":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:  # What glibc's own tuning settles at.
        libc.mallopt(_MMAP_MAX, 2**16)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)
