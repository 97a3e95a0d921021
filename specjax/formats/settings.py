"""What `export` is asked. Imports no JAX."""

import dataclasses
from typing import Literal

from specjax.decode.settings import Model
from specjax.io.errors import require
from specjax.io.options import Object, option, required

FormatName = Literal[
    "vllm", "sglang", "llama_cpp", "gguf", "zlab", "deepspec", "specforge", "speculators"
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Exporting:
    drafter: str = required("A trained drafter, ours or a released one: a folder or a hub id.")
    format: FormatName = required(
        "An engine, for which the layout is chosen; or a layout. gguf is llama.cpp's and Ollama's."
    )
    output: str = required("The folder to write. For gguf it may also be a FILE.gguf.")
    model: Model
    target: str | Object | None = option(
        None, "The drafter's target. Default: the one that it names."
    )
    gguf_target: str | None = option(
        None, "For gguf: the target's own GGUF file, to name in the command and the Modelfile."
    )
    push_to_hub: str | None = option(None, "Also upload it to this repository of the hub.")
    public: bool = option(False, "Make that repository public, if it is new.")

    @property
    def is_gguf(self) -> bool:
        return self.format in ("gguf", "llama_cpp")

    def __post_init__(self) -> None:
        require(self.is_gguf or not self.gguf_target, "--gguf_target needs --format=gguf.")
        require(bool(self.push_to_hub) or not self.public, "--public needs --push_to_hub.")
