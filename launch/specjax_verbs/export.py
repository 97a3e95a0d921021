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
    from specjax.formats.llama_cpp import UNKNOWN_TARGET

    result = export_drafter(options=options.exporting)
    command = result.command and shlex.join(result.command)
    if options.json:
        console.print_json(dataclasses.asdict(result) | {"command": command})
        return
    print(
        f"Wrote {result.output} in the {result.layout} layout. Read back, it drafts with logits "
        f"within {result.largest_difference:.1g} of the original's."
    )
    if result.pushed:
        print(f"Pushed it to {result.pushed}")
    if command:
        print(f"Serve it with:\n\n{command}")
    if result.modelfile:
        print(f"\nOr in Ollama:\n\nollama create NAME --file {shlex.quote(result.modelfile)}")
    if options.exporting.is_gguf and not options.exporting.gguf_target:
        print(f"\n{UNKNOWN_TARGET} stands for your GGUF of the target, which --gguf_target names.")
