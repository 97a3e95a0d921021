"""Acceptance lengths as papers report them. None of these figures was measured here.

Each is for Qwen3-8B under its source's own conditions, so rows of two sources cannot be ranked.
"""

from typing import NamedTuple

TARGET = "Qwen3-8B"


class Reported(NamedTuple):
    recipe: str
    mt_bench: float
    conditions: str
    source: str


_STUDY = "as quoted by arXiv 2610.24993"
_DFLASH = "arXiv 2602.06036, Table 1"
_DSPARK = "arXiv 2607.05147, Table 1"
_DSPINE = "the README of arXiv 2609.36173"

REPORTED = (
    Reported("eagle3", 2.70, "its authors' own setting", _STUDY),
    Reported("eagle3", 2.83, "AngelSlim's weights, a tree of 16, greedy", _DFLASH),
    Reported("eagle3", 2.66, "retrained, a chain of 8, temperatures 1|1", _DSPARK),
    Reported("dflash", 4.24, "budget 16, greedy", _DFLASH),
    Reported("dflash", 3.11, "retrained, budget 8, temperatures 1|1", _DSPARK),
    Reported("dflare", 4.37, "its authors' own setting", _STUDY),
    Reported("domino", 5.12, "released weights, budget 16, greedy", _DSPINE),
    Reported("dspark", 3.72, "budget 8, temperatures 1|1", _DSPARK),
)
