"""`export`: a profile as an engine's settings, replayed under the engine's rules beside its LRU."""

import dataclasses
import math
import os
import warnings
from typing import Any

from retention.assignment import assign
from retention.deploy.engines import ENGINES
from retention.deploy.plugins import LAUNCHERS, PluginArchive
from retention.eviction.identity import CacheIdentity
from retention.eviction.table import STOP
from retention.memory import token_bytes
from retention.profile import Profile
from retention.settings import DEFAULT_PRICE, EngineName, Evaluation, Fleet, Reading, Routing
from retention.simulate import pool
from retention.simulate.evaluation import (
    Lru,
    capacity_of,
    check_cache,
    check_fleet,
    check_suits,
    score,
)
from retention.simulate.outcome import Gain, Outcome, gain_in_hits
from retention.simulate.routing import routed
from retention.simulate.simulator import Cache
from retention.traces.trace import Trace, last_span, spans
from specjax.io.documents import Format, provenance
from specjax.io.errors import UserError, UserNotice, require
from specjax.io.files import PathLike, local_path
from specjax.io.keywords import as_keywords, checked

_FORMAT = Format("retention export", 1)
_LOGGED = "Requests' hashes are logged, and no text."
_LOGGING_RULES = f"The engine evicts by its own LRU. {_LOGGED}"
_SHADOW_RULES = f"The plug-in only counts what the profile's table would hit. {_LOGGING_RULES}"
_EVICTING_RULES = (
    "Nothing expires. A full pool evicts the idle leaf that the profile's table ranks lowest, and "
    f"follows LRU while the table trails it in shadow. {_LOGGED}"
)


@dataclasses.dataclass(frozen=True)
class Export:
    """With a trace, the outcomes are those of its last window."""

    engine: str
    profile: Profile | None  # None for a plug-in that only logs.
    settings: dict[str, Any]
    rules: str
    promised: Outcome | None = None  # The settings, under the engine's rules.
    modelled: Outcome | None = None  # The profile, under the optimiser's.
    lru: Lru | None = None  # The same store, with no settings at all.
    gain: Gain | None = None  # In hits, of the profile's settings over `lru`.
    withheld: Outcome | None = None  # Hints that did not beat LRU, and so are not in `settings`.
    notes: tuple[str, ...] = ()  # What the figures rest on.
    plugin: PluginArchive | None = None  # What the settings load. Its `save` writes it.

    @property
    def advice(self) -> str:
        if self.profile is None:
            return (
                "With no profile, the plug-in only logs. Give its folder to `retention pool`, with "
                "the --capacity that the engine prints, and export the profile that it saves."
            )
        if self.promised is None:
            verdict = (
                "No trace was given, so nothing is promised, and these settings may lose to LRU. "
                "Give --trace to replay them."
            )
            return " ".join([verdict, *self.notes])
        tried = self.withheld or self.promised
        offered = "the profile's table" if self.plugin else "the profile's hints"
        subject = f"{offered} would" if self.withheld else "the settings"
        verdict = f"Under this engine's rules {subject} hit {tried.hit_rate:.1%}"
        if self.lru is None or self.gain is None:
            return " ".join([f"{verdict}.", *self.notes])
        verdict += (
            f" in {self.lru.capacity:,} blocks; LRU alone hits {self.lru.outcome.hit_rate:.1%}."
        )
        if self.withheld and self.gain.clear:
            verdict += " But once the pool is warm, they lose (--warm)."
        elif self.gain.mean > 0 and not self.gain.clear:
            verdict += " That lead is inside its 95% interval."
        if self.withheld:
            instead = "run the table in shadow" if self.plugin else "hold no hints"
            verdict += f" Keep LRU. The settings {instead}."
        elif not self.gain.clear:
            verdict += " Keep LRU."
        return " ".join([verdict, *self.notes])

    def to_json(self, block_bytes: int | None = None) -> dict[str, Any]:
        names = "promised", "modelled", "lru", "withheld"
        figures = {name: getattr(self, name) for name in names}
        units = self.profile.price if self.profile else DEFAULT_PRICE, block_bytes
        return _FORMAT.stamp(
            {"engine": self.engine, "settings": self.settings, "rules": self.rules}
            | {name: figure.to_json(*units) for name, figure in figures.items() if figure}
            | ({"gain": self.gain._asdict()} if self.gain else {})
            | {"advice": self.advice, **provenance()}
        )

    def save(self, path: PathLike, block_bytes: int | None = None) -> None:
        _FORMAT.write(path, self.to_json(block_bytes))


