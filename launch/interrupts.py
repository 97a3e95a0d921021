"""Makes Ctrl-C stop a command at any moment.

Python raises KeyboardInterrupt wherever the program happens to be. In a library that is being
imported, it may be dropped or become another error. In JAX's callback for the garbage collector,
it is ignored.
"""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

STATUS = 128 + signal.SIGINT
_SHOW_CURSOR = "\x1b[?25h"  # A progress bar hides it.
_RETRY_SECONDS = 0.01


def _is_importing(frame: FrameType | None) -> bool:
    callers = traceback.walk_stack(frame) if frame else ()
    return any(caller.f_code.co_filename.startswith("<frozen importlib") for caller, _ in callers)


@contextlib.contextmanager
def heeded(message: str) -> Iterator[None]:
    """For a process of our own. During an import it ends at once, with `message`.

    That is as safe as being killed, after which every command resumes.
    """
    if signal.getsignal(signal.SIGINT) != signal.default_int_handler:  # As under nohup.
        yield
        return

    def interrupt(number: int, frame: FrameType | None) -> None:
        if not _is_importing(frame):
            raise KeyboardInterrupt
        with contextlib.suppress(OSError):
            os.write(2, f"{_SHOW_CURSOR if os.isatty(2) else ''}{message}\n".encode())
        os._exit(STATUS)

    def send_again(ignored: Any) -> None:
        if issubclass(ignored.exc_type, KeyboardInterrupt):
            threading.Timer(_RETRY_SECONDS, os.kill, [os.getpid(), signal.SIGINT]).start()
        else:
            usual(ignored)

    usual, sys.unraisablehook = sys.unraisablehook, send_again
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = usual
