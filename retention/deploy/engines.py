"""The engines that take timeouts: how each one's settings are written, and how it applies them.

No engine has the model's rules (delete at expiry, renew on access, differ by group), so the
optimiser's figures do not carry over. The rules here follow each engine's documentation and
source, and are unverified on a running one.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from retention.deploy.runtime import hint, token_ranges, whole_milliseconds
from retention.profile import Profile
from retention.quantities import DAY, SECOND
from retention.simulate import pins, priorities
from retention.simulate.outcome import Outcome
from retention.simulate.simulator import Cache, simulate
from retention.solve import grids
from retention.traces.trace import Trace
from specjax.io.errors import require

_LONGEST_PIN = DAY // 1000  # Mooncake's default --max_kv_soft_pin_ttl, in milliseconds.


@dataclasses.dataclass(frozen=True)
class Engine:
    rules: str
    # From a profile and the traffic before the held-out window, to the settings and the profile
    # that they amount to.
    write: Callable[[Profile, Trace | None], tuple[dict[str, Any], Profile]]
    # Replays a window, timeouts, groups and a capacity. None for a store that deletes at expiry.
    replay_hints: Callable[[Trace, Sequence[int], np.ndarray, int], Outcome] | None


def _in_milliseconds(profile: Profile, longest: float = math.inf) -> Profile:
    rounded = (int(min(whole_milliseconds(time), longest)) * 1000 for time in profile.timeouts)
    return dataclasses.replace(profile, microseconds=tuple(rounded))


def _tensorrt_llm(profile: Profile, past: Trace | None) -> tuple[dict[str, Any], Profile]:
    profile, grouping, size = _in_milliseconds(profile), profile.grouping, profile.block_size
    settings: dict[str, Any] = {"groups": [{"group": name} | hint(t) for name, t in profile.named]}
    if grouping.kind == "history":
        timeouts = "retainer.timeouts(ids)" if any(profile.timeouts) else "[0] * len(ids)"
        settings["per_request"] = f"retention.token_ranges({timeouts}, block_size)"
        return settings, profile
    require(size is not None or not grouping.edges, "Token ranges need the log's --block_size.")
    conditions: list[dict[str, str]] = [{"second_block": str(key)} for key in grouping.families]
    conditions += [{grouping.label: value} for value in grouping.values]
    levels = [grouping.level(depth) for depth in range(1, max(grouping.edges, default=1) + 1)]
    # The first entry that matches a request applies. The last always does.
    settings["requests"] = [
        {
            "when": condition,
            "token_range_retention_configs": token_ranges(
                [profile.timeouts[grouping.group(row, level)] for level in levels], size or 1
            ),
        }
        for row, condition in enumerate([*conditions, {}])
    ]
    return settings, profile


def _mooncake(profile: Profile, past: Trace | None) -> tuple[dict[str, Any], Profile]:
    profile = _in_milliseconds(profile, _LONGEST_PIN)
    groups = [
        {
            "group": name,
            "soft_pin_action": "ENABLE" if time else "DISABLE",
            "soft_pin_ttl_ms": whole_milliseconds(time) or None,
        }
        for name, time in profile.named
    ]
    return {"groups": groups}, profile


def _lmcache(profile: Profile, past: Trace | None) -> tuple[dict[str, Any], Profile]:
    """Hits do not renew, so the best timeout is not the model's. Replay searches for it."""
    if past is None:
        require(
            len(set(profile.timeouts)) == 1,
            "LMCache takes one timeout for all keys, and this profile has several. Give --trace, "
            "and the best one will be found.",
        )
        seconds = max(1, math.ceil(profile.timeouts[0]))
    else:
        times = np.union1d(grids.reaching(past.horizon), profile.microseconds)
        choices = sorted({max(1, math.ceil(time / SECOND)) for time in times})
        cache = Cache(hits_renew=False)
        seconds = max(
            choices, key=lambda s: simulate(past, [s * SECOND], cache=cache).utility(profile.price)
        )
    settings = {
        "l2_adapter": {"type": "valkey", "ttl_seconds": seconds},
        "extra_config": {"valkey_enable_ttl": True, "valkey_ttl_sec": seconds},
    }
    return settings, Profile.single(seconds)


ENGINES = {
    "tensorrt_llm": Engine(
        "A duration raises a block's priority and restarts at each use. When it ends, the block "
        "joins the back of the LRU queue. A full pool evicts from the lowest priority's queue.",
        _tensorrt_llm,
        priorities.simulate,
    ),
    "mooncake": Engine(
        "A soft pin runs from the write, and reads do not extend it. Nothing is deleted until the "
        "store is full; then unpinned objects go first.",
        _mooncake,
        pins.simulate,
    ),
    "lmcache": Engine(
        "Valkey deletes every key one fixed time after its write, and reads do not extend that. "
        "Give the LMCache server l2_adapter, with your startup_nodes, as --l2-adapter. "
        "extra_config is for the deprecated in-process mode.",
        _lmcache,
        None,
    ),
}
