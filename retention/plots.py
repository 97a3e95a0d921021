"""The figures, for files and for the report. None of them draws a user's labels."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, PercentFormatter

from retention.quantities import GIB, duration
from retention.simulate.outcome import Outcome
from specjax.io.figures import new_figure

if TYPE_CHECKING:
    from retention.description import AgeBand

Curve = Sequence[tuple[float, float]]  # Mean blocks and hit rate.

_BLUE, _ORANGE, _GREY, _PALE = "#1b6ca8", "#d9782d", "#6b7280", "#b6bcc6"
_COLOURS = {"One timeout": _ORANGE, "LRU": _GREY, "FIFO": _PALE, "Belady's ceiling": _PALE}
_CLOCKS = ((3600, "Hours"), (60, "Minutes"))
_OTHERS = (_BLUE, "#2f9e6e", "#8e5bb5")


def _memory_unit(block_bytes: int | None) -> tuple[float, str]:
    return (block_bytes / GIB, "GiB") if block_bytes else (1, "blocks")


def _plain(value: float, _: Any) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:g}"


def hits_against_memory(
    panels: Mapping[str, Mapping[str, Curve]],
    block_bytes: int | None = None,
    chosen: tuple[float, float] | None = None,
    pool: int | None = None,
) -> Figure:
    """With a `pool`, which is marked, the curves are by the pool's size and not by mean memory."""
    figure, axes = new_figure(len(panels))
    scale, unit = _memory_unit(block_bytes)
    for panel, (title, curves) in zip(axes, panels.items(), strict=True):
        others = iter(_OTHERS)
        for name, curve in curves.items():
            points = sorted((blocks * scale, rate) for blocks, rate in curve if blocks > 0)
            colour = _COLOURS.get(name.partition(" with ")[0]) or next(others)
            if points:
                # Mixing two points gives a straight line, which a logarithmic axis must bend.
                memory, rates = np.transpose(points)
                fine = np.union1d(memory, np.geomspace(memory[0], memory[-1], 200))
                panel.plot(fine, np.interp(fine, memory, rates), color=colour, label=name, lw=1.4)
                panel.plot(memory, rates, ".", color=colour)
        if chosen and chosen[0] > 0:
            ring: dict[str, Any] = {"markersize": 11, "fillstyle": "none", "color": "black"}
            panel.plot(chosen[0] * scale, chosen[1], "o", label="This profile", **ring)
        if pool:
            panel.axvline(pool * scale, color="black", ls=":", lw=1, label="Your pool")
        if panel.lines:
            low, high = panel.dataLim.intervalx
            panel.set_xscale("log" if high > 30 * low else "linear")
            above: dict[str, Any] = {"ncols": 3, "loc": "lower left", "bbox_to_anchor": (0, 1)}
            panel.legend(frameon=False, **({} if title else above))
        measure = "Size of the pool" if pool else "Mean memory"
        panel.set(title=title, xlabel=f"{measure}, {unit}", ylabel="Hit rate", ylim=(0, None))
        panel.xaxis.set_major_formatter(FuncFormatter(_plain))
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def reuse_ages(ages: Sequence["AgeBand"]) -> Figure:
    figure, (panel,) = new_figure(height=2.8)
    total = sum(row.reuses for row in ages)
    panel.bar(range(len(ages)), [row.reuses / total for row in ages], color=_BLUE)
    names = [duration(row.up_to) for row in ages]
    panel.set_xticks(range(len(ages)), names, rotation=45 if len(ages) > 10 else 0)
    panel.set(xlabel="Time since the block's last use, up to", ylabel="Share of reuses")
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def occupancy(outcomes: Mapping[str, Outcome], block_bytes: int | None) -> Figure:
    """Mean memory in each stretch of time, with a band up to its peak."""
    figure, (panel,) = new_figure(height=2.8)
    scale, unit = _memory_unit(block_bytes)
    end = max(outcome.seconds for outcome in outcomes.values())
    step, clock = next((unit for unit in _CLOCKS if end > 2 * unit[0]), (1, "Seconds"))
    for name, outcome in outcomes.items():
        edges, colour = outcome.edges / step, _COLOURS.get(name, _BLUE)
        _, _, storage, peak = outcome.timeline * scale
        mean = storage / np.diff(outcome.edges).clip(1e-6)
        panel.stairs(peak, edges, baseline=mean, fill=True, color=colour, alpha=0.18)
        panel.stairs(mean, edges, baseline=None, color=colour, label=name, linewidth=1.4)
    panel.set(xlabel=f"{clock} into the window", ylabel=f"Memory, {unit}", ylim=(0, None))
    panel.yaxis.set_major_formatter(FuncFormatter(_plain))
    panel.legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    return figure
