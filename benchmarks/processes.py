"""Commands as processes of their own: what one costs, and one that serves."""

import contextlib
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from specjax.io.http import Server, Transient

BIN = Path(sys.executable).parent


class Cost(NamedTuple):
    result: dict
    seconds: float
    gigabytes: float  # At its peak, which is at least this process's when it was started.
    cpu_seconds: float


def finish(process: subprocess.Popen) -> tuple[float, resource.struct_rusage]:
    """Waits for it, and returns its peak memory in GB and all that it used."""
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise SystemExit(f"{process.args!r} failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, usage


def measure(*command: str | Path) -> Cost:
    """Of a command that prints JSON."""
    began = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        peak, usage = finish(subprocess.Popen(command, stdout=output))
        seconds = time.perf_counter() - began
        output.seek(0)
        return Cost(json.load(output), seconds, peak, usage.ru_utime + usage.ru_stime)


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[Server]:
    """Runs a server on a free loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address, server = ["--host", "127.0.0.1", "--port", str(port)], Server(f"127.0.0.1:{port}")
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command + address, stdout=quiet, stderr=quiet) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(Transient):
                    server.text("/health")
                    break
                time.sleep(0.2)
            else:
                raise SystemExit(f"{' '.join(command)} failed.")
            yield server
        finally:
            process.kill()
