"""The walk-through of docs/guides/vllm.md, against a real vLLM."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests import engines
from tests.launch.test_manual import ROOT, shell_lines


def assume_a_clear_gain(timings):
    """`plan` writes settings only for one, and whether a timing shows it depends on the machine."""
    document = json.loads(timings.read_text())
    for row in document["results"]:
        assert row["speedup"] > 0
        row |= {"speedup": 1.5, "speedup_interval": [1.4, 1.6]}
    timings.write_text(json.dumps(document))


@engines.needs_vllm
def test_the_walk_through_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    url = ""
    with contextlib.ExitStack() as server:
        for number, line in enumerate(shell_lines("docs/guides/vllm.md")):
            print("$", line, flush=True)
            if line.startswith("specjax plan "):
                assume_a_clear_gain(Path("drafted.json"))
            if line.startswith("vllm "):
                server.close()
                words = [
                    Path(word[6:-1]).read_text() if word.startswith("$(cat ") else word
                    for word in shlex.split(line)[1:]
                ]
                url = server.enter_context(engines.vllm(words, tmp_path / f"vllm{number}.log"))
            else:
                subprocess.run(shlex.split(line.replace("http://localhost:8000", url)), check=True)
        request = {
            "model": "shop",
            "messages": [{"role": "user", "content": "Hi"}],
            "max_tokens": 8,
        }
        engines.ask(f"{url}/v1/chat/completions", request)
        assert re.search(r"spec_decode_num_drafts_total\S* [1-9]", engines.ask(f"{url}/metrics"))
    for row in json.loads(Path("drafted.json").read_text())["results"]:
        assert row["acceptance_length"] > 0.95 * row["own_acceptance_length"] > 1.5
