"""A prefix-cache log as flat integer arrays, and its windows.

Axes, here and throughout the package: R requests, M lookups, N distinct blocks, G groups,
K thresholds (the non-zero timeouts that the groups may take, all groups together).
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from retention.quantities import DAY, GIB, SECOND, Number, duration, exact
from retention.traces.cells import whole_number
from specjax.io.errors import UserError, require

MODEL_LABELS = ("model", "model_name")
_MOST_TOKENS = 2**31  # In one request.


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a trace came from, and what was inferred about it."""

    name: str = "requests"
    format: str = "python"
    time_unit: str = "s"
    origin: str = "time zero"
    block_size: int | None = None
    block_bytes: int | None = None
    skipped_lines: int = 0
    notes: tuple[str, ...] = ()

    def blocks_in(self, gib: Number, flag: str) -> Fraction:
        if self.block_bytes is None:
            raise UserError(f"{flag} needs the size of a block. Give --model or --block_bytes.")
        return exact(gib, flag) * GIB / self.block_bytes


class Label(NamedTuple):
    codes: np.ndarray  # [R] int32, each an index into `values`
    values: tuple[str, ...]


class Weights(NamedTuple):
    """Block b weighs `per_block[b] / unit`. With no array, every block weighs one."""

    per_block: np.ndarray = np.empty(0, np.int32)  # [N] or [0]
    unit: int = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """Requests in order of arrival. Those before time zero warm the cache and are not counted."""

    times: np.ndarray  # [R] int64 microseconds
    offsets: np.ndarray  # [R+1] int64: request r names blocks[offsets[r] : offsets[r + 1]]
    blocks: np.ndarray  # [M] int32, each the number of a whole prefix
    keys: np.ndarray  # [N] uint64: each block's id outside this trace
    horizon: int  # Storage is charged up to this time.
    labels: Mapping[str, Label] = dataclasses.field(default_factory=dict)
    rewards: Weights = dataclasses.field(default_factory=Weights)  # What a hit earns.
    sizes: Weights = dataclasses.field(default_factory=Weights)  # What storage is charged on.
    source: Source = Source()
    # How each request ended, as text, where the log says. The keys are `formats.ENDINGS`.
    endings: Mapping[str, Label] = dataclasses.field(default_factory=dict)
    # [R] the replica that serves each request, or [0] if there is one.
    routes: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def by_replica(self) -> list[np.ndarray]:
        """The requests of each replica that has any."""
        if not len(self.routes):
            return [np.arange(len(self.times))]
        order = np.argsort(self.routes, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.routes[order])) + 1)

    @property
    def first(self) -> int:
        """The first request that counts."""
        return int(np.searchsorted(self.times, 0))

    @property
    def lookups(self) -> int:
        return int(self.offsets[-1] - self.offsets[self.first])

    @property
    def models(self) -> tuple[str, ...]:
        """The models that the log names, if any."""
        return next((self.labels[name].values for name in MODEL_LABELS if name in self.labels), ())

    def tokens(self, ending: str) -> np.ndarray:
        """Each request's "prompt_tokens", "cached_tokens" or "output_tokens" [R]. -1 is unknown."""

        def count(text: str) -> int:
            try:
                return min(whole_number(text, ending), _MOST_TOKENS)
            except ValueError:
                return -1

        if ending not in self.endings:
            return np.full(len(self.times), -1)
        codes, texts = self.endings[ending]
        return np.array([count(text) for text in texts])[codes]

    def window(self, start: int, end: int, *, warm: bool = False) -> "Trace":
        """The arrivals in [start, end), timed from `start`. The trace's own end is included."""
        low = 0 if warm else int(np.searchsorted(self.times, start))
        high = len(self.times) if end >= self.horizon else int(np.searchsorted(self.times, end))

        def cut(labels: Mapping[str, Label]) -> dict[str, Label]:
            return {name: Label(own.codes[low:high], own.values) for name, own in labels.items()}

        return dataclasses.replace(
            self,
            times=self.times[low:high] - start,
            offsets=self.offsets[low : high + 1] - self.offsets[low],
            blocks=self.blocks[self.offsets[low] : self.offsets[high]],
            horizon=end - start,
            labels=cut(self.labels),
            endings=cut(self.endings),
            routes=self.routes[low:high],
        )

    def floored(self, step: int) -> "Trace":
        """The trace as a clock that ticks every `step` microseconds would have recorded it."""
        times, horizon = self.times // step * step, self.horizon // step * step
        return dataclasses.replace(self, times=times, horizon=horizon)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self.source) | {
            "requests": len(self.times),
            "lookups": self.lookups,
            "distinct_blocks": len(self.keys),
            "seconds": self.horizon / SECOND,
        }


Spans = dict[str, tuple[int, int]]  # The start and end of each window that exists.
Split = str | Sequence[Number] | None


def spans(trace: Trace, split: Split, *, whole_days: bool = True) -> Spans:
    """Cuts the trace's time into training, validation and test.

    `split` is three percentages, or "none" to train on everything. `None` is 40,20,40, which
    `whole_days` rounds in a long log so that every window sees each hour of the day equally.
    """
    if isinstance(split, str) and split.strip().lower() == "none":
        split = (100, 0, 0)
    shares = _shares((40, 20, 40) if split is None else split)
    cuts = [math.ceil(trace.horizon * sum(shares[:count]) / 100) for count in (1, 2)]
    if split is None and whole_days and trace.horizon >= 5 * DAY:
        cuts = [round(cut / DAY) * DAY for cut in cuts]
    edges = [0, *cuts, trace.horizon]
    found = {
        name: (edges[index], edges[index + 1])
        for index, name in enumerate(("train", "validation", "test"))
        if shares[index]
    }
    for name, (start, end) in found.items():
        require(
            trace.window(start, end).lookups > 0 and (start < end or len(found) == 1),
            f"The {name} window of {trace.source.name}, from {duration(start / SECOND)} to "
            f"{duration(end / SECOND)}, is empty: it holds no lookup of a full block. Change "
            "--split (none trains on everything), or give --origin=first if the log starts late.",
        )
    return found


def last_span(cuts: Spans) -> tuple[int, int]:
    """The window on which policies are compared: the test window, if there is one."""
    return list(cuts.values())[-1]


def _shares(split: str | Sequence[Number]) -> list[Fraction]:
    parts = split.split(",") if isinstance(split, str) else split
    problem = (
        "--split takes three percentages that add up to 100, with some for training, such as "
        f"40,20,40, or none; got {split!r}."
    )
    try:
        shares = [exact(part, "--split") for part in parts]
    except UserError:
        raise UserError(problem) from None
    require(len(shares) == 3 and sum(shares) == 100 and shares[0] > 0, problem)
    return shares