def _notes(trace: Trace, evaluation: Evaluation, capacity: int | None) -> tuple[str, ...]:
    notes = [*trace.source.notes, *pool.overflows(trace, capacity)]
    if len(spans(trace, evaluation.split)) == 1:
        notes.append(
            "The whole log is replayed. If the profile was fitted on it, nothing here predicts "
            "later traffic."
        )
    return tuple(notes)


def _export_plugin(
    archive: PluginArchive,
    engine: EngineName,
    trace: Trace | None,
    evaluation: Evaluation,
    fleet: Fleet,
) -> Export:
    profile = archive.profile
    found = Export(engine, profile, archive.settings(engine), _LOGGING_RULES, plugin=archive)
    if profile is None:
        require(trace is None, "--trace replays a profile. Give --profile too.")
        return found
    if profile.eviction is None:
        raise UserError(
            f"{engine} has a pool of fixed size, and takes an order of eviction in place of "
            "timeouts. Give a profile that `retention pool --output` saved."
        )
    table = profile.eviction
    if unseen := sorted(table.label_effects.keys() - {STOP, "model"}):
        notice = f"The engine's scheduler cannot see {', '.join(unseen)}, which the table uses."
        warnings.warn(f"{notice} Fit one on the plug-in's own log.", UserNotice, stacklevel=3)
    if table.kind != "lru":
        found = dataclasses.replace(found, rules=_EVICTING_RULES)
    replicas, routing = profile.fleet
    notes = []
    if replicas != 1:
        notes.append(
            f"The profile is for each of {replicas} replicas with {routing} routing. Give each a "
            "RETENTION_LOG of its own."
        )
    if trace is None:
        return dataclasses.replace(found, notes=tuple(notes))

    check_suits(profile, trace)
    check_fleet(profile, fleet)
    capacity = capacity_of(evaluation, trace.source) or table.capacity
    if capacity != table.capacity:
        notes.append(
            f"The profile was chosen for a pool of {table.capacity:,} blocks, not {capacity:,}. "
            "`retention pool` can fit one for this size."
        )
    notes += _notes(trace, evaluation, capacity)
    table = dataclasses.replace(
        table,
        capacity=capacity,
        label_effects={k: own for k, own in table.label_effects.items() if k not in unseen},
    )
    pool.require_unweighted(trace)
    dealt = routed(trace, fleet.replicas, fleet.routing)
    window = dealt.window(*last_span(spans(trace, evaluation.split)), warm=True)
    plain = pool.lru(window, table.capacity)
    ours, lru = pool.under(table, window, plain).outcome, Lru(table.capacity, plain.outcome)
    lead = gain_in_hits(ours, lru.outcome)
    found = dataclasses.replace(found, promised=ours, lru=lru, gain=lead, notes=tuple(notes))
    if lead.clear:
        return found
    return dataclasses.replace(
        found,
        settings=archive.settings(engine, in_shadow=True),
        rules=_LOGGING_RULES if table.kind == "lru" else _SHADOW_RULES,
        promised=lru.outcome,
        withheld=ours,
    )


def without_log(profile: Profile | None, reading: Reading) -> Profile | None:
    """`profile`, checked against the blocks that `reading` describes and sized by them.

    With no log, the rest of `reading` has no use, and is named.
    """
    used: list[str] = []
    if profile:
        size, block_bytes = reading.block_size or profile.block_size, reading.block_bytes
        used.append("block_size")
        if profile.made_for.block_bytes and block_bytes:
            used.append("block_bytes")
        elif profile.made_for.block_bytes and reading.model and size:
            block_bytes = size * token_bytes(reading.model, reading.kv_bits or 16)
            used += ["model", "kv_bits"]
        check_cache(profile, CacheIdentity(size, block_bytes))
        profile = dataclasses.replace(profile, block_size=size)
    given = [name for name, value in vars(reading).items() if value != getattr(Reading, name)]
    if unused := [f"--{name}" for name in given if name not in used]:
        message = f"Without --trace, these are neither used nor checked: {', '.join(unused)}."
        warnings.warn(message, UserNotice, stacklevel=2)
    return profile


