"""Mocks of vLLM and SGLang that extract hidden states, on loopback, with their faults.

They follow the sources of vLLM 0.32 and SGLang 1.0.1, and run the tiny model with our decoder.
"""

import contextlib
import dataclasses
import fcntl
import http.server
import json
import re
import shutil
import threading
import time
from pathlib import Path

import jax.numpy  # noqa: F401  It teaches NumPy bfloat16.
import numpy as np
import safetensors.numpy
import scipy.special

from specjax.data.hidden_states import compute

_LAYER = re.compile(r"model\.layers\.")  # An MTP head in Qwen's layout is not one.


def without_layers(whole, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for file in whole.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    tensors = safetensors.numpy.load_file(whole / "model.safetensors")
    ends = {name: tensor for name, tensor in tensors.items() if not _LAYER.match(name)}
    safetensors.numpy.save_file(ends, folder / "model.safetensors")
    return folder


def run(target, tokens):
    """[n,L+1,D] by vLLM's layer ids, and the log-probabilities of the next token."""
    padded = np.pad(np.int32(tokens), (0, 64 - len(tokens)))[None]
    layers = tuple(range(-1, target.config.layers))
    states = compute(target.decoder, padded, np.int32([len(tokens)]), layers)
    states = np.array(states, np.float32)[0, : len(tokens)]
    logits = target.ends.head.matrix().astype(np.float32) @ states[-1, -1]
    return states[:, :-1], scipy.special.log_softmax(logits)


@dataclasses.dataclass
class Extractor:
    target: object
    folder: Path | None = None  # vLLM's shared_storage_path. SGLang has none.
    ids: tuple = (1, 2, 3)  # As vLLM counts.
    fault: str = ""
    healthy: int = 0  # Requests that are answered before the fault sets in.
    requests: int = 0
    url: str = ""
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def page(self, path):
        if path == "/server_info":
            return {"return_aux_hidden_state_layer_ids": [own - 1 for own in self.ids]}
        return {"data": [{"id": "tiny", "owned_by": "vllm" if self.folder else "sglang"}]}

    def answer(self, body):
        """The reply, and what is done after it."""
        with self.lock:
            self.requests += 1
            fault = self.fault if self.requests > self.healthy else ""
        prompt = body.get("prompt") or body["input_ids"]
        tokens, log_probabilities = list(prompt), []
        for _ in range(body.get("max_tokens", 1)):
            states, scores = run(self.target, tokens)
            tokens.append(int(scores.argmax()))
            log_probabilities.append(float(scores.max()))
            if has_ended := body.get("stream") and tokens[-1] in self.target.end_tokens:
                break
        if body.get("stream"):  # It is asked for an answer.
            choice = {"token_ids": tokens[len(prompt) :], "text": ""}
            return {
                "choices": [choice | {"finish_reason": "stop" if has_ended else "length"}]
            }, None
        states = np.ascontiguousarray(states[:, list(self.ids)])
        if fault in ("nan", "zeros"):
            states[2, 1] = np.nan if fault == "nan" else 0
        states = states[4:] if fault == "prefix" else states
        if not self.folder:
            rows = states.reshape(len(states), -1).tolist()
            return {"meta_info": {"hidden_states": [rows, rows[-1]]}}, None

        choice = {"token_ids": tokens[len(prompt) :], "text": "", "finish_reason": "length"}
        reply = {"choices": [choice | {"logprobs": {"token_logprobs": log_probabilities}}]}
        if fault == "plain":
            return reply, None
        path = self.folder / f"cmpl-{body.get('request_id')}-0-a1b2.safetensors"
        reply["kv_transfer_params"] = {"hidden_states_path": str(path)}
        if fault == "unshared":
            return reply, None
        self.folder.mkdir(exist_ok=True)
        lock = Path(f"{path}.lock").open("w")  # noqa: SIM115  It is held past the reply.
        fcntl.flock(lock, fcntl.LOCK_EX)

        def write():
            time.sleep(0.002)
            stored = np.int64(tokens[:-1]) + (fault == "tokens")
            safetensors.numpy.save_file({"hidden_states": states, "token_ids": stored}, path)
            if fault == "truncated":
                path.write_bytes(path.read_bytes()[:-9])
            lock.close()

        return ({"error": "out of memory"} if fault == "crash" else reply), write


class _Handler(http.server.BaseHTTPRequestHandler):
    def _send(self, reply, streamed=False):
        data = json.dumps(reply).encode()
        data = b"data: " + data + b"\n\ndata: [DONE]\n\n" if streamed else data
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if streamed else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self._send(self.server.mock.page(self.path))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply, afterwards = self.server.mock.answer(body)
        self._send(reply, body.get("stream"))
        if afterwards:
            afterwards()

    def log_message(self, *_):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def extracting(target, folder=None, **settings):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        server.mock = Extractor(target, folder, **settings, url=url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.mock
        finally:
            server.shutdown()
