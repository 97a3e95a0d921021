"""Does a real engine hit what `retention pool` predicts, and more than it does as stock?

    python benchmarks/retention_engine.py conversation_trace.jsonl FOLDER --vllm=PATH/TO/vllm
    python benchmarks/retention_engine.py conversation_trace.jsonl FOLDER    # specjax serve

One conversation in eight is sent, at its own times compressed, to a server on loopback with an
eighth of a pool of 5,062 blocks. A block of 512 tokens becomes one of 32. The model is tiny and
random: requests take milliseconds, which is the hardest case for the plug-in's share of the time.

Three servers get the same traffic. The first logs it, and `pool` fits the first 60% of that log.
The second is stock, and the third evicts by the profile. All figures but the plug-in's own time are
for the last 40%. A run that FOLDER already holds is not repeated.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import numpy as np
import safetensors.numpy
import tokenizers
from processes import BIN
from tables import print_header, print_row

import retention
from retention.quantities import SECOND
from retention.simulate.routing import routed
from retention.solve.pool_result import PoolResult

SHARE, BLOCK, NEW_TOKENS = 8, 32, 4
POOL = 5062 // SHARE
VOCABULARY, WIDTH, LAYERS, CONTEXT = 256, 64, 2, 8192
CURVE_TOKENS = (64, 256, 512, 1024, 2048, 4096, 7900)
# By default vLLM reports usage, and opens a socket to a public address to learn its own.
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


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


def scaled(path: Path, seconds: float) -> Traffic:
    trace = retention.read_trace(path)
    random = np.random.default_rng(0)
    contents = random.integers(1, VOCABULARY, (len(trace.keys), BLOCK), np.uint8)
    tails = (trace.tokens("prompt_tokens") % 512 * BLOCK // 512).clip(1, BLOCK - NEW_TOKENS)
    return [
        (
            seconds * trace.times[request] / trace.horizon,
            contents[trace.blocks[trace.offsets[request] : trace.offsets[request + 1]]]
            .ravel()
            .tolist()
            + random.integers(1, VOCABULARY, tails[request]).tolist(),
        )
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
            raise SystemExit(f"The server did not start. See {log}.")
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


def write_prefill_curve(client: httpx2.Client, path: Path) -> None:
    random, lines = np.random.default_rng(1), ["prompt_tokens,ttft_s"]
    for tokens in CURVE_TOKENS:
        prompts = random.integers(1, VOCABULARY, (3, tokens)).tolist()
        lines.append(f"{tokens},{np.median([complete(client, own).ttft for own in prompts])}")
    path.write_text("\n".join(lines))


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
    saved = folder / f"{name}.json"
    if not saved.exists():
        shutil.rmtree(folder / f"{name}_log", ignore_errors=True)  # Of a run that was cut short.
        with serving(*engine(folder, name, profile), saved.with_suffix(".txt")) as client:
            replies = send(client, traffic)
            time.sleep(1)  # vLLM's counters follow its answers.
            if counted_hits(client) != sum(reply.cached_tokens for reply in replies):
                raise SystemExit("The server's counter of hits differs from its answers' usage.")
            if name == "stock":
                write_prefill_curve(client, folder / "prefill.csv")
        saved.write_text(json.dumps(replies))
    return [Reply(*reply) for reply in json.loads(saved.read_text())]


def print_figures(found: PoolResult, runs: Mapping[str, list[Reply]]) -> None:
    tested, options = len(found.outcome.request_hits), found.options()
    print_header("server", "hits, predicted", "counted", "mean TTFT, prefill alone", "measured")
    for name, option in (("stock", "lru"), ("evicting", "policy")):
        _, prompts, cached, ttfts, _ = zip(*runs[name][-tested:], strict=True)
        predicted = options[option]
        assert predicted.ttft
        hits = f"{predicted.token_hit_rate:.2%}", f"{sum(cached) / sum(prompts):.2%}"
        times = (f"{1000 * mean:.1f} ms" for mean in (predicted.ttft.mean, np.mean(ttfts)))
        print_row(name, *hits, *times)
    stock, evicting = ([reply.text for reply in runs[name]] for name in ("stock", "evicting"))
    equal = sum(map(str.__eq__, stock, evicting))
    print(f"\n{equal} of {len(stock)} answers are equal, and {len(set(stock))} are distinct.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("folder", type=lambda name: Path(name).absolute())
    parser.add_argument("--vllm", help="vLLM's executable. Unset, the server is `specjax serve`.")
    parser.add_argument("--seconds", type=float, default=75, help="For the trace's hour.")
    options = parser.parse_args()
    folder, traffic = options.folder, scaled(options.trace, options.seconds)
    engine = functools.partial(vllm, options.vllm) if options.vllm else specjax
    write_model(folder / "model")

    run(engine, folder, "logging", traffic)
    runs = {"stock": run(engine, folder, "stock", traffic)}
    log = retention.read_trace(folder / "logging_log", block_size=BLOCK)
    times = (log.times * (options.seconds * SECOND / log.horizon)).astype(np.int64)
    log = dataclasses.replace(
        log, times=times, horizon=int(times[-1])
    )  # It may be of another pace.
    curve = folder / "prefill.csv"
    found = retention.optimize_pool(log, capacity=POOL, split="60,0,40", prefill_curve=curve)
    runs["evicting"] = run(engine, folder, "evicting", traffic, found.profile)
    print_figures(found, runs)
    if spent := re.findall(r"took (\d+) us a request", (folder / "evicting.txt").read_text()):
        mean = np.mean([reply.seconds for reply in runs["evicting"]])
        print(
            f"The plug-in takes {spent[-1]} µs a request: {int(spent[-1]) / 1e6 / mean:.2%} of its "
            f"{1000 * mean:.1f} ms."
        )


if __name__ == "__main__":
    main()
