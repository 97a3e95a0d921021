"""Requests to a server that the user named: bounded retries, streams, and a key kept to itself."""

import contextlib
import dataclasses
import email.utils
import json
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

import httpx2

from specjax.io.documents import Json, provenance
from specjax.io.errors import UserError, require

Item = TypeVar("Item")
Result = TypeVar("Result")
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 60.0  # Seconds, of our own choosing.
_LONGEST_ASKED_WAIT = 120.0  # A server that asks for more is not tried again.
_MAX_BYTES = 2**26  # Of a reply, or of one event of a stream.
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
_PROXY_REMEDY = "Check $HTTP_PROXY, $HTTPS_PROXY and $ALL_PROXY, or add the host to $NO_PROXY."


class Transient(Exception):
    """A fault that another try may get past. The message says what the server did."""

    def __init__(self, doing: str, wait: float = 0.0) -> None:
        super().__init__(doing)
        self.wait = wait  # What the server asked for, in seconds.


class Refused(UserError):
    """The server will not take this request, however often it is sent."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def open_client(url: str, timeout: float) -> httpx2.Client:
    """A client that takes the environment's proxies, unless `url` is on this machine.

    It follows no redirect, and keeps no idle connection, so there is nothing to close.
    """
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    is_local = httpx2.URL(url).host in _THIS_MACHINE
    version = provenance()["versions"].get("specjax", "0")
    try:
        return httpx2.Client(
            headers={"User-Agent": f"specjax/{version}"},  # Firewalls refuse libraries' names.
            timeout=timeout,
            limits=limits,
            transport=httpx2.HTTPTransport(limits=limits) if is_local else None,
        )
    except (ValueError, httpx2.InvalidURL):  # Their texts may hold the proxy's password.
        raise UserError(f"A proxy's URL is of no form that we know. {_PROXY_REMEDY}") from None
    except ImportError as error:
        raise UserError(f"The proxy cannot be used. {error}") from None


def asked_wait(headers: httpx2.Headers) -> float:
    """The seconds that a reply asks us to wait: in milliseconds, in seconds or as a date."""
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        if re.fullmatch(r"\d+(\.\d+)?", headers.get(name, "")):
            return float(headers[name]) * unit
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(headers.get("retry-after", "")):
            return max(email.utils.mktime_tz(date) - time.time(), 0.0)
    return 0.0


def _is_transient(status: int, headers: httpx2.Headers) -> bool:
    by_status = status in (408, 409, 429) or (status >= 500 and status != 501)
    return {"true": True, "false": False}.get(headers.get("x-should-retry", ""), by_status)


def _message(error: Any) -> object:
    """The words in a server's error, in any of the shapes that servers give it."""
    if isinstance(error, dict):
        for key in ("error", "message", "detail"):
            if error.get(key):
                return _message(error[key])
    return error


