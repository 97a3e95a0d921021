"""Does what `optimize` does, and draws it as one self-contained HTML page."""

import dataclasses

from retention.settings import Settings
from specjax.io.files import write_text
from specjax.io.options import option

from .. import console
from . import _views
from ._logs import Log
from .optimize import solve


@dataclasses.dataclass(frozen=True)
class Options:
    log: Log
    settings: Settings
    output: str = option("retention_report.html", "Where to write the page.")
    save_profile: str | None = option(None, "Also saves the profile to this JSON file.")
    json: bool = option(False, "Prints the result as JSON.")


def run(options: Options) -> None:
    from ._page import page

    options.log.spare(
        {"output": options.output, "save_profile": options.save_profile},
        prefill_curve=options.settings.prefill_curve,
    )
    result = solve(options.log, options.settings)
    write_text(options.output, page(result))
    if options.save_profile:
        result.profile.save(options.save_profile)
    if options.json:
        console.print_json(result.to_json() | {"page": options.output})
    else:
        _views.say(_views.about(result.trace, notes=False))
        _views.say(result.advice())
    console.note(f"Wrote {options.output}.")
