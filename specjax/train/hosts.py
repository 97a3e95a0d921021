"""What the processes of one run must agree on."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils


def is_chief() -> bool:
    """One process writes the drafter and the metrics."""
    return jax.process_index() == 0


def anyone(flag: bool) -> bool:
    """Whether any process raises the flag. All must ask at the same point."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.array(flag)).any())


@contextlib.contextmanager
def deferred_sigterm() -> Iterator[Callable[[], bool]]:
    """Keeps SIGTERM from killing the process, and yields a way to ask whether one came."""
    came = threading.Event()
    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield came.is_set
        return
    before = signal.signal(signal.SIGTERM, lambda *_: came.set())
    try:
        yield came.is_set
    finally:
        signal.signal(signal.SIGTERM, before)
