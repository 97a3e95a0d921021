import os
from pathlib import Path

import hypothesis
import pytest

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
