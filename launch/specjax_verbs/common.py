"""The flags of a model and --json, which `generate` and the benchmarks share."""

import dataclasses

from specjax.decode.settings import Model
from specjax.io.options import option


@dataclasses.dataclass(frozen=True)
class Common(Model):
    json: bool = option(False, "Print the result as one JSON document.")
