"""What a plan is asked. Imports no JAX."""

import re
from typing import NamedTuple

from specjax.io.errors import UserError
from specjax.settings import Sampling

ALL = "all"  # The task that pools the others.


class Temperatures(NamedTuple):
    target: float
    draft: float

    def __str__(self) -> str:
        return f"{self.target:g}|{self.draft:g}"


def parse_temperatures(pair: str) -> Temperatures:
    try:
        parsed = Temperatures(*map(float, re.split("[|/]", pair)))
    except (TypeError, ValueError):
        raise UserError(f"--temperatures has {pair!r}. Write TARGET/DRAFT, such as 1/0.") from None
    Sampling(parsed.target, draft_temperature=parsed.draft)
    return parsed
