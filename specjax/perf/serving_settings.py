"""Which running servers `evaluate` measures, and against what. Imports no JAX."""

import dataclasses

from specjax.data.endpoint_settings import Endpoints
from specjax.io.options import option


@dataclasses.dataclass(frozen=True)
class ServerComparison:
    server: Endpoints = dataclasses.field(default_factory=Endpoints)
    baseline: str | None = option(
        None, "With --endpoint: an earlier --output with the plain server, to give speed-ups over."
    )
    compare: bool = option(
        True, "With --endpoint: also decode here with each drafter, to compare acceptance length."
    )
    prefix_cache: bool = option(
        False,
        "With --endpoint: let requests share cached prefixes, such as a system prompt, as they do "
        "in production.",
    )
