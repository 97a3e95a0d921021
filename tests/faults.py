"""Faults to run a command under."""

import contextlib
import errno
import itertools
import os
from unittest import mock


@contextlib.contextmanager
def full_after(writes):
    """The disk takes so many whole files, and then has no room."""
    count, fsync = itertools.count(), os.fsync

    def failing(descriptor):
        if next(count) >= writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with mock.patch.object(os, "fsync", failing):
        yield