@dataclasses.dataclass
class Server:
    url: str  # Its root, without /v1.
    key_variable: str = "OPENAI_API_KEY"
    retries: int = 5
    timeout: float = 300.0  # Seconds without output. Keep-alive comments are no output.
    max_bytes: int = _MAX_BYTES

    def __post_init__(self) -> None:
        url = self.url.strip() if "://" in self.url else f"http://{self.url.strip()}"
        require(
            not re.search(r"[@?]", url),
            f"--endpoint must hold no password or query. Put a key in ${self.key_variable}.",
        )
        malformed = f"--endpoint is {self.url!r}, but must be like http://localhost:8000."
        form = re.fullmatch(r"https?://([\w.-]+|\[[\da-f:]+\])(?::(\d{1,5}))?(/[!-~]*)?", url)
        require(form is not None and int(form[2] or 0) < 2**16, malformed)
        self.url = re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", url, count=1)
        require(
            self._key.isascii() and self._key.isprintable(),
            f"${self.key_variable} holds characters that no key has.",
        )
        try:
            self._client = open_client(self.url, self.timeout)
        except httpx2.InvalidURL:
            raise UserError(malformed) from None
        self._proxy = ""  # HOST:PORT, once a connection has gone to one.

    @property
    def _key(self) -> str:
        return os.environ.get(self.key_variable, "").strip()

    def quote(self, text: object) -> str:
        """What the server said, for a message. Some repeat the key that they were sent."""
        said = " ".join(str(text).split())
        return (said.replace(self._key, "[key]") if self._key else said)[:300].rstrip(".")

    def stalled(self) -> Transient:
        return Transient(f"was silent for --timeout={self.timeout:g} seconds")

    def _note_proxy(self, step: str, details: Json) -> None:
        """httpx chooses the route, and tells of it only through its trace."""
        if step.endswith("connect_tcp.started"):
            url = httpx2.URL(self.url)
            own = (url.raw_host.decode(), url.port or (443 if url.scheme == "https" else 80))
            if (details["host"], details["port"]) != own:
                self._proxy = f"{details['host']}:{details['port']}"

    def _fault(self, status: int, said: object, headers: httpx2.Headers) -> Exception:
        cause = f"HTTP {status}: {self.quote(said)}"
        if _is_transient(status, headers):
            doing = "limits our rate" if status == 429 else "fails"
            remedy = "; try a lower --concurrency" if status == 429 else ""
            return Transient(f"{doing} ({cause}){remedy}", asked_wait(headers))
        # Without TLS there is no tunnel, and a proxy's answer looks like the server's.
        may_be_proxy = bool(self._proxy) and self.url.startswith("http:")
        who, remedy = f"The endpoint {self.url}", ""
        if status == 407 or (status == 403 and may_be_proxy):
            who, remedy = f"The proxy {self._proxy}, or {self.url} behind it,", _PROXY_REMEDY
        elif status in (401, 403):
            remedy = f"Put its key in ${self.key_variable}."
        elif 300 <= status < 400:
            remedy = "A redirect could carry the key elsewhere, so give the final URL."
        return Refused(f"{who} refuses the request ({cause}). {remedy}".strip(), status)

    def _tunnel_fault(self, error: httpx2.ProxyError) -> Exception:
        cause = self.quote(error)
        if cause.startswith("5"):  # A status: the proxy cannot reach the server.
            return Transient(f"cannot be reached by the proxy {self._proxy} ({cause})")
        return UserError(
            f"The proxy {self._proxy} refuses to connect to {self.url} ({cause}). {_PROXY_REMEDY}"
        )

    def _payloads(self, reply: httpx2.Response) -> Iterator[str]:
        """The data of each server-sent event as it comes, or any other reply whole."""
        deadline, size = time.monotonic() + self.timeout, 0

        def chunks() -> Iterator[bytes]:
            """httpx's own timeout starts again at every byte, so keep-alives would defeat it."""
            nonlocal size
            for chunk in reply.iter_bytes():
                if time.monotonic() > deadline:
                    raise self.stalled()
                size += len(chunk)
                most = self.max_bytes
                require(size <= most, f"{reply.url} sent over {most} bytes at once.")
                yield chunk
            yield b"\n\n"  # Ends a last event that the server left open.

        if not reply.is_success or "event-stream" not in reply.headers.get("Content-Type", ""):
            yield b"".join(chunks()).decode(errors="replace").strip()
            return
        kind = {"Content-Type": "text/event-stream"}
        watched = httpx2.Response(200, headers=kind, content=chunks(), request=reply.request)
        for event in httpx2.EventSource(watched, max_event_size=None):
            if event.event == "error":
                raise Transient(f"fails in mid-reply ({self.quote(event.data)})")
            if event.data and event.event != "ping":
                yield event.data
                deadline, size = time.monotonic() + self.timeout, 0

    def _exchange(self, path: str, body: Json | None) -> Iterator[str]:
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        doing = "cannot be reached"
        try:
            with self._client.stream(
                "GET" if body is None else "POST",
                self.url + path,
                content=None if body is None else json.dumps(body),
                headers=headers,
                extensions={"trace": self._note_proxy},
            ) as reply:
                doing = "cut its reply short"
                if not reply.is_success:
                    said: object = "".join(self._payloads(reply))
                    with contextlib.suppress(ValueError, RecursionError):
                        said = _message(json.loads(str(said)))
                    raise self._fault(reply.status_code, said or reply.reason_phrase, reply.headers)
                yield from self._payloads(reply)
        except (httpx2.ReadTimeout, httpx2.WriteTimeout):
            raise self.stalled() from None
        except httpx2.ProxyError as error:
            raise self._tunnel_fault(error) from None
        except (httpx2.RequestError, UnicodeError) as error:  # The latter, of a host's name.
            route = f" through the proxy {self._proxy}" if self._proxy else ""
            raise Transient(f"{doing}{route} ({self.quote(error)})") from None

    def text(self, path: str) -> str:
        return "".join(self._exchange(path, None))

    def events(self, path: str, body: Json | None = None) -> Iterator[Json]:
        """The objects of a streamed reply, or the one of a plain reply."""
        for payload in self._exchange(path, body):
            if payload.strip() == "[DONE]":
                return
            try:
                event = json.loads(payload or "{}")
            except (ValueError, RecursionError):
                event = None
            if not isinstance(event, dict):
                shown = self.quote(payload)[:60]
                raise Transient(f"sent JSON that is cut short or is none ({shown})")
            if error := event.get("error"):
                # Once a stream has begun, engines put the status in an event.
                status = error.get("code") if isinstance(error, dict) else None
                if isinstance(status, int) and 400 <= status < 500:
                    raise self._fault(status, _message(error), httpx2.Headers())
                raise Transient(f"fails in mid-reply ({self.quote(_message(error))})")
            yield event

    def last_event(self, path: str, body: Json | None = None) -> Json:
        """One try at a reply that is one object. Empty if it has none."""
        events = list(self.events(path, body))
        return events[-1] if events else {}

    def document(self, path: str, body: Json | None = None, retries: int | None = None) -> Json:
        """As `last_event`, but tried again after transient faults."""
        return self.persist(lambda: self.last_event(path, body), retries)

    def persist(self, attempt: Callable[[], Result], retries: int | None = None) -> Result:
        """Tries again after each `Transient` fault, waiting twice as long each time."""
        allowed = self.retries if retries is None else min(retries, self.retries)
        tries = 0
        while True:
            try:
                return attempt()
            except Transient as fault:
                tries += 1
                message = f"The endpoint {self.url} {fault}."
                if fault.wait > _LONGEST_ASKED_WAIT:
                    raise UserError(f"{message} It asks us to wait {fault.wait:.0f} s.") from None
                if tries > allowed:
                    count = f" That was the last of {tries} tries." if tries > 1 else ""
                    raise UserError(message + count) from None
                # The jitter keeps requests that failed together from coming back together.
                backoff = _FIRST_WAIT * 2 ** min(tries - 1, 10) * random.uniform(1, 1.5)
                time.sleep(max(min(backoff, _LONGEST_WAIT), fault.wait))


def concurrently(
    work: Callable[[Item], Result], items: list[Item], concurrency: int
) -> Iterator[Result]:
    """Results as they finish. After an error nothing is begun, and what was begun still comes."""
    stop = threading.Event()

    def guarded(item: Item) -> list[Result] | Exception:
        try:
            return [] if stop.is_set() else [work(item)]
        except Exception as error:
            stop.set()
            return error

    errors = []
    with ThreadPool(min(concurrency, len(items) or 1)) as pool:  # Its threads do not delay Ctrl-C.
        try:
            for outcome in pool.imap_unordered(guarded, items):
                if isinstance(outcome, Exception):
                    errors.append(outcome)
                else:
                    yield from outcome
        finally:
            stop.set()
    if errors:
        raise errors[0]
