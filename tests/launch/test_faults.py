"""The commands as processes: killed, interrupted, doubled, and denied their folder."""

import contextlib
import http.server
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from launch import retention_verbs
from launch.specjax_verbs import main
from specjax.data.corpus import digest, load_corpus
from specjax.io.files import exclusive
from tests.faults import full_after

pytestmark = pytest.mark.slow
BIN = Path(sys.executable).parent


@pytest.fixture(scope="module")
def commands(target_folder, tmp_path_factory):
    """Each verb's arguments but for --output, and the folder of its unbroken run."""
    home = tmp_path_factory.mktemp("unbroken")
    rows = (json.dumps({"input_ids": [n % 250, n // 250, 7]}) for n in range(300))
    (home / "prompts.jsonl").write_text("\n".join(rows))
    target = f"--target={target_folder}"
    training = ["--recipe=dflash", "--budget=3", "--steps=40", "--save_seconds=0", "--held_out=2"]
    arguments = {
        "data": ["data", target, f"--prompts={home}/prompts.jsonl", "--max_new_tokens=30"],
        "train": ["train", target, f"--data={home}/data", *training],
        "study": [
            "study", target, f"--prompts={home}/prompts.jsonl", "--limit=40", "--drafters=ngram",
            "--max_new_tokens=30", "--budgets=3", "--temperatures=1/0",
            "--only=drafter,record,replay",
        ],
    }  # fmt: skip
    for verb, own in arguments.items():
        assert not main([*own, f"--output={home / verb}"])
    return {verb: (own, home / verb) for verb, own in arguments.items()}


def outcome(verb, folder):
    if verb == "data":
        return digest(load_corpus(folder).samples)
    if verb == "study":
        return json.loads((folder / "results.json").read_text())["acceptance"][0]
    return [(folder / name).read_bytes() for name in ("model.safetensors", "metrics.jsonl")]


@contextlib.contextmanager
def under_way(arguments, folder, sign):
    """The command's process, at a random moment after a file like `sign` has appeared."""
    command = [BIN / "specjax", *arguments, f"--output={folder}"]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # It may have been ignored.
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    signal.signal(signal.SIGINT, before)
    with process:
        while not any(folder.glob(sign)):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.002)
        time.sleep(random.Random(sign).random() / 20)
        yield process


@pytest.mark.parametrize(
    ("verb", "sign", "stop"),
    [
        ("data", "answers-000001*", signal.SIGKILL),
        ("study", "cells/record-*/answer-*", signal.SIGKILL),
        ("train", "checkpoints/3*", signal.SIGKILL),
        ("train", "checkpoints/5*", signal.SIGINT),
    ],
)
def test_a_stopped_command_resumes_to_the_same_result(commands, tmp_path, verb, sign, stop):
    arguments, unbroken = commands[verb]
    with under_way(arguments, tmp_path, sign) as process:
        process.send_signal(stop)
        said = process.stderr.read().decode()
    assert process.returncode == (130 if stop == signal.SIGINT else -stop), said
    assert "Traceback" not in said
    assert not main([*arguments, f"--output={tmp_path}"])
    assert outcome(verb, tmp_path) == outcome(verb, unbroken)


@pytest.mark.parametrize("writes", [0, 1, 2, 5])
@pytest.mark.parametrize("verb", ["data", "study"])
def test_a_command_outlives_a_full_disk(commands, tmp_path, capsys, verb, writes):
    arguments, unbroken = commands[verb]
    with full_after(writes):
        assert main([*arguments, f"--output={tmp_path}"]) == 1
    assert "No space left on device" in capsys.readouterr().err
    assert not main([*arguments, f"--output={tmp_path}"])
    assert outcome(verb, tmp_path) == outcome(verb, unbroken)


def test_a_full_disk_leaves_the_earlier_profile(tmp_path, capsys):
    arguments = ["optimize", "--grouping=global", f"--output={tmp_path / 'profile.json'}"]
    (tmp_path / "profile.json").write_text("earlier")
    with full_after(0):
        assert retention_verbs.main(arguments) == 1
    assert "profile.json cannot be written: No space" in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_a_model_whose_download_fails_is_named(tmp_path):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "1000")
            self.end_headers()
            self.wfile.write(b"{")

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        ran = subprocess.run(
            [BIN / "specjax", "generate", "--target=some/model", "--prompt=a"],
            env=hub | {"HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"},
            capture_output=True,
            text=True,
        )
        server.shutdown()
    assert ran.returncode == 1 and "Traceback" not in ran.stderr
    assert "'some/model' is neither a folder nor a model" in ran.stderr


@pytest.mark.parametrize("verb", ["data", "train"])
def test_a_second_command_on_a_folder_is_refused(commands, tmp_path, capsys, verb):
    with exclusive(tmp_path):
        assert main([*commands[verb][0], f"--output={tmp_path}"]) == 1
    assert "Another command is writing" in capsys.readouterr().err


def test_a_read_only_output_is_named_and_a_read_only_cache_is_no_obstacle(commands, tmp_path):
    (locked := tmp_path / "locked").mkdir(0o555)
    prefix = []
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("as root, this needs setpriv")
        prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    # Without a compiler too, which spares this test the kernels' build.
    variables = os.environ | {"SPECJAX_CACHE": str(locked), "CXX": "no-such-compiler"}
    arguments = commands["train"][0]

    def run(*command):
        return subprocess.run([*prefix, *command], env=variables, capture_output=True, text=True)

    refused = run(BIN / "specjax", *arguments, f"--output={locked}")
    assert refused.returncode == 1 and f"{locked} cannot be written" in refused.stderr
    answered = run(BIN / "specjax", "generate", arguments[1], "--prompt=a", "--max_new_tokens=3")
    assert answered.returncode == 0 and "[3 tokens" in answered.stderr
