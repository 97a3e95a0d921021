"""Real engines on loopback, for the tests that run when VLLM or LLAMA_SERVER names one."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

# By default vLLM reports usage, and opens a socket to a public address to learn its own.
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
}
SMALL = [
    "--max-model-len=1024",
    "--dtype=float32",
    "--enforce-eager",
    "--no-enable-prefix-caching",
]


def needs_vllm(test):
    skip = pytest.mark.skipif(not os.environ.get("VLLM"), reason="set VLLM to vLLM's executable")
    return pytest.mark.vllm(skip(test))


def needs_llama_cpp(test):
    reason = "set LLAMA_SERVER to llama.cpp's llama-server"
    skip = pytest.mark.skipif(not os.environ.get("LLAMA_SERVER"), reason=reason)
    return pytest.mark.llama_cpp(skip(test))


def _environment():
    return {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VLLM")} | OFFLINE


def in_vllms_python(program, *arguments):
    """Runs a program where vLLM is installed, and gives the JSON on its last line."""
    python = Path(shutil.which(os.environ["VLLM"])).resolve().with_name("python")
    command = [python, "-c", program, *arguments]
    done = subprocess.run(command, env=_environment(), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def ask(url, body=None):
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return reply.read().decode()


@contextlib.contextmanager
def _serving(command, log, environment):
    port = free_port()
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output:
        server = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 900
        while True:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            with contextlib.suppress(OSError):
                ask(f"{url}/health")
                break
            time.sleep(0.1)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def vllm(arguments, log, variables=None, overrides=()):
    """Runs `vllm ARGUMENTS`, as in ["serve", FOLDER], and yields its URL. `log` is a path.

    `overrides` are arguments that prevail over `SMALL`.
    """
    command = [os.environ["VLLM"], *arguments, *SMALL, *overrides]
    return _serving(command, log, _environment() | (variables or {}))


def llama_server(arguments, log):
    """The same for `llama-server ARGUMENTS`."""
    command = [os.environ["LLAMA_SERVER"], *arguments, "--offline", "--ctx-size", "1024"]
    return _serving([*command, "--parallel", "1", "--threads", "1"], log, _environment())
