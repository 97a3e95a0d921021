"""Random arrivals, settings, disconnects, bad requests and SIGHUPs, at a server of a tiny model.

python -m tests.soak MINUTES [SEED]    # serve/test_process.py runs a few seconds of it.

Each whole answer must equal plain decoding's, with the same settings, in this process.
"""

import collections
import concurrent.futures
import contextlib
import json
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import httpx2
import numpy as np

import specjax
from specjax.decode.scheduler import Scheduler
from specjax.drafters.interface import Drafter
from specjax.serve.jobs import JobReader
from specjax.settings import Decoding
from tests import tiny

FLAGS = ["--drafter=suffix+tree", "--concurrency=3", "--max_queue=6", "--cache_pages=30"]
SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["up", "down"]}, "n": {"type": "integer"}},
}
SETTINGS = {
    "temperature": [0, 0, 0.7, 1.5],
    "top_k": [5, 100],
    "top_p": [0.8],
    "min_p": [0.1],
    "repetition_penalty": [1.3],
    "presence_penalty": [-0.5, 1],
    "frequency_penalty": [0.4],
    "logit_bias": [{"70": 3, "71": -100}],
    "logprobs": [0, 3],
    "stop": [["e", "ab"]],
    "n": [2, 3],
    "cache_salt": ["a", "b"],
    "stream": [True],
    "response_format": [{"type": "json_schema", "json_schema": {"schema": SCHEMA}}],
}
MISTAKES = [
    {"model": "other"},
    {"prompt": [1] * 500},
    {"prompt": None},
    {"top_p": 7},
    {"echo": True},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "word"}}}},
]


def random_body(rng):
    opening = random.Random(rng.randrange(6)).choices(range(250), k=rng.choice([0, 40, 150, 260]))
    body = {"prompt": opening + rng.choices(range(8), k=rng.randint(1, 20))}
    body |= {"max_tokens": rng.randint(1, 100), "seed": rng.randrange(5), "return_token_ids": True}
    return body | {name: rng.choice(own) for name, own in SETTINGS.items() if rng.random() < 0.3}


class Soak:
    def __init__(self, folder, port):
        self.port, self.outcomes, self._lock = port, [], threading.Lock()
        self.http = httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=300)
        target = specjax.load_target(folder)
        self._reader = JobReader(target, ["model"], target.context, 99)
        self._plain = Scheduler(target, Drafter(), Decoding(target.context), longest_prompt=1)

    def ask(self, body):
        reply = self.http.post("/v1/completions", json=body)
        if reply.status_code != 200:
            return "full" if reply.status_code == 429 else f"WRONG status {reply.status_code}"
        answers = collections.defaultdict(list)
        for document in re.findall(r"^(?:data: )?({.*)", reply.text, re.MULTILINE):
            for choice in json.loads(document)["choices"]:
                answers[choice["index"]] += choice["token_ids"]
        with self._lock:
            expected = self._plain.answer(self._reader.completion(body).requests)
        is_right = answers == {n: answer.token_ids for n, answer in enumerate(expected)}
        return "right" if is_right else f"WRONG answer to {body}"

    def blunder(self, body, rng):
        content = json.dumps(body | rng.choice(MISTAKES))
        status = self.http.post(
            "/v1/completions", content=content[: rng.choice([30, None])]
        ).status_code
        return "refused" if 400 <= status < 500 else f"WRONG status {status}"

    def leave(self, body, rng):
        data = json.dumps(body).encode()
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(head.encode() + data[: rng.choice([10, None, None])])
            time.sleep(rng.random() ** 3)
        return "left"

    def visit(self, seed):
        rng = random.Random(seed)
        body, fate = random_body(rng), rng.random()
        try:
            if fate < 0.7:
                self.outcomes.append(self.ask(body))
            else:
                self.outcomes.append((self.blunder if fate < 0.85 else self.leave)(body, rng))
        except Exception as error:
            self.outcomes.append(f"WRONG {error!r} at {body}")

    def gauge(self, name):
        page = self.http.get("/metrics").text
        return float(re.search(rf"^\S*{name}\S* (\S+)", page, re.MULTILINE)[1])


@contextlib.contextmanager
def server(folder):
    command = [Path(sys.executable).with_name("specjax"), "serve", f"--target={folder}", "--port=0"]
    command += [*FLAGS, f"--request_log={folder}/log.jsonl"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = (re.search(r"http://127.0.0.1:(\d+)", line) for line in process.stderr)
            yield process, int(next(filter(None, said))[1])
        finally:
            process.kill()


def soak(folder, seconds, seed=0, bursts_a_second=0.4):
    """Gives the count of each outcome, and the server's megabytes in each tenth of the time."""
    rng, memory = random.Random(seed), []
    with server(tiny.write_target(folder, num_hidden_layers=1)) as (process, port):
        own, began, reloads = Soak(folder, port), time.monotonic(), 0
        with concurrent.futures.ThreadPoolExecutor(32) as pool:
            while (elapsed := time.monotonic() - began) < seconds:
                for _ in range(rng.choice([1, 1, 1, 2, 4, 12])):
                    pool.submit(own.visit, rng.random())
                if elapsed // 300 > reloads:
                    process.send_signal(signal.SIGHUP)
                    reloads += 1
                memory.append(own.gauge("process_resident_memory_bytes") / 1e6)
                time.sleep(rng.expovariate(bursts_a_second))
        own.visit(0)
        outcomes = collections.Counter(own.outcomes)
        outcomes["preempted"] = round(own.gauge("num_preemptions_total"))
        assert own.gauge("kv_cache_usage_perc") == own.gauge("num_requests_running") == 0
        process.terminate()
        said = process.stderr.read()
        assert process.wait() == 0 and "Traceback" not in said, said
        assert said.count("New requests get the drafter") == reloads
    return outcomes, [round(np.mean(part)) for part in np.array_split(memory, min(10, len(memory)))]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found, megabytes = soak(Path(scratch), 60 * float(sys.argv[1]), *map(int, sys.argv[2:]))
    print(json.dumps({"outcomes": found, "megabytes": megabytes}, indent=1))
    is_level = megabytes[-1] < 1.05 * megabytes[len(megabytes) // 3]
    sys.exit(any("WRONG" in outcome for outcome in found) or not is_level)
