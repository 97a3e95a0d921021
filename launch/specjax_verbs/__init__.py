"""Trains speculative-decoding drafters for a model, and decodes with them, losslessly."""

import sys
from collections.abc import Sequence

from .. import arenas, cli

VERBS = (
    "advise",
    "tune",
    "generate",
    "chat",
    "serve",
    "data",
    "train",
    "eval",
    "check",
    "export",
    "study",
    "plan",
    "report",
)
_TRAINING = {"tune", "train", "study"}


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None and _TRAINING.intersection(sys.argv[1:2]):
        arenas.use_one_arena()
    return cli.main("specjax", __name__, VERBS, arguments)
