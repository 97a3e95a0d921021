"""What became of a log's rows: each one that was dropped or shortened, and why."""

import collections
import dataclasses
import warnings
from typing import Literal, NamedTuple

from specjax.io.errors import UserError, UserNotice


class Unusable(Exception):
    """A well-formed row or turn that cannot be trained on. The argument is the reason."""


class LedgerEntry(NamedTuple):
    action: Literal["dropped", "shortened"]
    reason: str
    where: str


@dataclasses.dataclass(frozen=True)
class RowCount:
    action: str
    reason: str
    count: int
    first: str  # Where it first happened.


@dataclasses.dataclass
class RowLedger:
    skip_bad_rows: bool = False
    shapes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    entries: list[LedgerEntry] = dataclasses.field(default_factory=list)
    # For each field that was not applied, how many rows have it.
    ignored: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def drop(self, where: str, reason: object) -> None:
        self.entries.append(LedgerEntry("dropped", str(reason).rstrip("."), where))

    def shorten(self, where: str, reason: str) -> None:
        self.entries.append(LedgerEntry("shortened", reason, where))

    def malformed(self, where: str, problem: object) -> None:
        """A row that cannot be read may mean a wrong or damaged file, so it stops the command."""
        if not self.skip_bad_rows:
            raise UserError(f"{where}: {problem}. Mend the row, or give --skip_bad_rows.") from None
        self.drop(where, problem)

    def counts(self) -> list[RowCount]:
        """For each action and reason: how often, and the first place."""
        places: dict[tuple[str, str], list[str]] = {}
        for action, reason, where in self.entries:
            places.setdefault((action, reason), []).append(where)
        return [
            RowCount(action, reason, len(found), found[0])
            for (action, reason), found in sorted(places.items(), key=lambda item: -len(item[1]))
        ]

    def lines(self, most: int = 12) -> list[str]:
        counts = self.counts()
        shown = [f"{c.count} {c.action}, first at {c.first}: {c.reason}." for c in counts[:most]]
        if rest := sum(c.count for c in counts[most:]):
            shown.append(f"{rest} more, for other reasons.")
        return shown

    def warn(self) -> None:
        if self.entries:
            warnings.warn(" ".join(self.lines()), UserNotice, stacklevel=2)
