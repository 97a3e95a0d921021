"""Writes a drafter in a layout that an engine loads, and prints the command that serves it."""

import dataclasses
import shlex

from specjax.formats.settings import Exporting
from specjax.io.options import option

from .. import console


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    exporting: Exporting
    json: bool = option(False, "Print the result as one JSON document.")


def run(options: Options) -> None:
    from specjax.formats.export import export_drafter

    result = export_drafter(options=options.exporting)
    command = result.command and shlex.join(result.command)
    if options.json:
        console.print_json(dataclasses.asdict(result) | {"command": command})
        return
    print(
        f"Wrote {result.output} in the {result.layout} layout. Read back, it drafts with logits "
        f"within {result.largest_difference:.1g} of the original's."
    )
    if command:
        print(f"Serve it with:\n\n{command}")
