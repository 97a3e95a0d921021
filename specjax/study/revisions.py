"""Which code computes each kind of cell, as a digest of its source.

A number kept by hand would sooner or later be forgotten, and the release's does not change between
commits.
"""

import functools
import hashlib
import importlib.metadata
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_SOURCE = (".py", ".h", ".cc")
_WORKER = ("study/worker.py", "study/backends.py")
_DECODING = ("chat", "ops", "target", "drafters", "decode", "settings.py", *_WORKER)
_PARTS = {
    "corpus": (*_DECODING, "data"),
    "train": (*_DECODING, "data", "formats", "train"),
    "drafter": (*_DECODING, "formats", "study/descriptions.py", "study/estimates.py"),
    "record": (*_DECODING, "study/records.py"),
    "replay": (*_DECODING, "formats", "study/records.py"),
}
_TIMING = (*_DECODING, "formats", "perf")  # For every other kind.


def source_digest(package: Path, parts: tuple[str, ...]) -> str:
    """Of the source files at or under `parts`, and of the version of JAX that runs them."""
    found = (path for part in parts for path in (package / part, *(package / part).rglob("*")))
    total = hashlib.sha256(importlib.metadata.version("jax").encode())
    for path in sorted(path for path in found if path.suffix in _SOURCE):
        total.update(path.read_text(encoding="utf-8").encode())  # Whatever its line endings.
    return total.hexdigest()[:8]


@functools.cache
def revision(kind: str) -> str:
    return source_digest(_PACKAGE, _PARTS.get(kind, _TIMING))
