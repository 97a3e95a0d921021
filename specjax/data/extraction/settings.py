"""Where the target's hidden states come from, if not from our decoder. Imports no JAX."""

import dataclasses
import re

from specjax.data.endpoint_settings import Endpoints
from specjax.io.errors import require
from specjax.io.files import local_path
from specjax.io.options import at_least, option

ENGINES = ("vllm", "sglang")


@dataclasses.dataclass(frozen=True)
class Extraction:
    hidden_states: str | None = option(
        None,
        "Load none of the target's layers, and take its hidden states from the vLLM or SGLang at "
        "this URL, or from a folder that speculators wrote. vllm or sglang uses those that are "
        "cached, or else prints the command that starts that engine.",
    )
    layer_ids: tuple[int, ...] | None = option(
        None,
        "The eagle_aux_hidden_state_layer_ids of a vLLM that our command did not start, or of the "
        "one that wrote the folder.",
    )
    prefetch: int = option(16, "Sequences whose hidden states are asked for at a time.")
    server: Endpoints = dataclasses.field(default=Endpoints(), metadata={"without": ("endpoint",)})

    def __post_init__(self) -> None:
        at_least(1, self, "prefetch")
        at_least(0, self, "layer_ids")
        require(
            bool(self.hidden_states) or not self.layer_ids, "--layer_ids needs --hidden_states."
        )

    @property
    def needs_layers(self) -> bool:
        return not self.hidden_states

    @property
    def url(self) -> str | None:
        given = self.hidden_states or ""
        is_address = re.search(r"://|:\d+(/|$)", given) and not local_path(given).is_dir()
        return given if is_address else None
