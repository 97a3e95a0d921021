"""The request log: JSON Lines that `specjax data` and `retention` both read as they are."""

import os
import warnings
from collections.abc import Sequence
from typing import IO

import orjson

from specjax.io.documents import Json
from specjax.io.errors import UserError, UserNotice, require
from specjax.io.files import local_path, spare_inputs

_OPENING = b'{"timestamp":'


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)  # It holds what users said.


class RequestLog:
    """The file is opened for each call, so it can be rotated by moving it."""

    def __init__(self, name: str) -> None:
        self._path, self._is_failing = local_path(name), False
        spare_inputs(name)
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._open() as file:
                file.seek(0)
                opening = file.read(len(_OPENING))
        except OSError as error:
            raise UserError(f"--request_log cannot be written: {error}.") from None
        require(
            _OPENING.startswith(opening),
            f"{name} is no request log, and --request_log would append to it. Choose another file.",
        )

    def _open(self) -> IO[bytes]:
        return open(self._path, "a+b", opener=_private)

    def append(self, rows: Sequence[Json]) -> None:
        """A full disk costs the log its rows, and no client its answer."""
        try:
            with self._open() as file:
                if file.tell():  # A row that was cut short must not take the next one with it.
                    file.seek(-1, os.SEEK_END)
                    file.write(b"" if file.read(1) == b"\n" else b"\n")
                file.writelines(orjson.dumps(row) + b"\n" for row in rows)
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                warnings.warn(f"Requests are missing from the log: {error}.", UserNotice, 2)
            self._is_failing = True
