"""The commands `serve` and `chat`."""

import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

import specjax
from launch.specjax_verbs import main
from tests import tiny
from tests.soak import soak


def test_a_taken_port_a_foreign_log_and_an_empty_key_are_told_before_loading(
    tmp_path, capsys, monkeypatch
):
    def refusal(*flags):
        assert main(["serve", f"--target={tmp_path}/missing", "--port=0", *flags]) == 1
        return capsys.readouterr().err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in refusal(f"--port={taken.getsockname()[1]}")
    (tmp_path / "notes.txt").write_text("Mine")
    assert "is no request log" in refusal(f"--request_log={tmp_path}/notes.txt")
    monkeypatch.setenv("SPECJAX_API_KEY", "")
    assert "SPECJAX_API_KEY holds no key" in refusal()


def test_chat_remembers_and_generate_takes_a_system_prompt(
    target, target_folder, capsys, monkeypatch
):
    flags = [
        f"--target={target_folder}",
        "--max_new_tokens=8",
        "--system=Be brief",
        "--drafter=none",
    ]
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "One"}]
    first = specjax.generate(target, None, messages, max_new_tokens=8).text
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "Two"}]
    second = specjax.generate(target, None, messages, max_new_tokens=8).text
    assert main(["generate", *flags, "--prompt=One", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == first

    monkeypatch.setattr(sys, "stdin", io.StringIO("One\n\nTwo\n/new\nOne\n"))
    monkeypatch.setattr("launch.terminal.printable", str)
    assert main(["chat", *flags]) == 0
    assert capsys.readouterr().out == f"{first}\n{second}\n{first}\n"


@pytest.mark.slow
def test_signals(tmp_path):
    shape = {"num_hidden_layers": 1, "max_position_embeddings": 8192}
    folder, link = tiny.write_target(tmp_path / "model", **shape), tmp_path / "drafter"
    link.symlink_to(folder)
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    command = [Path(sys.executable).with_name("specjax"), "serve", f"--target={folder}"]
    flags = [f"--drafter={link}", "--budget=2", "--port=0", "--concurrency=1", "--stall_seconds=5"]
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    process = subprocess.Popen(
        command + flags, stderr=subprocess.PIPE, text=True, env=os.environ | {"PYTHONPATH": paths}
    )

    def said(pattern):
        return next(filter(None, (re.search(pattern, line) for line in process.stderr)))

    try:
        url = said(r"http://127.0.0.1:(\d+)")
        with socket.create_connection(("127.0.0.1", int(url[1]))) as slow:
            slow.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
            process.send_signal(signal.SIGHUP)
            said("New requests get the drafter")
            link.unlink()
            process.send_signal(signal.SIGHUP)
            said("The drafter stays as it was")
            assert slow.recv(12) == b"HTTP/1.1 408"

        body = {"prompt": "Hi", "max_tokens": 1000, "ignore_eos": True, "stream": True, "n": 2}
        body["stream_options"] = {"include_usage": True}
        with httpx2.stream("POST", f"{url[0]}/v1/completions", json=body, trust_env=False) as reply:
            process.send_signal(signal.SIGTERM)
            *_, usage, done = filter(None, reply.read().split(b"\n"))
        assert b'"completion_tokens":2000' in usage and done == b"data: [DONE]"
        assert process.wait() == 0 and "Traceback" not in process.stderr.read()
    finally:
        process.kill()


@pytest.mark.slow
def test_a_short_soak_with_the_adaptive_budget(tmp_path):
    outcomes, _ = soak(tmp_path, seconds=5, bursts_a_second=5)
    assert outcomes["right"] and not [outcome for outcome in outcomes if "WRONG" in outcome]
