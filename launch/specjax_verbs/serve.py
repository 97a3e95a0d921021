"""Serves the target and a drafter behind OpenAI's API.

SIGTERM finishes the running requests and exits. SIGHUP reads the drafter again.
"""

from specjax.io.errors import UserError
from specjax.serve.settings import ServerOptions

from .. import console

Options = ServerOptions


def run(options: Options) -> None:
    try:
        from specjax.serve.server import Server
    except ModuleNotFoundError as error:
        raise UserError(f"The server needs {error.name}: pip install 'specjax[serve]'.") from None

    Server(options, console.note).serve_until_stopped()
