"""A schedule of budgets as vLLM's and SGLang's own settings."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from specjax.drafters.tree import default_width
from specjax.formats.engines import launch_command
from specjax.formats.layouts import method
from specjax.formats.released import parse_released
from specjax.formats.stored import EXPORTED_FOR
from specjax.io.documents import Json, read_json
from specjax.io.errors import UserError
from specjax.plan.planner import Range

ADAPTIVE_FILE = "sglang_adaptive.json"
_LONGEST_MATCH = 8  # Of our lookup, whose acceptance the plan assumes.
_TREE_DEPTH = 7
_ANY_DEPTH = 32  # A target's depth only picks default taps.


class Offer(NamedTuple):
    """A drafter as an engine would be given it."""

    method: str | None  # ngram, eagle3, dflash, dspark or draft_model.
    path: str
    engines: Sequence[str]  # Those that serve it.
    branches: int = 1  # 0 for a tree whose width follows its budget.
    exported: bool = True  # If not, it is in our own layout.

    def model(self, engine: str) -> str:
        return self.path if self.exported else f"{self.path.rstrip('/')}-{engine}"


def vllm(offer: Offer, schedule: Sequence[Range], sampled: bool) -> Json:
    """The value of --speculative-config. vLLM counts drafts, without the anchor."""
    ranges = [[first, last, budget - 1] for first, last, _, budget in schedule]
    config: Json = {"method": offer.method}
    if offer.method == "ngram":
        config |= {"prompt_lookup_min": 1, "prompt_lookup_max": _LONGEST_MATCH}
    else:
        config["model"] = offer.model("vllm")
        config |= {"draft_sample_method": "probabilistic"} if sampled else {}
    config["num_speculative_tokens"] = max(drafts for *_, drafts in ranges)
    if len(ranges) > 1:  # A schedule can cost CUDA graphs, so none is given without need.
        config["num_speculative_tokens_per_batch_size"] = ranges
    return config


def sglang(offer: Offer, schedule: Sequence[Range], fixed: int, sampled: bool) -> Json:
    """Its flags and, for EAGLE-3's chains, which alone can follow a schedule, the adaptive file."""
    adaptive = offer.method == "eagle3" and offer.branches == 1 and len(schedule) > 1
    drafts = (max(entry.budget for entry in schedule) if adaptive else fixed) - 1
    if offer.method == "ngram":
        words = ["--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", str(fixed)]
    else:
        command = launch_command("sglang", str(offer.method), "", offer.model("sglang"), drafts)
        words = command[command.index("--speculative-algorithm") :]
    values = dict(zip(words[::2], words[1::2], strict=True))
    if offer.branches != 1:
        values["--speculative-eagle-topk"] = str(offer.branches or default_width(drafts))
        values["--speculative-num-steps"] = str(min(drafts, _TREE_DEPTH))
    flags = [f"{name}={value}" for name, value in values.items()]
    if sampled and offer.method != "ngram" and offer.branches == 1:
        flags.append("--speculative-use-rejection-sampling")
    if not adaptive:
        return {"flags": flags, "adaptive_config": None}
    flags += ["--speculative-adaptive", f"--speculative-adaptive-config={ADAPTIVE_FILE}"]
    tiers = {str(entry.first): {"candidate_steps": [entry.budget - 1]} for entry in schedule}
    return {"flags": flags, "adaptive_config": tiers}


def guess_method(drafter: str) -> str | None:
    """Of a drafter that timings name but do not describe: lookup, or an export on this machine."""
    path = Path(drafter).expanduser() / "config.json"
    if not path.is_file():
        return drafter if drafter == "ngram" else None
    document = read_json(path)
    depth = (document.get(EXPORTED_FOR) or {}).get("layers", _ANY_DEPTH)
    with contextlib.suppress(UserError):
        return method(parse_released(document, depth, str(path)).network)
    return None
