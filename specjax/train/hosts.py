"""What the processes of one run must agree on."""

import contextlib
import signal
import threading
from collections.abc import Iterator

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
def deferred_signals() -> Iterator[set[int]]:
    """Holds back SIGTERM and a first Ctrl-C, and yields the set of those that have come."""
    came: set[int] = set()
    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield came
        return

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in came:
            raise KeyboardInterrupt
        came.add(number)

    heeded = (n for n in (signal.SIGTERM, signal.SIGINT) if signal.getsignal(n) != signal.SIG_IGN)
    before = {number: signal.signal(number, note) for number in heeded}
    try:
        yield came
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
