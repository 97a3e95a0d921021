"""Finds the programs that some tests drive."""

import os
import shutil

import pytest


def find_program(*names):
    """Without the program a test skips, except in CI, which installs it."""
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"{' or '.join(names)} is not installed"
        )
    return found
