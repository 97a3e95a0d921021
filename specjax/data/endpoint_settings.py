"""How to talk to a running server. Imports no JAX."""

import dataclasses
from typing import TYPE_CHECKING

from specjax.io.options import at_least, option

if TYPE_CHECKING:
    from specjax.data.endpoint import Endpoint
    from specjax.target.card import ModelCard


@dataclasses.dataclass(frozen=True)
class Endpoints:
    endpoint: tuple[str, ...] = option(
        (), "The URL of an OpenAI-compatible server that serves the target. eval takes several."
    )
    served_model: str | None = option(None, "The target's name there, if it is another.")
    api_key_variable: str = option(
        "OPENAI_API_KEY", "The environment variable that holds the server's key, if it needs one."
    )
    retries: int = option(5, "How often a request is sent again after a fault of the server.")
    timeout: float = option(300.0, "Seconds without a token from the server that count as a fault.")

    def __post_init__(self) -> None:
        at_least(0, self, "retries")
        at_least(0.01, self, "timeout")

    def connect(self, target: "ModelCard") -> list["Endpoint"]:
        from specjax.data.endpoint import Endpoint
        from specjax.io.http import Server

        servers = (
            Server(u, self.api_key_variable, self.retries, self.timeout) for u in self.endpoint
        )
        return [Endpoint(server, target, self.served_model) for server in servers]
