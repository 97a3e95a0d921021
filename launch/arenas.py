"""Lets `specjax.ops.allocator` keep a training step's memory, whichever thread takes the step."""

import ctypes
import importlib.util
import os
import platform

_ARENA_MAX = -8  # As in glibc's malloc.h.
_ACCELERATORS = ("jax_plugins", "libtpu")


def use_one_arena() -> None:
    """Call it before JAX starts its threads: each keeps the arena that it first got.

    Only glibc's main arena can hold a block of over 64 MB, and the others map it afresh every time.
    A host with an accelerator has no such blocks, and many threads that would wait for each other.
    """
    may_train_on_cpu = not any(map(importlib.util.find_spec, _ACCELERATORS))
    if (
        may_train_on_cpu
        and platform.libc_ver()[0] == "glibc"
        and "MALLOC_ARENA_MAX" not in os.environ
    ):
        ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)
