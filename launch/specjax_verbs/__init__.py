"""Trains speculative-decoding drafters for a model, and decodes with them, losslessly."""

import sys
from collections.abc import Sequence

from .. import cli

VERBS = ("generate", "data", "train", "eval", "check", "export", "study", "plan", "report")


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # The process is ours. transformers would spend seconds importing this.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    return cli.main("specjax", __name__, VERBS, arguments)
