"""Writes a profile as an engine's settings, and replays them under that engine's rules.

The figures are for the last window of --trace, and hints that do not beat the engine's own LRU
there are withheld. Without --trace, nothing is replayed.
"""

import dataclasses
import json

from retention.profile import Profile
from retention.settings import EngineName, Evaluation
from specjax.io.options import option, required

from .. import console
from . import _views
from ._logs import Log


@dataclasses.dataclass(frozen=True)
class Options:
    log: Log
    evaluation: Evaluation
    profile: str = required("A profile that `optimize --output` saved.")
    engine: EngineName = required("Whose settings to write.")
    output: str | None = option(None, "Writes the settings and their figures to this JSON file.")
    json: bool = option(False, "Prints the same as JSON.")


def run(options: Options) -> None:
    from retention.deploy import engines

    options.log.spare(options.output, profile=options.profile)
    profile = Profile.load(options.profile)
    trace = None if options.log.trace is None else options.log.read()
    export = engines.export(profile, options.engine, trace, evaluation=options.evaluation)
    size = trace.source.block_bytes if trace else None
    if options.output:
        export.save(options.output, size)
        console.note(f"Wrote {options.output}.")
    if options.json:
        console.print_json(export.to_json(size))
        return
    if not options.output:
        print(json.dumps(export.settings, indent=1, ensure_ascii=False), end="\n\n")
    if export.promised and export.modelled:
        outcomes = {"these settings": export.promised, "the profile, as modelled": export.modelled}
        outcomes |= {"the hints, withheld": export.withheld} if export.withheld else {}
        outcomes |= {"LRU alone": export.lru.outcome} if export.lru else {}
        _views.outcome_table("", outcomes, profile.price, size).show()
    _views.say([export.rules, export.advice, "These rules are unverified on a running engine."])
