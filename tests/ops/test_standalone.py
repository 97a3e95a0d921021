"""Builds of the kernels that this process cannot load, against the build that it can."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from specjax.ops.native import SOURCES

BUILDS = {
    "sanitised": (["c++", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover"], []),
    "neon": (["aarch64-linux-gnu-g++", "-O3", "-static"], ["qemu-aarch64"]),
}


def results(folder, compiler, runner):
    source, program = Path(__file__).with_name("standalone.cc"), folder / "program"
    subprocess.run(
        [*compiler, "-std=c++17", "-w", "-pthread", f"-I{SOURCES}", source, "-o", program],
        check=True,
    )
    ran = subprocess.run([*runner, program], check=True, stdout=subprocess.PIPE, text=True)
    return np.array(ran.stdout.split(), float)


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return results(tmp_path_factory.mktemp("native"), ["c++", "-O1", "-march=native"], [])


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDS)
def test_other_builds_agree(native, tmp_path, name, monkeypatch):
    compiler, runner = BUILDS[name]
    if missing := [tool for tool in (compiler[0], *runner) if not shutil.which(tool)]:
        pytest.skip(f"needs {', '.join(missing)}")
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")  # The leak check needs ptrace.
    assert len(native) > 10_000 and np.isfinite(native).all()
    np.testing.assert_allclose(results(tmp_path, compiler, runner), native, rtol=2e-5, atol=2e-5)