@as_keywords("evaluation")
@checked
def export(
    profile: Profile | None,
    engine: EngineName,
    trace: Trace | None = None,
    *,
    plugin: PathLike = "retention_plugin.zip",
    replicas: int = Fleet.replicas,
    routing: Routing = Fleet.routing,
    evaluation: Evaluation,
) -> Export:
    """`profile` as an engine's settings, replayed on `trace`.

    Where hints need a capacity and none is given, it is the profile's own peak. Hints are withheld
    unless they clearly beat the engine's plain LRU on the last window, and also hold their own
    there in a warm pool.

    Args:
        profile: From `optimize`. For vllm and sglang, from `optimize_pool`, or `None` just to log.
        plugin: For those two, where the result's `plugin.save()` will put what the settings load.
        replicas: For those two, how many pools share `trace`, dealt out by `routing`.
    """
    fleet = Fleet(replicas, routing)
    require(
        replicas == 1 or (trace is not None and engine in LAUNCHERS),
        "--replicas deals --trace out to pools of vllm or sglang, and needs both.",
    )
    if trace is None and evaluation != Evaluation():
        message = "--capacity, --split and --warm shape a replay, which needs --trace."
        warnings.warn(message, UserNotice, stacklevel=2)
    if engine in LAUNCHERS:
        archive = PluginArchive(local_path(plugin).absolute(), profile)
        require(os.pathsep not in str(archive.path), f"PYTHONPATH cannot hold {archive.path}.")
        return _export_plugin(archive, engine, trace, evaluation, fleet)
    if profile is None:
        raise UserError(f"{engine} needs a --profile, which `retention optimize --output` saves.")
    require(
        profile.eviction is None and not profile.faster_tiers,
        f"{engine} takes the timeouts of one tier, and this profile is from `pool` or `tiers`. "
        "Give one that `optimize` saved.",
    )
    return _export_timeouts(profile, engine, trace, evaluation)


def _export_timeouts(
    profile: Profile, engine: EngineName, trace: Trace | None, evaluation: Evaluation
) -> Export:
    target = ENGINES[engine]
    if trace is None:
        return Export(engine, profile, target.write(profile, None)[0], target.rules)

    check_suits(profile, trace)
    start, end = last_span(spans(trace, evaluation.split))
    window = trace.window(start, end, warm=evaluation.warm)
    sized = dataclasses.replace(profile, block_size=profile.block_size or trace.source.block_size)
    written, applied = target.write(sized, trace.window(0, start or end))
    modelled, capacity = score(window, profile), capacity_of(evaluation, trace.source)
    notes = _notes(trace, evaluation, capacity)
    found = Export(engine, profile, written, target.rules, modelled=modelled, notes=notes)
    if target.replay_hints is None:
        promised = score(window, applied, Cache(capacity, hits_renew=False))
        lru = Lru.of(window, capacity) if capacity else None
        lead = gain_in_hits(promised, lru.outcome) if lru else None
        return dataclasses.replace(found, promised=promised, lru=lru, gain=lead)

    replay_hints, size = target.replay_hints, capacity or max(1, math.ceil(modelled.peak_blocks))
    no_hints = dataclasses.replace(applied, microseconds=(0,) * len(applied.grouping))

    def with_and_without(view: Trace) -> list[Outcome]:
        groups = assign(applied.grouping, view)
        return [replay_hints(view, each.microseconds, groups, size) for each in (applied, no_hints)]

    hinted, plain = with_and_without(window)
    lead = gain_in_hits(hinted, plain)
    found = dataclasses.replace(found, promised=hinted, lru=Lru(size, plain), gain=lead)
    if lead.clear:
        hinted_warm, plain_warm = with_and_without(trace.window(start, end, warm=True))
        if hinted_warm.reward >= plain_warm.reward:
            return found
    written, _ = target.write(no_hints, None)
    return dataclasses.replace(found, settings=written, promised=plain, withheld=hinted)
