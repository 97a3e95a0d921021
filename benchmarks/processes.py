"""What a command costs, as a process of its own."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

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
