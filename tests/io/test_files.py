import fsspec
import pytest

from specjax.io.errors import UserError
from specjax.io.files import exclusive, open_text, replacing, write_text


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
    leftover = tmp_path / ".123.partial.answers-000000.safetensors"
    leftover.touch()
    with exclusive(tmp_path):
        assert not leftover.exists()


@pytest.mark.parametrize("compression", ["gzip", "bz2", "xz", "zstd"])
def test_remote_files_are_unpacked_whatever_their_name(compression):
    with fsspec.open("memory://bucket/rows", "wt", compression=compression) as file:
        file.write("a\nb\n")
    with open_text("memory://bucket/rows") as text:
        assert text.read() == "a\nb\n"
