"""Writes a drafter in a layout that an engine loads, and prints the command that serves it."""

import dataclasses
import shlex
from pathlib import Path
from typing import Literal

from specjax.io.errors import UserError, require
from specjax.io.options import option, required

from .. import console
from .common import Common


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    drafter: str = required("A trained drafter, ours or a released one: a folder or a hub id.")
    format: Literal["vllm", "sglang", "zlab", "deepspec", "specforge", "speculators"] = required(
        "An engine, for which the layout is chosen; or a layout."
    )
    output: str = required("The folder to write.")
    common: Common
    target: str | None = option(None, "The drafter's target. Default: the one that it names.")


def run(options: Options) -> None:
    from specjax.formats.drafter import is_trained, split_name
    from specjax.formats.export import export
    from specjax.formats.stored import target_of

    name, _ = split_name(options.drafter)
    require(
        is_trained(name), f"{name} needs no export: engines take lookup and models as they are."
    )
    origin = options.target or target_of(name)
    if not origin:
        raise UserError(f"{name} does not say which target it is for. Give --target.")
    target = dataclasses.replace(options.common, target=origin).load()
    result = export(name, target, options.format, Path(options.output).expanduser())
    command = result.command and shlex.join(result.command)
    if options.common.json:
        console.print_json(
            {"output": options.output, **dataclasses.asdict(result), "command": command}
        )
        return
    print(
        f"Wrote {options.output} in the {result.layout} layout. Read back, it drafts with logits "
        f"within {result.largest_difference:.1g} of the original's."
    )
    if command:
        print(f"Serve it with:\n\n{command}")
