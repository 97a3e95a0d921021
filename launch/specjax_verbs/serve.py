"""Serves the target and a drafter behind OpenAI's API.

SIGTERM finishes the running requests and exits. SIGHUP reads the drafter again.
"""

import dataclasses
from typing import TYPE_CHECKING

from specjax.io.errors import UserError, require
from specjax.io.options import option
from specjax.serve.settings import ServerOptions

from .. import console

if TYPE_CHECKING:
    from specjax.serve.service import EvictionMaker


@dataclasses.dataclass(frozen=True)
class Options:
    server: ServerOptions
    retention_profile: str | None = option(
        None, "Evict cached prefixes by this result of `retention pool`, and not by LRU."
    )


def _eviction(path: str, page_size: int) -> "EvictionMaker":
    from retention import Profile, Retainer

    profile = Profile.load(path)
    require(bool(profile.eviction), f"{path} has no order of eviction. `retention pool` saves one.")
    Retainer(profile, block_size=page_size)  # Another size is refused before the models load.
    return lambda pages, name: Retainer(profile, block_size=page_size, capacity=pages, model=name)


def run(options: Options) -> None:
    try:
        from specjax.serve.server import Server
    except ModuleNotFoundError as error:
        raise UserError(f"The server needs {error.name}: pip install 'specjax[serve]'.") from None

    server, profile = options.server, options.retention_profile
    eviction = _eviction(profile, server.cache.page_size) if profile else None
    Server(server, console.note, eviction).serve_until_stopped()
