"""How libraries report on long work without printing."""

from collections.abc import Callable

# Called with the name of a task, the units done and the units in all.
Progress = Callable[[str, float, float], None]


def silent(task: str, done: float, total: float) -> None:
    """The `Progress` that shows nothing."""
