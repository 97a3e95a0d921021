"""Acceptance lengths as papers report them. None of these figures was measured here.

Each is for Qwen3-8B under its source's own conditions, so rows of two sources cannot be ranked.
"""

from typing import NamedTuple

TARGET = "Qwen3-8B"


class Reported(NamedTuple):
    recipe: str
    mt_bench: float
    gsm8k: float | None
    conditions: str
    source: str


_STUDY = "as quoted by arXiv 2610.24993"
_DFLASH = "arXiv 2602.06036, Table 1"
_DSPARK = "arXiv 2607.05147, Table 1"
_DSPINE = "the README of arXiv 2609.36173"

REPORTED = (
    Reported("eagle3", 2.70, None, "its authors' own setting", _STUDY),
    Reported("eagle3", 2.83, 3.23, "AngelSlim's weights, a tree of 16, greedy", _DFLASH),
    Reported("eagle3", 2.66, 5.30, "retrained, a chain of 8, temperatures 1|1", _DSPARK),
    Reported("dflash", 4.24, 6.54, "budget 16, greedy", _DFLASH),
    Reported("dflash", 3.11, 5.33, "retrained, budget 8, temperatures 1|1", _DSPARK),
    Reported("dflare", 4.37, None, "its authors' own setting", _STUDY),
    Reported("domino", 5.12, 9.68, "released weights, budget 16, greedy", _DSPINE),
    Reported("dspark", 3.72, 6.17, "budget 8, temperatures 1|1", _DSPARK),
)
