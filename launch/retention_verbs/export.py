"""Writes a profile as an engine's settings, and replays them under that engine's rules.

For vllm and sglang it writes a plug-in, and prints the command that starts the engine with it.
The figures are for the last window of --trace, and hints that do not beat the engine's own LRU
there are withheld. Without --trace, nothing is replayed.
"""

import dataclasses
import json

from retention.profile import Profile
from retention.settings import EngineName, Evaluation, Fleet
from specjax.io.errors import require
from specjax.io.options import option, required

from .. import console
from . import _views
from ._logs import Log


@dataclasses.dataclass(frozen=True)
class Options:
    log: Log
    evaluation: Evaluation
    fleet: Fleet
    engine: EngineName = required("Whose settings to write.")
    profile: str | None = option(
        None, "A profile that `optimize` saved. For vllm and sglang, one of `pool`, or none to log."
    )
    plugin: str = option("retention_plugin.zip", "Where to write the plug-in for vllm or sglang.")
    output: str | None = option(None, "Writes the settings and their figures to this JSON file.")
    json: bool = option(False, "Prints the same as JSON.")


def run(options: Options) -> None:
    from retention.deploy import exports
    from retention.deploy.plugins import LAUNCHERS

    plugin = options.plugin if options.engine in LAUNCHERS else None
    require(
        plugin is not None or options.plugin == Options.plugin,
        f"--plugin is for vllm and sglang. {options.engine}'s settings go to --output.",
    )
    options.log.spare({"output": options.output, "plugin": plugin}, profile=options.profile)
    profile = None if options.profile is None else Profile.load(options.profile)
    trace = None if options.log.trace is None else options.log.read()
    if trace is None:
        profile = exports.without_log(profile, options.log.reading)
    export = exports.export(
        profile,
        options.engine,
        trace,
        plugin=options.plugin,
        evaluation=options.evaluation,
        **vars(options.fleet),
    )
    size = trace.source.block_bytes if trace else None
    if export.plugin:
        export.plugin.save()
        console.note(f"Wrote {options.plugin}. The engine needs that file, and nothing installed.")
    if options.output:
        export.save(options.output, size)
        console.note(f"Wrote {options.output}.")
    if options.json:
        console.print_json(export.to_json(size))
        return
    if export.plugin:
        print(export.settings["command"], end="\n\n")
    elif not options.output:
        print(json.dumps(export.settings, indent=1, ensure_ascii=False), end="\n\n")
    if profile and export.promised and export.modelled:
        outcomes = {"these settings": export.promised, "the profile, as modelled": export.modelled}
        outcomes |= {"the hints, withheld": export.withheld} if export.withheld else {}
        outcomes |= {"LRU alone": export.lru.outcome} if export.lru else {}
        _views.outcome_table("", outcomes, profile.price, size).show()
    doubt = [] if options.engine == "vllm" else ["These rules are unverified on a running engine."]
    _views.say([export.rules, export.advice, *doubt])
