"""What is left of a study, and what it will take."""

import dataclasses
from collections.abc import Sequence

from specjax.io.documents import Json, as_json
from specjax.study.cells import Cell, CellStore


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkLeft:
    cells: int
    done: int
    stale: int  # Of those done: other code computed them.
    hours: float  # Of one device, for those not done.
    gigabytes: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkOfKind(WorkLeft):
    kind: str


@dataclasses.dataclass(frozen=True)
class DryRun:
    work: list[WorkOfKind]
    total: WorkLeft
    teraflops: float

    def to_json(self) -> Json:
        return as_json(self)


def dry_run(cells: Sequence[Cell], store: CellStore, teraflops: float) -> DryRun:
    def work_left(some: Sequence[Cell]) -> WorkLeft:
        left = [cell for cell in some if not store.is_done(cell)]
        return WorkLeft(
            cells=len(some),
            done=len(some) - len(left),
            stale=sum(map(store.is_stale, some)),
            hours=sum(cell.flops for cell in left) / (3600e12 * teraflops),
            gigabytes=sum(cell.disk for cell in left) / 1e9,
        )

    work = [
        WorkOfKind(kind=kind, **vars(work_left([cell for cell in cells if cell.kind == kind])))
        for kind in dict.fromkeys(cell.kind for cell in cells)
    ]
    return DryRun(work, work_left(cells), teraflops)
