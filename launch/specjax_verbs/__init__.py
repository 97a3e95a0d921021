"""Trains speculative-decoding drafters for a model, and decodes with them, losslessly."""

from collections.abc import Sequence

from .. import cli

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


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.main("specjax", __name__, VERBS, arguments)
