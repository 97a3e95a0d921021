import importlib.metadata
import os
from pathlib import Path

import hypothesis
import pytest

# Compiled kernels and programs are kept between runs, but not in the user's own cache.
os.environ.setdefault("SPECJAX_CACHE", str(Path(__file__).parents[1] / ".pytest_cache" / "specjax"))
# Tiny models spend their time compiling, which is much quicker without LLVM's optimiser or MLIR.
XLA_FLAGS = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # Later ones abort at this flag.
    XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", XLA_FLAGS)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference_data():
    """Finds a path under REFERENCE_DATA. Unset, the test skips; set, a missing file fails."""
    root = os.environ.get("REFERENCE_DATA")
    if not root:
        pytest.skip("set REFERENCE_DATA to the folder of reference data")

    def find(relative):
        path = Path(root).resolve() / relative
        assert path.exists(), f"{relative} is missing from REFERENCE_DATA"
        return path

    return find


@pytest.fixture(scope="session")
def target_folder(tmp_path_factory):
    from tests import tiny

    return tiny.write_target(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def target(target_folder):
    import specjax

    return specjax.load_target(target_folder, "float32")


@pytest.fixture(scope="session")
def xla_target(target_folder):
    import specjax

    return specjax.load_target(target_folder, "float32", kernels=False)


@pytest.fixture(scope="session")
def qwen(reference_data):
    """The tiny Qwen3 that the reference drafters were made for."""
    import specjax

    return specjax.load_target(reference_data("reference_checkpoints/target"), "float32")


@pytest.fixture(scope="session")
def word_problems(tmp_path_factory):
    """ENGINE_RUNS may name a folder in which its corpora and drafters are kept for next time."""
    from tests.word_problems import WordProblems

    home = os.environ.get("ENGINE_RUNS") or tmp_path_factory.mktemp("word_problems")
    return WordProblems(Path(home).resolve())


def pytest_make_parametrize_id(val):
    """Bytes make no id: gzip's hold the time, and workers must collect the same tests."""
    return "bytes" if isinstance(val, bytes) else None
