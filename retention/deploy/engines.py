"""Writes a profile as an engine's settings, and replays those under the engine's own rules.

No engine has the model's rules (delete at expiry, renew on access, differ by group), so the
optimiser's figures do not carry over. The rules here follow each engine's documentation and
source; they have not been compared with a running engine.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from retention.assignment import assign
from retention.deploy.runtime import hint, token_ranges, whole_milliseconds
from retention.profile import Profile
from retention.quantities import DAY, SECOND
from retention.settings import Evaluation
from retention.simulate import hints
from retention.simulate.evaluation import Lru, capacity_of, check_suits, score
from retention.simulate.outcome import Outcome
from retention.simulate.simulator import Cache, simulate
from retention.solve import grids
from retention.traces.trace import Trace, spans
from specjax.io.documents import Format, provenance
from specjax.io.errors import UserError, require

FORMAT = Format("retention export", 1)

_LONGEST_PIN = DAY // 1000  # Mooncake's default --max_kv_soft_pin_ttl, in milliseconds.


@dataclasses.dataclass(frozen=True)
class Export:
    """With a trace, the outcomes are those of its last window."""

    engine: str
    profile: Profile
    settings: dict[str, Any]
    rules: str
    promised: Outcome | None = None  # The settings, under the engine's rules.
    modelled: Outcome | None = None  # The profile, under the optimiser's.
    lru: Lru | None = None  # The same store, with no settings at all.

    @property
    def advice(self) -> str:
        if self.promised is None:
            return (
                "No trace was given, so nothing is promised. Give --trace to replay the settings."
            )
        promise = f"Under this engine's rules the settings hit {self.promised.hit_rate:.1%}"
        if self.lru is None:
            return f"{promise}."
        versus = (
            f"{promise} in {self.lru.capacity:,} blocks; "
            f"LRU alone hits {self.lru.outcome.hit_rate:.1%}."
        )
        return versus + (" Keep LRU." if self.lru.outcome.reward >= self.promised.reward else "")

    def to_json(self, block_bytes: int | None = None) -> dict[str, Any]:
        figures = {"promised": self.promised, "modelled": self.modelled, "lru": self.lru}
        units = self.profile.price, block_bytes
        return FORMAT.stamp(
            {"engine": self.engine, "settings": self.settings, "rules": self.rules}
            | {name: figure.to_json(*units) for name, figure in figures.items() if figure}
            | {"advice": self.advice, **provenance()}
        )


@dataclasses.dataclass(frozen=True)
class _Engine:
    rules: str
    # From a profile and the traffic before the held-out window, to the settings and the profile
    # that they amount to.
    write: Callable[[Profile, Trace | None], tuple[dict[str, Any], Profile]]
    hints: hints.Rules | None  # None for a store that deletes at expiry.


def _in_milliseconds(profile: Profile, longest: float = math.inf) -> Profile:
    rounded = (int(min(whole_milliseconds(time), longest)) * 1000 for time in profile.timeouts)
    return dataclasses.replace(profile, microseconds=tuple(rounded))


def _tensorrt_llm(profile: Profile, past: Trace | None) -> tuple[dict[str, Any], Profile]:
    profile, grouping, size = _in_milliseconds(profile), profile.grouping, profile.block_size
    settings: dict[str, Any] = {"groups": [{"group": name} | hint(t) for name, t in profile.named]}
    if grouping.kind == "history":
        settings["per_request"] = "retention.token_ranges(retainer.timeouts(ids), block_size)"
        return settings, profile
    require(size is not None or not grouping.edges, "Token ranges need the log's --block_size.")
    conditions: list[dict[str, str]] = [{"second_block": str(key)} for key in grouping.families]
    conditions += [{grouping.label: value} for value in grouping.values]
    levels = [grouping.level(depth) for depth in range(1, max(grouping.edges, default=1) + 1)]
    settings[
        "requests"
    ] = [  # The first entry that matches a request applies. The last always does.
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
    pins = [
        {
            "group": name,
            "soft_pin_action": "ENABLE" if time else "DISABLE",
            "soft_pin_ttl_ms": whole_milliseconds(time) or None,
        }
        for name, time in profile.named
    ]
    return {"groups": pins}, profile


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
    settings = {"extra_config": {"valkey_enable_ttl": True, "valkey_ttl_sec": seconds}}
    return settings, Profile.single(seconds)


_ENGINES = {
    "tensorrt_llm": _Engine(
        "A duration raises a block's priority and restarts at each use. Nothing is deleted until "
        "the pool is full; then leaves go, lowest priority first.",
        _tensorrt_llm,
        hints.Rules(hits_renew=True, leaves_only=True, zero_is_unwanted=True),
    ),
    "mooncake": _Engine(
        "A soft pin runs from the write, and reads do not extend it. Nothing is deleted until the "
        "store is full; then unpinned objects go first.",
        _mooncake,
        hints.Rules(hits_renew=False, leaves_only=False, zero_is_unwanted=False),
    ),
    "lmcache": _Engine(
        "Valkey deletes every key one fixed time after its write, and reads do not extend that.",
        _lmcache,
        None,
    ),
}


def export(profile: Profile, engine: str, trace: Trace | None = None, **settings: Any) -> Export:
    """`profile` as settings for tensorrt_llm, mooncake or lmcache.

    `settings` are the fields of `Evaluation`. Where hints need a capacity and none is given, it is
    the profile's own peak.
    """
    if engine not in _ENGINES:
        raise UserError(f"--engine should be one of {', '.join(_ENGINES)}; got {engine}.")
    target, evaluation = _ENGINES[engine], Evaluation(**settings)
    if trace is None:
        return Export(engine, profile, target.write(profile, None)[0], target.rules)

    check_suits(profile, trace)
    start, end = list(spans(trace, evaluation.split).values())[-1]
    window = trace.window(start, end, warm=evaluation.warm)
    sized = dataclasses.replace(profile, block_size=profile.block_size or trace.source.block_size)
    written, applied = target.write(sized, trace.window(0, start or end))
    modelled, capacity = score(window, profile), capacity_of(evaluation, trace.source)
    if target.hints is None:
        promised = score(window, applied, Cache(capacity, hits_renew=False))
    else:
        capacity = capacity or max(1, math.ceil(modelled.peak_blocks))
        groups = assign(applied.grouping, window)
        promised = hints.simulate(window, applied.microseconds, groups, capacity, target.hints)
    lru = Lru.of(window, capacity) if capacity else None
    return Export(engine, profile, written, target.rules, promised, modelled, lru)
