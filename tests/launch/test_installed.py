"""Every verb as the installed command. In our own process, imports come in another order."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from launch import retention_verbs, specjax_verbs

pytestmark = pytest.mark.slow


def run(program, lines, folder, never):
    """Returns the verbs that were run. Importing the package `never` would end the process."""
    (folder / f"{never}.py").write_text(f"raise SystemExit('{never} was imported')")
    for line in lines:
        done = subprocess.run(
            [Path(sys.executable).with_name(program), *line.split()],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(folder)},
            input="Hi",
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 and "Traceback" not in done.stderr, (line, done.stderr)
    return {line.split()[0] for line in lines}


def test_specjax(tmp_path, target_folder):
    (tmp_path / "model").symlink_to(target_folder)
    (tmp_path / "p.txt").write_text("One\nTwo\nThree\nFour\n")
    asked = "--target=model --prompts=p.txt --max_new_tokens=12"
    (tmp_path / "log.txt").write_text("\n".join(f"Order {n}?" for n in range(64)))
    logged = "--target=model --prompts=log.txt --max_new_tokens=12"
    lines = [
        f"advise {logged} --seconds=0",
        f"tune {logged} --output=tuned",
        f"data {asked} --output=corpus",
        "train --target=model --data=corpus --recipe=dflash --budget=3 --steps=1 --output=mine",
        "export --target=model --drafter=mine --format=vllm --output=served",
        "generate --target=model --drafter=served --prompt=Hi --max_new_tokens=12",
        "chat --target=model",
        f"eval {asked} --drafters=ngram",
        f"check {asked} --drafter=ngram --samples=50",
        f"study {asked} --drafters=ngram --budgets=3 --temperatures=0/0 --concurrency=1 --output=s",
        "plan --study=s",
        "report --study=s",
    ]
    unrun = set(specjax_verbs.VERBS) - run("specjax", lines, tmp_path, never="torch")
    assert unrun == {"serve"}  # serve/test_process.py runs it.


def test_retention(tmp_path):
    lines = [
        "inspect",
        "optimize --grouping=depth --solver=highs --output=profile.json",
        "replay --profile=profile.json",
        "pool --capacity=1000",
        "tiers --grouping=global --prices=0.01,0.001 --rewards=1,0.8",
        "frontier --grouping=global --plot=frontier.png",
        "report --output=report.html",
        "export --profile=profile.json --engine=tensorrt_llm --output=ranges.json",
    ]
    unrun = set(retention_verbs.VERBS) - run("retention", lines, tmp_path, never="jax")
    assert unrun == {"benchmark"}  # It needs the paper's traces.
