"""Requests to a server that the user named: bounded retries, streams, and a key kept to itself."""

import dataclasses
import http.client
import json
import os
import random
import re
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

from specjax.io.documents import Json
from specjax.io.errors import UserError, require

Item = TypeVar("Item")
Result = TypeVar("Result")
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 60.0  # Seconds.
_MAX_BYTES = 2**26  # Of a reply, or of one line of a stream.


class Transient(Exception):
    """A fault that another try may get past. The argument says what the server did."""

    wait = 0.0  # What the server asked for, in seconds.


class Refused(UserError):
    """The server will not take this request, however often it is sent."""

    status = 0


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the key to a host that the user did not name."""

    def redirect_request(self, *_: Any) -> None:
        return None


@dataclasses.dataclass
class Server:
    url: str  # Its root, without /v1.
    key_variable: str = "OPENAI_API_KEY"
    retries: int = 5
    timeout: float = 300.0  # Seconds of silence.

    def __post_init__(self) -> None:
        url = self.url.strip() if "://" in self.url else f"http://{self.url.strip()}"
        require(
            not re.search(r"[@?]", url),
            f"--endpoint must hold no password or query. Put a key in ${self.key_variable}.",
        )
        require(
            bool(re.fullmatch(r"https?://([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?(/[!-~]*)?", url)),
            f"--endpoint is {self.url!r}, but must be like http://localhost:8000.",
        )
        self.url = re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", url, count=1)
        local = urllib.parse.urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
        proxies = urllib.request.ProxyHandler({} if local else None)
        self._opener = urllib.request.build_opener(proxies, _NoRedirects)
        require(
            self._key.isascii() and self._key.isprintable(),
            f"${self.key_variable} holds characters that no key has.",
        )

    @property
    def _key(self) -> str:
        return os.environ.get(self.key_variable, "").strip()

    def quote(self, text: object) -> str:
        """What the server said, for a message. Some repeat the key that they were sent."""
        said = " ".join(str(text).split())
        return (said.replace(self._key, "[key]") if self._key else said)[:300].rstrip(".")

    def _fault(self, error: urllib.error.HTTPError) -> Exception:
        try:
            said = error.read(10_000).decode(errors="replace")
            document = json.loads(said)
            said = document.get("error", document)["message"]
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        except (OSError, http.client.HTTPException):
            said = ""
        status = f"HTTP {error.code}: {self.quote(said or error.reason)}"
        if error.code in (408, 429) or (error.code >= 500 and error.code != 501):
            doing = "limits our rate" if error.code == 429 else "fails"
            remedy = "; try a lower --concurrency" * (error.code == 429)
            transient = Transient(f"{doing} ({status}){remedy}")
            asked = error.headers.get("Retry-After", "")
            transient.wait = float(asked) if re.fullmatch(r"\d+(\.\d+)?", asked) else 0.0
            return transient
        remedy = f" Put its key in ${self.key_variable}." * (error.code in (401, 403))
        refusal = Refused(f"The endpoint {self.url} refuses the request ({status}).{remedy}")
        refusal.status = error.code
        return refusal

    def _lines(self, path: str, body: Json | None) -> Iterator[str]:
        """Each line of a stream of events as it comes, or any other reply whole."""
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        data = None if body is None else json.dumps(body).encode()
        doing = "cannot be reached"
        try:
            request = urllib.request.Request(self.url + path, data, headers)
            with self._opener.open(request, timeout=self.timeout) as reply:
                doing = "cut its reply short"
                if "event-stream" not in reply.headers.get("Content-Type", ""):
                    yield reply.read(_MAX_BYTES).decode(errors="replace")
                    return
                while line := reply.readline(_MAX_BYTES):
                    if line.startswith(b"data:"):
                        yield line[5:].decode(errors="replace").strip()
        except urllib.error.HTTPError as error:
            raise self._fault(error) from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            if isinstance(cause, TimeoutError):
                raise Transient(f"was silent for --timeout={self.timeout:g} seconds") from None
            raise Transient(f"{doing} ({self.quote(cause)})") from None

    def text(self, path: str) -> str:
        return "".join(self._lines(path, None))

    def events(self, path: str, body: Json | None = None) -> Iterator[Json]:
        """The objects of a streamed reply, or the one of a plain reply."""
        for line in self._lines(path, body):
            if line in ("", "[DONE]"):
                continue
            try:
                event = json.loads(line)
            except (ValueError, RecursionError):
                event = None
            if not isinstance(event, dict):
                raise Transient(f"sent JSON that is cut short or is none ({self.quote(line)[:60]})")
            if event.get("error"):
                raise Transient(f"fails in mid-reply ({self.quote(event['error'])})")
            yield event

    def persist(self, attempt: Callable[[], Result], retries: int | None = None) -> Result:
        """Tries again after each `Transient` fault, waiting twice as long each time."""
        tries = 0
        while True:
            try:
                return attempt()
            except Transient as fault:
                tries += 1
                if tries > min(self.retries, self.retries if retries is None else retries):
                    count = f" That was the last of {tries} tries." * (tries > 1)
                    raise UserError(f"The endpoint {self.url} {fault}.{count}") from None
                # The jitter keeps requests that failed together from coming back together.
                wait = _FIRST_WAIT * 2 ** min(tries - 1, 10) * random.uniform(1, 1.5)
                time.sleep(min(max(wait, fault.wait), _LONGEST_WAIT))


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
    with ThreadPool(min(concurrency, len(items))) as pool:  # Its threads do not delay Ctrl-C.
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
