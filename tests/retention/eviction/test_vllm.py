"""The plug-in in a real vLLM: on its scheduler alone, under a clock of ours, and in a server."""

import dataclasses
import json
import re
import shlex
import time
from pathlib import Path

import numpy as np
import pytest

import retention
from retention.eviction.table import EvictionTable
from retention.quantities import HOUR, SECOND
from retention.simulate import pool
from tests import engines, tiny

BLOCK, CAPACITY = 32, 60
GENERATED = 7  # The driver's only token.


def conversations(count, new_tokens, seed=0):
    """Requests a second apart. A third of the chats go on, about 25 s later, from their answer."""
    random, requests = np.random.default_rng(seed), []
    for start in range(count):
        now, prompt, goes_on = start * SECOND, [1] * BLOCK, random.random() < 1 / 3
        for _ in range(4 if goes_on else 1):
            prompt = prompt + random.integers(8, 90, (1 if goes_on else 4) * BLOCK).tolist()
            requests.append((now, [*prompt, 2], new_tokens))
            prompt = [*prompt, 2, *[GENERATED] * (new_tokens - 1)]
            prompt += [3] * (-len(prompt) % BLOCK)
            now += int(random.uniform(20, 30) * SECOND)
    return sorted(requests)


def as_trace(requests):
    blocks = ((now / SECOND, retention.hash_tokens(prompt, BLOCK)) for now, prompt, _ in requests)
    return retention.make_trace(blocks, content=True, block_size=BLOCK)


def write_model(folder):
    shape = {"hidden_size": 64, "num_attention_heads": 2, "head_dim": 32}
    return tiny.write_target(folder, max_position_embeddings=1024, **shape)


TRAFFIC = {"short": conversations(200, 1), "long": conversations(200, 2 * BLOCK + 5)}


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    home = tmp_path_factory.mktemp("scheduler")
    # The partial last block of a running request takes one slot.
    found = retention.optimize_pool(as_trace(TRAFFIC["short"]), capacity=CAPACITY - 1)
    profile = dataclasses.replace(found.profile, fitted={"models": ["m"]})
    export = retention.export(profile, "vllm", plugin=home / "plugin.zip")
    export.plugin.save()
    crowded = {"traffic": "long", "together": 9, "capacity": 50}
    scenarios = {
        "stock": {"stock": True},
        "evicting": {},
        "shadow": {"environment": {"RETENTION_SHADOW": "1"}},
        "generating": {"traffic": "long", "stock": False, "model": "other"},
        "crowded": crowded,
        "asynchronous": crowded | {"asynchronous": True},
        "fault": {"fault_at": 0},
        "late fault": {"fault_at": 200},
        "version": {"version": "0.40.0"},
        "hybrid": {"hybrid": True},
    }
    for name, own in scenarios.items():
        environment = {"RETENTION_LOG": str(home / name)} | own.get("environment", {})
        usual = {"traffic": "short", "capacity": CAPACITY}
        scenarios[name] = usual | own | {"environment": environment}
    job = TRAFFIC | {
        "model": str(write_model(home / "model")),
        "block_size": BLOCK,
        "plugin": export.settings["environment"]["PYTHONPATH"],
        "scheduler": export.settings["arguments"][-1].partition("=")[2],
        "scenarios": scenarios,
    }
    (home / "job.json").write_text(json.dumps(job))
    driver = Path(__file__).with_name("vllm_driver.py").read_text()
    return engines.in_vllms_python(driver, home / "job.json") | {"home": home, "table": found.table}


