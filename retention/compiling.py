"""Compiles loops with Numba. Its cache on disk saves time, and is never a reason to fail."""

import contextlib
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import numba
from numba.core import caching

Loop = TypeVar("Loop", bound=Callable[..., Any])


def _checksum(entry: tuple[Any, ...]) -> int:
    machine_code = entry[0]
    return zlib.crc32(repr(machine_code).encode())


class _CheckedEntries(caching.CompileResultCacheImpl):
    """Damaged machine code would load without complaint, and crash the process when it ran."""

    def reduce(self, compiled: Any) -> Any:
        entry = super().reduce(compiled)
        return _checksum(entry), entry

    def rebuild(self, context: Any, stored: Any) -> Any:
        checksum, entry = stored
        return super().rebuild(context, entry) if checksum == _checksum(entry) else None


class _ForgivingCache(caching.FunctionCache):
    _impl_class = _CheckedEntries

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # A damaged file can raise anything.
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):  # A full disk, or a damaged index that has to stay.
            super().save_overload(signature, compiled)


def compiled(loop: Loop, **options: Any) -> Loop:
    """`numba.njit`, cached where there is a folder to write. A damaged entry is compiled anew."""
    dispatcher: Any = numba.njit(**options)(loop)
    with contextlib.suppress(RuntimeError):  # Numba found no folder that it can write.
        dispatcher._cache = _ForgivingCache(loop)
    return dispatcher


def compiled_in_place(loop: Loop) -> Loop:
    """For a loop that allocates nothing, and so can do without counting references to arrays."""
    return compiled(loop, _nrt=False)
