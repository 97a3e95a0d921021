"""The HTTP client, against scripted servers and proxies on loopback."""

import contextlib
import email.utils
import hashlib
import http.server
import os
import threading
import time

import httpx2
import pytest

from specjax.io import http as client
from specjax.io.downloads import download
from specjax.io.errors import UserError
from specjax.io.http import Server, asked_wait

STREAM = {"Content-Type": "text/event-stream"}
OK = (200, {}, [b'{"a": 1}'])


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_WAIT", 0.001)
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@contextlib.contextmanager
def scripted(*replies, host="127.0.0.1"):
    """Gives each (status, headers, chunks) in turn, and then the last again. Forwards nothing."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            status, headers, chunks = replies[min(len(seen), len(replies) - 1)]
            seen.append(self.headers)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(OSError):
                for chunk in chunks:
                    self.wfile.write(chunk)
                    time.sleep(0.01)

        do_CONNECT = do_GET

    try:
        server = http.server.ThreadingHTTPServer((host, 0), Handler)
    except OSError:
        pytest.skip(f"{host} is no loopback address here")
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}", seen
        finally:
            server.shutdown()


def test_requests_name_us_and_only_downloads_follow_a_redirect(tmp_path):
    with scripted(OK) as (other, arrived), scripted((307, {"Location": other}, [])) as (url, seen):
        with pytest.raises(UserError, match=r"HTTP 307.*give the final URL"):
            Server(url).document("/")
        assert not arrived and seen[0]["Authorization"] == "Bearer secret"
        download(url, hashlib.sha256(OK[2][0]).hexdigest(), tmp_path / "file", "")
    assert "Authorization" not in arrived[0]
    assert all(request["User-Agent"].startswith("specjax/") for request in seen + arrived)


@pytest.mark.parametrize(
    ("variables", "host", "proxied"),
    [
        ({"HTTP_PROXY": "{proxy}"}, "127.0.0.2", True),
        ({"ALL_PROXY": "{proxy}"}, "127.0.0.2", True),
        ({"all_proxy": "{proxy}"}, "127.0.0.1", False),
        ({"HTTPS_PROXY": "{proxy}"}, "127.0.0.2", False),
        *(
            ({"ALL_PROXY": "{proxy}", "NO_PROXY": exempt}, "127.0.0.2", False)
            for exempt in ("127.0.0.2", "other, *", "127.0.0.0/8", "http://127.0.0.2")
        ),
        ({"ALL_PROXY": "{proxy}", "NO_PROXY": "127.0.0.3"}, "127.0.0.2", True),
    ],
)
def test_proxies_are_chosen_by_the_environment(monkeypatch, variables, host, proxied):
    with scripted(OK) as (proxy, relayed), scripted(OK, host=host) as (url, direct):
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(proxy=proxy))
        Server(url).document("/")
    assert (len(relayed), len(direct)) == (proxied, not proxied)


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("status", [403, 407])
def test_a_proxys_refusal_is_not_blamed_on_the_key(monkeypatch, scheme, status):
    with scripted((status, {}, [])) as (proxy, seen), scripted(OK, host="127.0.0.2") as (url, _):
        monkeypatch.setenv("ALL_PROXY", proxy.replace("//", "//me:password@"))
        with pytest.raises(UserError, match=rf"The proxy {proxy[7:]}.*{status}.*NO_PROXY") as error:
            Server(url.replace("http", scheme)).document("/")
    assert len(seen) == 1 and not any(word in str(error.value) for word in ("key", "password"))


def test_a_servers_own_refusal_is_blamed_on_the_key():
    with scripted((403, {}, [])) as (url, _), pytest.raises(UserError, match="Put its key in"):
        Server(url).document("/")


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "2.5"}, 2.5),
        ({"retry-after-ms": "1500", "Retry-After": "9"}, 1.5),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"Retry-After": email.utils.formatdate(2e9 + 30, usegmt=True)}, 30),
        *(({"Retry-After": text}, 0) for text in ("soon", "-3", "nan", "1 Jan 99999 00:00 GMT")),
    ],
)
def test_the_wait_that_a_server_asks_for(monkeypatch, headers, seconds):
    monkeypatch.setattr(time, "time", lambda: 2e9)
    assert asked_wait(httpx2.Headers(headers)) == seconds


@pytest.mark.parametrize(
    ("status", "headers", "is_retried"),
    [
        *((status, {}, True) for status in (408, 409, 429, 500, 503)),
        *((status, {}, False) for status in (400, 404, 501)),
        (400, {"x-should-retry": "true"}, True),
        (500, {"x-should-retry": "false"}, False),
        (429, {"Retry-After": "86400"}, False),
    ],
)
def test_what_is_tried_again(status, headers, is_retried):
    with scripted((status, headers, []), OK) as (url, seen), contextlib.suppress(UserError):
        Server(url).document("/")
    assert len(seen) == 1 + is_retried


def test_the_wait_is_kept(monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    with scripted((429, {"retry-after-ms": "90000"}, []), OK) as (url, _):
        assert Server(url).document("/") == {"a": 1}
    assert max(waits) == 90


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_an_event_may_span_lines_and_chunks(ending):
    text = ': hello\n\nid: 1\ndata: {"a":\n: between\ndata:"é\u2028"}\n\nevent: ping\ndata: x\n\n'
    data = (text + 'data: {"b": 2}').replace("\n", ending).encode()
    cut = data.index("é".encode()) + 1
    with scripted((200, STREAM, [data[:cut], data[cut:]])) as (url, _):
        assert list(Server(url).events("/")) == [{"a": "é\u2028"}, {"b": 2}]


@pytest.mark.parametrize(
    ("headers", "keep_alive"),
    [
        *((STREAM, text) for text in (b": ping\n\n", b"\n", b"event: ping\ndata: {}\n\n", b"d")),
        ({}, b" "),
    ],
)
def test_keep_alives_do_not_put_off_the_timeout(headers, keep_alive):
    with (
        scripted((200, headers, [keep_alive] * 500)) as (url, _),
        pytest.raises(UserError, match=r"silent for --timeout=0\.1"),
    ):
        Server(url, retries=0, timeout=0.1).document("/")


def test_each_event_puts_off_the_timeout():
    with scripted((200, STREAM, [b'data: {"a": 1}\n\n'] * 120)) as (url, _):
        assert len(list(Server(url, timeout=1).events("/"))) == 120


def test_a_refusal_within_a_stream_is_not_tried_again():
    event = b'data: {"error": {"message": "Too long for secret", "code": 400}}\n\n'
    with (
        scripted((200, STREAM, [event])) as (url, seen),
        pytest.raises(client.Refused, match=r"HTTP 400: Too long for \[key\]"),
    ):
        Server(url).document("/")
    assert len(seen) == 1
