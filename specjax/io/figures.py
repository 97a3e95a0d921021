"""Figures in one style, for files and for pages."""

import io
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from specjax.io.errors import require
from specjax.io.files import PathLike, replacing


def new_figure(panels: int = 1, height: float = 3.6) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(7.5 if panels == 1 else 4.8 * panels, height), layout="constrained")
    axes = list(figure.subplots(1, panels, squeeze=False)[0])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", color="#e5e7eb")
        panel.set_axisbelow(True)
    return figure, axes


def to_svg(figure: Figure) -> str:
    """An element to place in a page."""
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "specjax"}):
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"])
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def save(figure: Figure, path: PathLike) -> None:
    kind = Path(path).suffix.lower().lstrip(".")
    require(kind in ("png", "svg", "pdf"), f"{path} should end in .png, .svg or .pdf.")
    with replacing(path) as scratch:
        figure.savefig(scratch, format=kind, dpi=130)
