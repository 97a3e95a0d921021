"""Mocks of engines' HTTP interfaces on loopback, with their defaults and their faults.

They follow the sources of vLLM 0.32, SGLang 1.0.1, llama.cpp and Ollama.
"""

import contextlib
import dataclasses
import http.server
import json
import threading
import time

END = 259
CONTEXT = 300
CHAT_ONLY = ("gateway", "strict", "ollama")
OPENAI_FIELDS = {
    *("model", "messages", "tools", "max_tokens", "stream", "stream_options", "seed"),
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "reasoning_effort"),
}


def answer(prompt):
    """Capital letters of the tiny tokenizer, as ids and as text, that depend on the prompt."""
    letters = [(sum(prompt) + step) % 26 for step in range(4)]
    return [32 + n for n in letters] + [END], [chr(65 + n) for n in letters] + [""]


@dataclasses.dataclass
class Mock:
    model: str = "tiny"
    # Only vllm gives ids. Also sglang, llamacpp, and CHAT_ONLY; strict refuses engines' fields.
    engine: str = "vllm"
    routed: bool = False  # A router hides which engine it is, and the engine's own pages.
    adapter: str = ""
    reserved: int = 0  # Tokens of the context that SGLang keeps for drafts.
    finish: dict = dataclasses.field(default_factory=dict)  # Keys of the last choice.
    usage: dict = dataclasses.field(default_factory=dict)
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

    def pages(self):
        owner = {"ollama": "someone", "gateway": "openai", "strict": "openai"}
        base = {"id": self.model, "owned_by": owner.get(self.engine, self.engine)}
        base |= {"owned_by": "router"} if self.routed else {}
        adapters = [base | {"id": self.adapter, "parent": self.model}] if self.adapter else []
        pages = {}
        if self.engine == "llamacpp":
            base["meta"] = {"n_ctx": CONTEXT, "n_ctx_train": 8192}
        elif self.engine == "ollama":
            pages["/api/version"] = {"version": "0.1"}
            pages["/api/ps"] = {"models": [{"model": self.model, "context_length": CONTEXT}]}
        else:
            base["max_model_len"] = CONTEXT
        if self.engine == "sglang" and not self.routed:
            pages["/server_info"] = {"max_req_input_len": CONTEXT - 6 - self.reserved}
        return pages | {"/v1/models": {"data": [base, *adapters]}}

    def weights(self, body):
        """The model or adapter that answers a request. None if there is none of that name."""
        if self.engine == "sglang":
            return body["model"].partition(":")[2] or self.model
        return body["model"] if body["model"] in (self.model, self.adapter) else None

    def metrics(self):
        done, accepted = len(self.finished) + 7, self.accepted or 0  # Counters start earlier.
        lines = {"generation_tokens_total": 5 * done}
        if self.engine == "llamacpp":
            lines = {"tokens_predicted_total": 5 * done, "spec_decode_num_drafts_total": 0}
        if self.accepted is not None and self.engine != "sglang":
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
        if self.path == "/metrics" and mock.engine not in CHAT_ONLY:
            self.reply(200, mock.metrics(), "text/plain")
        elif mock.key and given != f"Bearer {mock.key}":
            self.refuse(401, f"Wrong key: {given}")
        elif self.path in mock.pages():
            self.reply(200, mock.pages()[self.path])
        else:
            self.refuse(404, "Not found")

    def do_POST(self):
        mock = self.server.mock
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if (self.path == "/v1/chat/completions") != (mock.engine in CHAT_ONLY) or not mock.weights(
            body
        ):
            return self.refuse(404, "Not found")
        if mock.engine == "strict" and set(body) - OPENAI_FIELDS:
            return self.refuse(400, f"Unrecognized arguments: {set(body) - OPENAI_FIELDS}")
        total = len(body.get("prompt", ())) + mock.reserved + body["max_tokens"]
        if total > CONTEXT:
            limit = f"This model's maximum context length is {CONTEXT} tokens on this server."
            return self.refuse(400, f"{limit} You requested a total of {total} tokens")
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
        if mock.engine in CHAT_ONLY:
            calls = [{"name": "add", "arguments": '{"a"'}, {"arguments": ":1}"}]
            deltas = [{"tool_calls": [{"index": 0, "function": call}]} for call in calls]
            deltas = deltas if body.get("tools") else []
            choices = [{"delta": delta} for delta in [{"content": t} for t in texts] + deltas]
        else:
            choices = [
                {"text": text, "token_ids": [token] if mock.engine == "vllm" else None}
                for token, text in zip(ids, texts, strict=True)
            ]
        choices[-1] |= {"finish_reason": "stop"} | mock.finish
        model = "other" if fault == "other model" else body["model"]
        events = [{"model": model, "choices": [choice]} for choice in choices]
        events.append({"choices": [], "usage": {"completion_tokens": 5} | mock.usage})
        if fault == "empty events":
            self.reply(200, "", "text/event-stream")
            with contextlib.suppress(OSError):
                for _ in range(500):
                    self.wfile.write(b'data: {"choices": [{"text": ""}]}\n\n')
                    time.sleep(0.02)
            return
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
