"""The server as a process: its socket, its key and its signals."""

import asyncio
import contextlib
import ipaddress
import os
import signal
import socket
import threading
import warnings
from collections.abc import Callable, Iterator
from types import FrameType

import uvicorn

from specjax.io.errors import UserError, UserNotice, require
from specjax.serve.app import make_app
from specjax.serve.service import EvictionMaker, Service
from specjax.serve.settings import ServerOptions


def _bind(options: ServerOptions) -> socket.socket:
    """Before the models load, so that a taken port is told at once. It does not listen yet."""
    own = socket.socket(socket.AF_INET6 if ":" in options.host else socket.AF_INET)
    own.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        own.bind((options.host, options.port))
    except (OSError, TypeError) as error:
        own.close()
        where = f"--host={options.host} --port={options.port}"
        raise UserError(f"Cannot listen on {where}: {error}. Choose another.") from None
    return own


def _api_key(options: ServerOptions, address: str) -> str:
    name = options.api_key_variable
    key = os.environ.get(name, "").strip()
    is_expected = name in os.environ or name != ServerOptions.api_key_variable
    advice = "Put one in it or, to serve with no key, unset it and give no --api_key_variable."
    require(bool(key) or not is_expected, f"{name} holds no key. {advice}")
    if not (key or ipaddress.ip_address(address).is_loopback):
        message = f"Anyone who can reach {address} can use the model. Set {name} to ask for a key."
        warnings.warn(message, UserNotice, stacklevel=2)
    return key


class Server(uvicorn.Server):
    """Making it loads and compiles. Until it runs, connections are refused."""

    def __init__(
        self,
        options: ServerOptions,
        announce: Callable[[str], None],
        eviction: EvictionMaker | None = None,
    ) -> None:
        self._socket, self._announce = _bind(options), announce
        address, port = self._socket.getsockname()[:2]
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        api_key = _api_key(options, address)
        announce("Loading and compiling. The first start is the slowest.")
        self.service = Service(options, eviction)
        context, pages, gib = self.service.sizes
        announce(
            f"The KV cache has {pages} pages of {options.cache.page_size} tokens ({gib:.2g} GiB), "
            f"and a request may have {context} tokens."
        )
        config = uvicorn.Config(
            make_app(self.service, api_key),
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=75,  # Longer than clients', which would race to reuse a connection.
            timeout_graceful_shutdown=round(options.limits.drain_seconds),
        )
        super().__init__(config)

    def serve_until_stopped(self) -> None:
        """After SIGTERM or Ctrl-C, it takes no new request and finishes those that it has."""
        try:
            asyncio.run(self.serve([self._socket]))
        finally:
            self.service.engine.close()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        name, drafter = self.service.reader.names[0], self.service.drafter_name
        self._announce(f"Serving {name} with the drafter {drafter} at {self.url}/v1")

    def reload(self) -> None:
        try:
            self.service.reload()
            self._announce(
                f"New requests get the drafter {self.service.drafter_name} as it is now."
            )
        except Exception as error:  # Whatever is wrong with the new one, the old one works.
            self._announce(f"The drafter stays as it was: {error}")

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """In place of uvicorn's, which ends a clean drain by dying of its signal."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def hang_up(number: int, frame: FrameType | None) -> None:
            threading.Thread(target=self.reload, name="reload", daemon=True).start()

        before = {n: signal.signal(n, self.handle_exit) for n in (signal.SIGINT, signal.SIGTERM)}
        before[signal.SIGHUP] = signal.signal(signal.SIGHUP, hang_up)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
