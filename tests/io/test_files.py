import os
import warnings

import fsspec
import pytest

from specjax.io.documents import Format
from specjax.io.errors import UserError
from specjax.io.files import (
    decoded,
    exclusive,
    open_text,
    replacing,
    spare_inputs,
    spare_others,
    write_text,
)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "result.json"
    write_text(path, "old")
    with pytest.raises(UserError, match="No space left"), replacing(path) as scratch:
        scratch.write_text("ne")
        raise OSError(28, "No space left on device")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [
        ("result.json", "old")
    ]


def test_what_a_killed_command_left_is_cleared(tmp_path):
    with replacing(tmp_path / "answers.safetensors") as leftover:
        leftover.touch()
    leftover.touch()
    theirs = [tmp_path / name for name in (".7.partial.notes", ".draft.partial.txt", ".lock")]
    for file in theirs:
        file.write_text("mine")
    with exclusive(tmp_path):
        assert not leftover.exists()
    assert [file.read_text() for file in theirs] == ["mine"] * 3


@pytest.mark.parametrize("read", ["a/x.csv", "a", "a/*.csv", "~/a/x.csv", "soft", "hard", "via"])
@pytest.mark.parametrize("written", ["a/x.csv", "a/../a/x.csv", "~/a/x.csv", "soft", "via/x.csv"])
def test_an_input_is_no_output_under_any_name(read, written, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    write_text("~/a/x.csv", "log")
    write_text("other.csv", "log")
    os.symlink("a/x.csv", "soft")  # noqa: PTH211
    os.symlink("a", "via")  # noqa: PTH211
    os.link("a/x.csv", "hard")
    spare_inputs("other.csv", "a/new.json", None, trace=[read], target=object(), prompts=None)
    with pytest.raises(UserError, match="which --trace reads"):
        spare_inputs(written, trace=("elsewhere", read))


def test_a_folder_is_refused_only_for_names_that_we_would_write(tmp_path):
    (tmp_path / "part-1.bin").touch()
    spare_others(tmp_path, "config.json", ours=False)
    spare_others(tmp_path, "part-*.bin", ours=True)
    with pytest.raises(UserError, match=r"holds part-1\.bin"):
        spare_others(tmp_path, "config.json", "part-*.bin", ours=False)


def test_a_pipe_is_written_to_and_a_folder_refused(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_text(pipe, "result")
    assert (os.read(reader, 99), pipe.is_fifo()) == (b"result", True)
    os.close(reader)
    with pytest.raises(UserError, match="is a folder"):
        write_text(".", "result")


@pytest.mark.parametrize("compression", ["gzip", "bz2", "xz", "zstd"])
def test_remote_files_are_unpacked_whatever_their_name(compression):
    with fsspec.open("memory://bucket/rows", "wt", compression=compression) as file:
        file.write("a\nb\n")
    with open_text("memory://bucket/rows") as text:
        assert text.read() == "a\nb\n"


def test_only_an_earlier_result_may_be_replaced_inside_a_folder_that_is_read(tmp_path):
    write_text(result := tmp_path / "deep" / "eval.json", "{}")
    spare_inputs(result, ours=True, drafters=tmp_path)
    for ours, names in ((False, f"elsewhere, {tmp_path}"), (True, result)):
        with pytest.raises(UserError, match="which --prompts reads"):
            spare_inputs(result, ours=ours, prompts=names)


@pytest.mark.parametrize("output", [".", "s3://bucket/a.json", "/dev/null/a.json", "a" * 300])
def test_an_output_that_cannot_be_written_is_refused_before_the_work(output):
    with pytest.raises(UserError, match=r"is a folder|is a URL|cannot be written"):
        spare_inputs(output)


def test_a_model_s_subfolder_is_no_part_of_it(tmp_path):
    for name in ("config.json", "served/config.json"):
        write_text(tmp_path / name, "{}")
    spare_inputs(tmp_path / "served" / "config.json", drafter=tmp_path)
    with pytest.raises(UserError, match="would overwrite"):
        spare_inputs(tmp_path / "config.json", drafter=tmp_path)


def test_a_document_gives_way_only_to_its_own_format(tmp_path):
    path, own = tmp_path / "a.json", Format("specjax-corpus", 1)
    path.write_text("The user named it.")
    for _ in range(2):
        own.write(path, {})
    for replace in (
        lambda: Format("retention profile", 1).write(path, {}),
        lambda: write_text(path, "<html>"),
        lambda: spare_inputs(path, ours=False),
    ):
        with pytest.raises(UserError, match="is a specjax-corpus file"):
            replace()
    assert own.wrote(path)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_models_file_is_no_output(tmp_path, name):
    for file in (name, "config.json", "eval.json"):
        (tmp_path / file).write_text('{"model_type": "qwen3"}')
    spare_inputs(tmp_path / "eval.json", ours=False)
    with pytest.raises(UserError, match="file of a model"):
        spare_inputs(tmp_path / name, ours=True)


def test_reading_text_leaves_nothing_open(tmp_path):
    (path := tmp_path / "a").write_text("x")
    with warnings.catch_warnings(record=True, action="always") as caught, path.open("rb") as stream:
        with decoded(path, stream) as text:
            assert text.read() == "x"
        del text
    assert not caught
