import importlib.metadata
import importlib.util
import sys

import pytest

from specjax.io.imports import hidden, revealed


def test_a_hidden_package_seems_not_to_be_installed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("heavy", "heavier", "light"):
        (tmp_path / f"{name}.py").touch()
    before = [*sys.meta_path]
    with hidden("heavy"), hidden("heavier"):
        assert not importlib.util.find_spec("heavy") and not importlib.util.find_spec("heavier")
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module("heavy")
        assert "heavy" not in sys.modules
        assert importlib.util.find_spec("light")
        with revealed("heavy"):
            assert importlib.util.find_spec("heavy") and not importlib.util.find_spec("heavier")
        assert importlib.metadata.version("pytest") == pytest.__version__
    assert importlib.util.find_spec("heavy") and sys.meta_path == before
