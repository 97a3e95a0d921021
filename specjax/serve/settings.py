"""The flags of `specjax serve`. Imports no JAX."""

import dataclasses

from specjax.decode.settings import Model, Speculation
from specjax.io.errors import require
from specjax.io.options import at_least, option

USUAL_CONTEXT, USUAL_CACHE_GIB = 8192, 1


@dataclasses.dataclass(frozen=True)
class Cache:
    cache_gib: float | None = option(
        None,
        f"The size of the KV cache, the drafter's included. Default: {USUAL_CACHE_GIB}, or what "
        "one request can need if that is more.",
    )
    cache_pages: int | None = option(None, "The same, in pages.")
    page_size: int = option(16, "Tokens in a page, which is vLLM's block: 16 or 32.")

    def __post_init__(self) -> None:
        at_least(1e-9, self, "cache_gib")
        at_least(1, self, "cache_pages")
        require(not (self.cache_gib and self.cache_pages), "Give --cache_gib or --cache_pages.")
        require(self.page_size in (16, 32), f"--page_size is {self.page_size}, but takes 16 or 32.")


@dataclasses.dataclass(frozen=True)
class Limits:
    max_queue: int = option(64, "Answers that may wait for a row of the batch. More get a 429.")
    max_body_bytes: int = option(2**22, "The largest body. A larger one gets a 413.")
    stall_seconds: float = option(
        30.0, "A client that takes this long over its body, or to read on, is dropped."
    )
    drain_seconds: float = option(120.0, "How long running requests may go on after SIGTERM.")

    def __post_init__(self) -> None:
        at_least(0, self, "max_queue", "drain_seconds")
        at_least(1, self, "max_body_bytes")
        at_least(0.01, self, "stall_seconds")


@dataclasses.dataclass(frozen=True)
class ServerOptions:
    model: Model = dataclasses.field(
        default=Model(), metadata={"without": ("coordinator", "processes", "process_id")}
    )
    speculation: Speculation = Speculation()
    suffix: bool = option(True, "Let a drafter that has lookup draw on earlier answers too.")
    host: str = option("127.0.0.1", "The address to listen on. 0.0.0.0 is every interface.")
    port: int = option(8000, "The port to listen on; 0 takes a free one.")
    served_model: str | None = option(None, "The model's name in the API. Default: the target's.")
    api_key_variable: str = option(
        "SPECJAX_API_KEY", "The environment variable that holds the key which clients must give."
    )
    concurrency: int = option(4, "Answers that are decoded at a time.")
    max_model_len: int | None = option(
        None,
        "The most tokens in a prompt with its answer. Default: the target's context, up to "
        f"{USUAL_CONTEXT}.",
    )
    cache: Cache = Cache()
    request_log: str | None = option(
        None, "Append each request and its answer to this file, for `specjax data` and `retention`."
    )
    limits: Limits = Limits()

    def __post_init__(self) -> None:
        at_least(1, self, "concurrency")
        at_least(2, self, "max_model_len")
        require(0 <= self.port < 2**16, f"--port is {self.port}, but must be from 0 to 65535.")
        require(bool(self.host), "--host is empty. Give 0.0.0.0 for every interface.")
