"""The example that goes from prompts to an exported drafter in Python."""

import json
from pathlib import Path

import specjax
from examples import workflow


def test_the_example_is_short_and_runs(target_folder, tmp_path, capsys):
    assert len(Path(workflow.__file__).read_text().splitlines()) < 30
    for name, numbers in (("train", range(4)), ("test", range(4, 6))):
        (tmp_path / f"{name}.txt").write_text("\n".join(f"What is {n} and 1?" for n in numbers))
    files = (target_folder, tmp_path / "train.txt", tmp_path / "test.txt", tmp_path)
    workflow.main(*map(str, files), steps=2)
    *_, measured, command = capsys.readouterr().out.splitlines()
    assert float(measured.rpartition("drafter: acceptance length ")[2]) >= 1
    assert command.startswith("Serve it with: vllm serve") and f"{tmp_path}/vllm" in command
    assert json.loads((tmp_path / "drafter/config.json").read_text())["training"]["step"] == 2
    assert specjax.load_drafter(tmp_path / "vllm", specjax.load_target(target_folder)).budget == 8
