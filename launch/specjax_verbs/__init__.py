"""Trains speculative-decoding drafters for a model, and decodes with them, losslessly."""

import contextlib
from collections.abc import Sequence

from specjax.io.imports import hidden

from .. import cli

VERBS = ("generate", "data", "train", "eval", "check", "export", "study", "plan", "report")


def main(arguments: Sequence[str] | None = None) -> int:
    # transformers would spend seconds importing PyTorch. It remembers a miss, so only hide it
    # where the process is ours.
    with hidden("torch") if arguments is None else contextlib.nullcontext():
        return cli.main("specjax", __name__, VERBS, arguments)
