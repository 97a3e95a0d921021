"""A dry run costs what `train` would really run."""

import pytest

from specjax.study.run import run_study

PROMPTS = ["What is a prime?", "Name a river."]


@pytest.fixture
def left(tmp_path):
    (tmp_path / "train.txt").write_text("\n".join(f"Question {n}" for n in range(50)))

    def hours(recipe, kind="train", on_cpu=False):
        found = run_study(
            target="Qwen/Qwen3-4B", prompts=PROMPTS, train_prompts=tmp_path / "train.txt",
            recipes=[recipe], budgets=8, steps=1000, dry_run=True, on_cpu=on_cpu,
            output=tmp_path / "out",
        )  # fmt: skip
        return next(row.hours for row in found.work if row.kind == kind)

    return hours


@pytest.mark.parametrize(("on_cpu", "batch"), [(False, 32), (True, 4)])
def test_updates_are_costed_at_the_batch_that_training_takes(left, on_cpu, batch):
    one = left("dflash:batch_size=1", on_cpu=on_cpu)
    assert left("dflash", on_cpu=on_cpu) == pytest.approx(batch * one)


@pytest.mark.parametrize("kind", ["train", "replay"])
def test_each_recipe_is_costed_with_its_own_depth_and_vocabulary(left, kind):
    assert left("eagle3", kind) == left("eagle3:layers=1:vocabulary=32000", kind)
    assert left("eagle3", kind) < left("eagle3:vocabulary=0", kind)
    assert left("dflash", kind) == left("dflash:layers=5:vocabulary=0", kind)
    assert left("eagle3", kind) < left("dflash:layers=1", kind) < left("dflash", kind)
