"""Turns a prefix-cache log into the best timeouts for it."""

from collections.abc import Sequence

from .. import cli

VERBS = ("optimize", "report", "inspect", "frontier", "replay", "export", "benchmark")


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.main("retention", __name__, VERBS, arguments)
