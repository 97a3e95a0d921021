"""The real server, in a thread of the test's process and on a loopback port."""

import contextlib
import json
import socket
import threading
import time

import httpx2
import numpy as np
import openai
import tokenizers

from specjax.io.options import assemble
from specjax.perf.serving_counters import parse_counters
from specjax.serve.server import Server
from specjax.serve.settings import ServerOptions
from tests import templates, tiny


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return found


class Running:
    def __init__(self, server, key):
        self.service, self.url, self.target = server.service, server.url, server.service.target
        self.model = server.service.reader.names[0]
        self.http = httpx2.Client(base_url=self.url, trust_env=False, timeout=120)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=self.http
        )

    def chat(self, messages, extra=None, **settings):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        settings = {"model": self.model, "temperature": 0, "max_tokens": 24} | settings
        return self.client.chat.completions.create(messages=messages, extra_body=extra, **settings)

    def complete(self, prompt, extra=None, **settings):
        settings = {"model": self.model, "temperature": 0, "max_tokens": 24} | settings
        extra = {"return_token_ids": True} | (extra or {})
        return self.client.completions.create(prompt=prompt, extra_body=extra, **settings)

    def metric(self, name):
        return parse_counters(self.http.get("/metrics").text).values.get(name, 0)

    def send(self, body, length=None):
        """A connection that has asked for a completion, and reads nothing."""
        data = json.dumps(body).encode()
        connection = socket.create_connection(("127.0.0.1", int(self.url.rpartition(":")[2])), 120)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {length or len(data)}"
        connection.sendall(head.encode() + b"\r\n\r\n" + data)
        return connection

    @contextlib.contextmanager
    def stepping(self):
        """Inside, the engine takes a step only for each release of the semaphore."""
        scheduler, turns = self.service.engine._schedulers[-1], threading.Semaphore(0)
        step = scheduler.step
        scheduler.step = lambda rounds: turns.acquire() and step(rounds)
        try:
            yield turns
        finally:
            del scheduler.step
            turns.release()


@contextlib.contextmanager
def running(key="unused", **flags):
    server = Server(assemble(ServerOptions, {"port": 0} | flags), lambda message: None)
    thread = threading.Thread(target=server.serve_until_stopped)
    thread.start()
    wait_for(lambda: server.started)
    own = Running(server, key)
    try:
        yield own
    finally:
        own.http.close()
        server.should_exit = True
        thread.join()


def write_reciter(folder, pieces):
    """A model that answers with `pieces`, a token each, from the one after the prompt's last."""
    size = tiny.CONFIG["vocab_size"]
    tiny.write_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([piece for piece in pieces if tokenizer.token_to_id(piece) is None])
    ids = [*map(tokenizer.token_to_id, pieces), tiny.CONFIG["eos_token_id"]]

    def read(name, shape):
        values = np.full(shape, name.endswith("norm.weight"), np.float32)
        if "embed" in name:
            values[:, 0] = 1
            values[ids] = np.eye(shape[1])[1 : len(ids) + 1]
        elif "lm_head" in name:
            values[ids] = 5 * np.eye(shape[1])[: len(ids)]
        return values

    tiny.write_target(folder, read=read, vocab_size=size + len(pieces), num_hidden_layers=1)
    tokenizer.save(str(folder / "tokenizer.json"))
    return templates.with_template(folder)