def hits(scenario):
    return [tokens // BLOCK for tokens in scenario["cached"]]


def hit_rate(scenario, trace):
    return sum(hits(scenario)) / trace.lookups


@engines.needs_vllm
def test_vllm_hits_what_the_replay_of_its_own_log_does(played):
    log = retention.read_trace(played["home"] / "evicting")
    assert (log.source.format, log.source.block_size, log.models) == ("plugin", BLOCK, ("m",))
    assert log.tokens("cached_tokens").tolist() == played["evicting"]["cached"]
    lru = pool.lru(log, CAPACITY - 1)
    assert hits(played["stock"]) == lru.hits.tolist()
    assert hits(played["evicting"]) == pool.under(played["table"], log, lru).hits.tolist()
    assert hit_rate(played["evicting"], log) > hit_rate(played["stock"], log) + 0.05


@engines.needs_vllm
def test_in_shadow_the_engine_is_stock_and_the_table_is_counted(played):
    assert played["shadow"]["cached"] == played["stock"]["cached"]
    log = retention.read_trace(played["home"] / "shadow")
    lru, table = pool.lru(log, CAPACITY), dataclasses.replace(played["table"], capacity=CAPACITY)
    ours = pool.under(dataclasses.replace(table, reserve=10**6), log, lru).outcome
    counted = f"the table hit {ours.hit_rate:.2%} and LRU {lru.outcome.hit_rate:.2%}"
    assert counted in played["shadow"]["said"][-1]


@engines.needs_vllm
def test_generated_blocks_are_logged_and_hit(played):
    log = retention.read_trace(played["home"] / "generating")
    assert log.lookups == as_trace(TRAFFIC["long"]).lookups + 2 * len(log.times)
    assert hits(played["generating"]) == pool.lru(log, CAPACITY - 1).hits.tolist()


@engines.needs_vllm
@pytest.mark.parametrize(
    ("name", "kind"), [("crowded", "Scheduler"), ("asynchronous", "AsyncScheduler")]
)
def test_preemption_loses_no_block_and_no_row(played, name, kind):
    found = played[name]
    assert (found["class"], found["idle"]) == (kind, 50) and found["preemptions"]
    assert len(retention.read_trace(played["home"] / name).times) == len(found["cached"])
    assert not [line for line in found["said"] if "stopped" in line]


@engines.needs_vllm
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fault", "stopped, and the engine is on LRU"),
        ("late fault", "stopped, and the engine is on LRU"),
        ("version", "is for vllm 0.32, and this is 0.40.0"),
        ("generating", "made for the model m, not other"),
        ("hybrid", "shadow alone"),
    ],
)
def test_what_it_cannot_do_is_said_once_and_the_engine_goes_on(played, name, message):
    assert sum(message in line for line in played[name]["said"]) == 1
    assert played[name]["idle"] == CAPACITY
    if name in ("fault", "version"):
        assert played[name]["cached"] == played["stock"]["cached"]


@engines.needs_vllm
def test_the_printed_command_starts_a_server_that_keeps_what_lru_would_lose(command, tmp_path):
    """A block that was seen before outlasts new ones by an hour, so no timing matters."""
    table = EvictionTable("deadline", 40, HOUR, 1000, (0, *[HOUR] * 4))
    profile = dataclasses.replace(retention.Profile.single(1), block_size=BLOCK, eviction=table)
    profile.save(tmp_path / "pool.json")
    flags = [f"--profile={tmp_path / 'pool.json'}", f"--plugin={tmp_path / 'plug in.zip'}"]
    words = shlex.split(command.text("export", "--engine=vllm", *flags).splitlines()[0])
    variables = dict(word.split("=", 1) for word in words[: words.index("vllm")])
    variables["RETENTION_LOG"] = str(tmp_path / "lookups")
    serve = ["serve", str(write_model(tmp_path / "model")), "--num-gpu-blocks-override=41"]
    kept, *others = np.random.default_rng(0).integers(0, 90, (9, 10 * BLOCK + 3)).tolist()

    ours = words[words.index("MODEL") + 1 :]
    with engines.vllm(serve, tmp_path / "vllm.log", variables, overrides=ours) as url:
        body = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        replies = [
            json.loads(engines.ask(f"{url}/v1/completions", body | {"prompt": prompt}))
            for prompt in (kept, kept, *others, kept)
        ]
        metrics = engines.ask(f"{url}/metrics")
        for _ in range(600):  # A thread writes the log.
            if sum(part.read_text().count("\n") for part in tmp_path.glob("lookups/*")) == 11:
                break
            time.sleep(0.1)
    counted = re.search(r"^vllm:prefix_cache_hits_total\S* (\S+)", metrics, re.M)[1]
    assert float(counted) == 2 * 10 * BLOCK
    first, last = (replies[number]["choices"][0]["logprobs"] for number in (0, -1))
    assert last["tokens"] == first["tokens"]
    assert last["token_logprobs"] == pytest.approx(first["token_logprobs"], abs=1e-4)
    log = retention.read_trace(tmp_path / "lookups")
    assert retention.replay(log, profile).hits == 20 > retention.replay(log, capacity=40).hits
