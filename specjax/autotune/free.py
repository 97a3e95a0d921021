"""The drafters that cost no training."""

from collections.abc import Sequence
from typing import Any

from specjax.drafters.interface import Drafter
from specjax.formats.drafter import default_drafter, load_drafter
from specjax.formats.mtp import has_head
from specjax.io.keywords import convert
from specjax.target.loading import Target


def ready_made(target: Target, engine: str | None) -> list[str]:
    """Trained drafters that come with the target or with us. No engine runs the bundled one."""
    names = ["mtp"] if has_head(target) else []
    if not engine and default_drafter(target) == "bundled":
        names.append("bundled")
    return names


def without_suffix(name: str) -> str:
    return "ngram" if name == "suffix" else name.removesuffix("+suffix")


def free_drafters(
    target: Target, given: Sequence[Any], engine: str | None = None
) -> dict[str, Drafter]:
    """By the name that --drafter takes. An engine's suffix lookup is not ours, and is left out."""
    ready, named = ready_made(target, engine), (convert("drafters", own, str) for own in given)
    remembering = [] if engine else ["suffix", *(f"{name}+suffix" for name in ready)]
    names = dict.fromkeys(["ngram", *ready, *remembering, *named])
    return {name: load_drafter(name, target) for name in names if name != "none"}
