"""What `export` is asked. Imports no JAX."""

import dataclasses
from typing import Literal

from specjax.decode.settings import Model
from specjax.io.options import Object, option, required


@dataclasses.dataclass(frozen=True, kw_only=True)
class Exporting:
    drafter: str = required("A trained drafter, ours or a released one: a folder or a hub id.")
    format: Literal["vllm", "sglang", "zlab", "deepspec", "specforge", "speculators"] = required(
        "An engine, for which the layout is chosen; or a layout."
    )
    output: str = required("The folder to write.")
    model: Model
    target: str | Object | None = option(
        None, "The drafter's target. Default: the one that it names."
    )
