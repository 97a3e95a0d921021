"""Turns a prefix-cache log into the best timeouts (TTLs) for it."""

import gc
from collections.abc import Sequence

from .. import cli

VERBS = (
    "optimize",
    "pool",
    "tiers",
    "report",
    "inspect",
    "frontier",
    "replay",
    "export",
    "benchmark",
)


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # A process of our own. Importing Numba makes many objects, all to keep.
        gc.set_threshold(500_000)
    return cli.main("retention", __name__, VERBS, arguments)
