"""Which blocks share a timeout.

A grouping sorts each write of a block by a *row*, which belongs to the request (its family or its
label), and a *level*, which belongs to the block (its depth, or how often it was written before).

    kind         row      level
    global       -        -
    group        family   first block, or not
    depth        -        1 | 2 | 3-4 | 5-8 | ... | 129 and more
    group_depth  family   as depth
    history      -        earlier requests that named it: 0 | 1 | 2-3 | 4-7 | ...
    label        label    -

The first four are the paper's (section 4). A group is fixed when the block is written and depends
only on the past, never on hits, so every one of them leaves the problem a single cut.
"""

import bisect
import dataclasses
import itertools

from retention.settings import Kind

_BANDS = (2, 3, 5, 9, 17, 33, 65, 129)
_EDGES: dict[Kind, tuple[int, ...]] = {
    "global": (),
    "group": (2,),
    "depth": _BANDS,
    "group_depth": _BANDS,
    "history": (1, 2, 4, 8),
    "label": (),
}


@dataclasses.dataclass(frozen=True)
class Grouping:
    kind: Kind = "global"
    edges: tuple[int, ...] = ()  # The depths, or counts, at which a new level begins.
    families: tuple[int, ...] = ()  # The keys of the commonest second blocks.
    label: str = ""
    values: tuple[str, ...] = ()  # The commonest values of the label.
    forget_after: int = 0  # Idle microseconds that reset a block's count.

    @classmethod
    def of(cls, kind: Kind) -> "Grouping":
        return cls(kind, _EDGES[kind])

    @property
    def rows(self) -> int:
        """The last row is for every family or value that has none of its own."""
        return len(self.families) + len(self.values) + 1

    def __len__(self) -> int:
        return self.group(self.rows - 1, len(self.edges)) + 1

    def level(self, depth_or_count: int) -> int:
        return bisect.bisect_right(self.edges, depth_or_count)

    def group(self, row: int, level: int) -> int:
        if self.kind == "label":
            return row
        return row * len(self.edges) + level if level else 0  # All first blocks share group 0.

    @property
    def title(self) -> str:
        return f"label ({self.label})" if self.kind == "label" else self.kind

    @property
    def parents(self) -> list[int] | None:
        """For each group, the group whose timeout an ordered profile may not exceed, or -1.

        Under that order a block never outlives its predecessor: the predecessor is shallower, and
        has been written at least as often. Labels have no such order, and give `None`.
        """
        if self.kind == "label":
            return None
        if self.kind == "history":
            return [*range(1, len(self)), -1]
        return [-1] + [
            self.group(row, level) for row in range(self.rows) for level in range(len(self.edges))
        ]

    @property
    def names(self) -> list[str]:
        if self.kind == "global":
            return ["all blocks"]
        if self.kind == "label":
            return [f"{self.label} {value}" for value in self.values] + [f"any other {self.label}"]
        if self.kind == "history":
            return ["new"] + [f"seen {span} before" for span in self._spans("×")]
        rows = [f"family {key}, " for key in self.families]
        rows.append("other families, " if rows else "")
        return ["first block"] + [f"{row}depth {span}" for row in rows for span in self._spans("")]

    def _spans(self, unit: str) -> list[str]:
        closed = [
            f"{low}{unit}" if high == low + 1 else f"{low}–{high - 1}{unit}"
            for low, high in itertools.pairwise(self.edges)
        ]
        return [*closed, f"{self.edges[-1]}{unit} or more"]
