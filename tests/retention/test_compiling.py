"""Numba's cache, damaged and unwritable."""

import importlib.util
import sys
from pathlib import Path

import numba
import pytest

import retention

SOURCE = "from retention.compiling import compiled\n@compiled\ndef twice(x):\n    return 2 * x\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Calls a loop as a new process would, and says whether it came from the cache."""
    (tmp_path / "loop.py").write_text(SOURCE)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))

    def from_cache():
        spec = importlib.util.spec_from_file_location("loop", tmp_path / "loop.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "loop", module)
        spec.loader.exec_module(module)
        assert module.twice(21) == 42
        return bool(module.twice.stats.cache_hits)

    return from_cache


def with_a_hole(data):
    start = len(data) // 8
    return data[:start] + b"\xff" * 64 + data[start + 64 :]


@pytest.mark.parametrize("files", ["*.nbc", "*.nbi"])
@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-40], with_a_hole])
def test_a_damaged_cache_is_rebuilt(run, tmp_path, files, damage):
    assert not run()
    (file,) = tmp_path.rglob(files)
    file.write_bytes(damage(file.read_bytes()))
    assert [run(), run()] == [False, True]


def test_no_folder_to_write_is_no_fault(run, tmp_path, monkeypatch):
    """A file stands where each folder would be, which stops root too."""
    for name in ("cache", "__pycache__", "home"):
        (tmp_path / name).touch()
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    assert [run(), run()] == [False, False]


def test_an_entry_that_cannot_be_replaced_is_no_fault(run, tmp_path):
    run()
    (index,) = tmp_path.rglob("*.nbi")
    index.unlink()
    index.mkdir()
    assert [run(), run()] == [False, False]


def test_every_loop_is_compiled_this_way():
    sources = Path(retention.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if "njit" in path.read_text()] == ["compiling.py"]
