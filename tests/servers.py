"""A mock of vLLM's and SGLang's HTTP interfaces on loopback, with the faults that servers have."""

import contextlib
import dataclasses
import http.server
import json
import threading
import time

END = 259


def answer(prompt):
    """Capital letters of the tiny tokenizer, as ids and as text, that depend on the prompt."""
    letters = [(sum(prompt) + step) % 26 for step in range(4)]
    return [32 + n for n in letters] + [END], [chr(65 + n) for n in letters] + [""]


@dataclasses.dataclass
class Mock:
    model: str = "tiny"
    engine: str = "vllm"  # Or sglang, which gives no ids; or gateway, which takes only messages.
    key: str = ""
    accepted: int | None = None  # Of each answer's four decoded tokens. None is plain decoding.
    seconds: float = 0.0  # That an answer takes.
    faults: dict = dataclasses.field(default_factory=dict)  # By a request's number, from 0.
    always: str = ""  # The fault of the other requests, once `healthy` have been answered.
    healthy: int = 0
    requests: list = dataclasses.field(default_factory=list)
    finished: list = dataclasses.field(default_factory=list)
    running: int = 0
    most_running: int = 0
    url: str = ""
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def metrics(self):
        done, accepted = len(self.finished) + 7, self.accepted or 0  # Counters start earlier.
        lines = {"generation_tokens_total": 5 * done}
        if self.accepted is not None and self.engine == "vllm":
            lines["spec_decode_num_drafts_total"] = (4 - accepted) * done
            lines["spec_decode_num_accepted_tokens_total"] = accepted * done
            for slot in range(3):
                name = f'spec_decode_num_accepted_tokens_per_pos_total{{position="{slot}"}}'
                lines[name] = done * (slot < accepted)
        elif self.accepted is not None:
            lines['spec_verify_calls_total{model_name="a b"}'] = (4 - accepted) * done
            lines |= {f'spec_num_draft_tokens{{tp_rank="{rank}"}}': 4 for rank in range(2)}
            lines["spec_accept_length"] = 3.9
        return "# HELP\n" + "".join(f"{self.engine}:{name} {n:e}\n" for name, n in lines.items())


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body, kind="application/json", **headers):
        self.send_response(status)
        for name, value in {"Content-Type": kind, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def refuse(self, status, message, **headers):
        self.reply(status, {"error": {"message": message}}, **headers)

    def do_GET(self):
        mock, given = self.server.mock, self.headers.get("Authorization", "")
        if self.path == "/metrics" and mock.engine != "gateway":
            self.reply(200, mock.metrics(), "text/plain")
        elif mock.key and given != f"Bearer {mock.key}":
            self.refuse(401, f"Wrong key: {given}")
        elif self.path == "/v1/models":
            self.reply(200, {"data": [{"id": mock.model, "max_model_len": 300}]})
        else:
            self.refuse(404, "Not found")

    def do_POST(self):
        mock = self.server.mock
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if (self.path == "/v1/chat/completions") != (mock.engine == "gateway"):
            return self.refuse(404, "Not found")
        if not body.get("stream"):
            return self.reply(200, {"choices": []})
        with mock.lock:
            number = len(mock.requests)
            mock.requests.append(body)
            mock.running += 1
            mock.most_running = max(mock.most_running, mock.running)
        fault = mock.faults.get(number, mock.always if number >= mock.healthy else "")
        time.sleep(0.5 if fault == "silent" else mock.seconds)
        with mock.lock:
            mock.running -= 1
        refusals = {
            "rate": (429, "Slow down"),
            "crash": (503, "Engine dead"),
            "long": (400, "The maximum context length is 9"),
            "invalid": (400, "top_k is not allowed"),
            "moved": (302, "Moved"),
        }
        if fault in refusals:
            return self.refuse(*refusals[fault], **{"Retry-After": "0.02", "Location": "/moved"})
        if fault not in ("down", "silent"):
            self.stream(mock, body, fault)

    def stream(self, mock, body, fault):
        ids, texts = answer(body.get("prompt") or [len(body["messages"])])
        ids = [token + 30 * (fault == "other tokens") for token in ids[:-1]] + [END]
        if mock.engine == "gateway":
            calls = [{"name": "add", "arguments": '{"a"'}, {"arguments": ":1}"}]
            deltas = [{"tool_calls": [{"index": 0, "function": call}]} for call in calls]
            deltas = deltas if body.get("tools") else []
            choices = [{"delta": delta} for delta in [{"content": t} for t in texts] + deltas]
        else:
            choices = [
                {"text": text, "token_ids": [token] if mock.engine == "vllm" else None}
                for token, text in zip(ids, texts, strict=True)
            ]
        choices[-1]["finish_reason"] = "stop"
        model = "other" if fault == "other model" else mock.model
        events = [{"model": model, "choices": [choice]} for choice in choices]
        events.append({"choices": [], "usage": {"completion_tokens": 5}})
        if fault == "error":
            events[2:] = [{"error": {"message": "Out of memory"}}]
        lines = [f"data: {json.dumps(event)}\n\n" for event in events] + ["data: [DONE]\n\n"]
        text = "".join(lines[:2] if fault.startswith("cut") else lines)
        if not fault:
            mock.finished.append(body)
        self.reply(200, text[:-9] if fault == "cut in a line" else text, "text/event-stream")


@contextlib.contextmanager
def serving(**settings):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.mock = Mock(**settings, url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.mock
        finally:
            server.shutdown()
