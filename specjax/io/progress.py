"""How libraries report on long work without printing."""

from collections.abc import Callable

# Called with the name of a task, the units done and the units in all.
Progress = Callable[[str, float, float], None]
# Called with a sentence for the user.
Announce = Callable[[str], None]


def silent(task: str, done: float, total: float) -> None:
    """The `Progress` that shows nothing."""


def unannounced(message: str) -> None:
    """The `Announce` that says nothing."""


def duration(seconds: float) -> str:
    """Rounded, as a person would say it."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"
