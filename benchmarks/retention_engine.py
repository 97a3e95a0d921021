"""Does a real engine hit what `retention pool` predicts, and more than it does as stock?

    python benchmarks/retention_engine.py --trace=conversation_trace.jsonl

One conversation in eight is sent, at its own times compressed, to a server on loopback with an
eighth of a pool of 5,062 blocks. A block of 512 tokens becomes one of 32. The model is tiny and
random: requests take milliseconds, which is the hardest case for the plug-in's share of the time.

Three servers get the same traffic. The first logs it, and `pool` fits the first 60% of that log.
The second is stock, and the third evicts by the profile. All figures but the plug-in's own time are
for the last 40%.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import numpy as np
import safetensors.numpy
import tokenizers
from processes import BIN
from reporting import Reported, report
from specjax_launch import cli

import retention
from retention.simulate.latency import token_hit_rate
from retention.simulate.routing import routed
from specjax.io.documents import Json
from specjax.io.errors import UserError, require
from specjax.io.options import option, required

SHARE, BLOCK, NEW_TOKENS = 8, 32, 4
POOL = 5062 // SHARE
VOCABULARY, WIDTH, LAYERS, CONTEXT = 256, 64, 2, 8192
# By default vLLM reports usage, and opens a socket to a public address to learn its own.
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


@dataclasses.dataclass(frozen=True)
class Options(Reported):
    trace: str = required("The Mooncake conversation trace.")
    work: str = option(".", "Where to make a folder for the model and the servers' logs.")
    vllm: str | None = option(None, "vLLM's command. Unset, the server is `specjax serve`.")
    seconds: float = option(75.0, "The time into which the trace's hour is compressed.")


class Reply(NamedTuple):
    text: str
    prompt_tokens: int
    cached_tokens: int
    ttft: float
    seconds: float


Traffic = list[tuple[float, list[int]]]  # Arrivals in seconds, and prompts.


def write_model(folder: Path) -> None:
    """Its attention is sharp, so that an answer depends on the KV cache being right."""
    random = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 1,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-5,
        "eos_token_id": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))

    def matrix(rows: int = WIDTH, gain: float = 1) -> np.ndarray:
        return random.normal(0, gain / WIDTH**0.5, (rows, WIDTH)).astype(np.float32)

    ones = np.ones(WIDTH, np.float32)
    weights = {"model.embed_tokens": matrix(VOCABULARY), "model.norm": ones}
    weights["lm_head"] = matrix(VOCABULARY) * (np.arange(VOCABULARY) > 0)[:, None]  # It never ends.
    for layer in (f"model.layers.{number}" for number in range(LAYERS)):
        weights |= {f"{layer}.self_attn.{name}_proj": matrix(gain=2) for name in "qkvo"}
        weights |= {f"{layer}.mlp.{name}_proj": matrix() for name in ("gate", "up", "down")}
        weights |= {f"{layer}.{name}_layernorm": ones for name in ("input", "post_attention")}
    named = {f"{name}.weight": tensor for name, tensor in weights.items()}
    safetensors.numpy.save_file(named, folder / "model.safetensors")
    words = {f"w{token}": token for token in range(VOCABULARY)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")).save(f"{folder}/tokenizer.json")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w0"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def scaled(path: str, seconds: float) -> Traffic:
    trace = retention.read_trace(path)
    random = np.random.default_rng(0)
    contents = random.integers(1, VOCABULARY, (len(trace.keys), BLOCK), np.uint8)
    tails = (trace.tokens("prompt_tokens") % 512 * BLOCK // 512).clip(1, BLOCK - NEW_TOKENS)

    def prompt(request: int) -> list[int]:
        blocks = trace.blocks[trace.offsets[request] : trace.offsets[request + 1]]
        tail = random.integers(1, VOCABULARY, tails[request])
        return contents[blocks].ravel().tolist() + tail.tolist()

    return [
        (seconds * trace.times[request] / trace.horizon, prompt(request))
        for request in routed(trace, SHARE, "sticky").by_replica[0]
    ]


@contextlib.contextmanager
def serving(
    command: Sequence[str], variables: Mapping[str, str], log: Path
) -> Iterator[httpx2.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, "--host=127.0.0.1", f"--port={port}"],
            env={**os.environ, **OFFLINE, **variables},
            cwd=log.parent,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
    try:
        while server.poll() is None:
            with contextlib.suppress(httpx2.HTTPError):
                client.get("/health").raise_for_status()
                break
            time.sleep(0.5)
        else:
            raise UserError(f"The server did not start. See {log}.")
        yield client
        server.terminate()
        server.wait(60)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def complete(client: httpx2.Client, prompt: list[int]) -> Reply:
    body: dict[str, Any] = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    began, events, times = time.perf_counter(), [], []
    with client.stream("POST", "/v1/completions", json=body) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if line.startswith("data: {"):
                events.append(json.loads(line.removeprefix("data: ")))
                times.append(time.perf_counter() - began)
    text = "".join(choice["text"] for event in events for choice in event["choices"])
    details = events[-1]["usage"].get("prompt_tokens_details") or {}
    return Reply(text, len(prompt), details.get("cached_tokens", 0), times[0], times[-1])


def send(client: httpx2.Client, traffic: Traffic) -> list[Reply]:
    """Each request goes at its time, whether or not earlier ones have ended."""
    began, replies = time.perf_counter(), []
    with concurrent.futures.ThreadPoolExecutor(64) as senders:
        for arrival, prompt in traffic:
            time.sleep(max(0, began + arrival - time.perf_counter()))
            replies.append(senders.submit(complete, client, prompt))
    return [reply.result() for reply in replies]


Launch = tuple[list[str], dict[str, str]]  # A command and its variables.


def vllm(executable: str, folder: Path, run: str, profile: retention.Profile | None) -> Launch:
    command = [
        *(executable, "serve", "model", "--dtype=float32", "--enforce-eager"),
        *(f"--block-size={BLOCK}", f"--num-gpu-blocks-override={POOL + 1}"),  # One is null.
        *("--enable-prefix-caching", "--enable-prompt-tokens-details"),
        "--disable-uvicorn-access-log",
    ]
    # One core computes. The other is for the API server and the client.
    variables = {"PYTHONPATH": "", "VLLM_CPU_KVCACHE_SPACE": "1", "OMP_NUM_THREADS": "1"}
    variables["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    if run == "stock":
        return command, variables
    export = retention.export(profile, "vllm", plugin=folder / f"{run}.zip")
    assert export.plugin
    export.plugin.save()
    variables |= export.settings["environment"] | {"RETENTION_LOG": f"{run}_log"}
    return [*command, *export.settings["arguments"]], variables


def specjax(folder: Path, run: str, profile: retention.Profile | None) -> Launch:
    command = [str(BIN / "specjax"), "serve", "--target=model", "--drafter=none"]
    command += [f"--page_size={BLOCK}", f"--cache_pages={POOL}"]
    if run == "logging":
        command.append("--request_log=logging_log/requests.jsonl")
    if profile:
        profile.save(folder / "pool.json")
        command.append("--retention_profile=pool.json")
    return command, {}


def counted_hits(client: httpx2.Client) -> float:
    metrics = client.get("/metrics").text
    (hits,) = re.findall(r"^vllm:prefix_cache_hits_total\S* (\S+)", metrics, re.M)
    return float(hits)


def run(
    engine: Callable[[Path, str, retention.Profile | None], Launch],
    folder: Path,
    name: str,
    traffic: Traffic,
    profile: retention.Profile | None = None,
) -> list[Reply]:
    with serving(*engine(folder, name, profile), folder / f"{name}.txt") as client:
        replies = send(client, traffic)
        time.sleep(1)  # vLLM's counters follow its answers.
        require(
            counted_hits(client) == sum(reply.cached_tokens for reply in replies),
            "The server's counter of hits differs from its answers' usage.",
        )
    return replies


def figures(replies: list[Reply], predicted: float) -> Json:
    _, prompts, cached, ttfts, _ = zip(*replies, strict=True)
    return {"predicted": predicted, "counted": sum(cached) / sum(prompts), "ttft": np.mean(ttfts)}


def main(options: Options) -> None:
    folder = Path(tempfile.mkdtemp(prefix="servers_", dir=options.work)).absolute()
    traffic = scaled(options.trace, options.seconds)
    engine = functools.partial(vllm, options.vllm) if options.vllm else specjax
    write_model(folder / "model")

    run(engine, folder, "logging", traffic)
    stock = run(engine, folder, "stock", traffic)
    log = retention.read_trace(folder / "logging_log", block_size=BLOCK)
    fitted = retention.optimize_pool(log, capacity=POOL, split="60,0,40")
    evicting = run(engine, folder, "evicting", traffic, fitted.profile)

    tested = len(fitted.outcome.request_hits)
    reports = re.findall(r"took (\d+) us a request", (folder / "evicting.txt").read_text())
    found = {
        "stock": figures(stock[-tested:], token_hit_rate(fitted.judged, fitted.lru)),
        "evicting": figures(evicting[-tested:], token_hit_rate(fitted.judged, fitted.outcome)),
        "answers": len(stock),
        "equal_answers": sum(a.text == b.text for a, b in zip(stock, evicting, strict=True)),
        "distinct_answers": len({reply.text for reply in stock}),
        "request_seconds": np.mean([reply.seconds for reply in evicting]),
        "plugin_seconds": int(reports[-1]) / 1e6 if reports else None,
    }
    report(options, "retention-engine", found)


if __name__ == "__main__":
    cli.script(Options, main)
