"""Runs where vLLM is installed: drives its real scheduler and block pool, with no model.

Its argument is a JSON file of scenarios. It prints, for each, every request's cached tokens and
what the plug-in logged.
"""

import json
import logging
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

JOB = json.loads(Path(sys.argv[1]).read_text())
BLOCK, GENERATED = JOB["block_size"], 7
sys.path.insert(0, JOB["plugin"])


def build(config, scenario):
    shape = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 32, "dtype": torch.float32}
    specs = [caches.FullAttentionSpec(**shape)]
    if scenario.get("hybrid"):
        specs.append(caches.SlidingWindowSpec(**shape, sliding_window=2 * BLOCK))
    groups = [caches.KVCacheGroupSpec([f"layer{n}"], spec) for n, spec in enumerate(specs)]
    config.cache_config.num_gpu_blocks = blocks = scenario["capacity"] + 1
    config.model_config.served_model_name = scenario.get("model", "m")
    config.scheduler_config.async_scheduling = scenario.get("asynchronous", False)
    config.scheduler_config.scheduler_cls = None if scenario.get("stock") else JOB["scheduler"]
    return config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=caches.KVCacheConfig(blocks, [], groups),
        structured_output_manager=StructuredOutputManager(config),
        block_size=BLOCK,
        log_stats=True,
    )


def finish(scheduler, planned, sampling):
    ids = list(planned.num_scheduled_tokens)
    tokens = [[GENERATED] * (own in sampling) for own in ids]
    output = ModelRunnerOutput(ids, {own: row for row, own in enumerate(ids)}, tokens)
    scheduler.update_from_output(planned, output)


def drain(scheduler, ahead):
    """`ahead` steps are planned before the first of them ends, as in asynchronous scheduling."""
    in_flight = []
    while scheduler.has_unfinished_requests() or in_flight:
        if scheduler.has_unfinished_requests():
            planned = scheduler.schedule()
            running = {own: scheduler.requests[own] for own in planned.num_scheduled_tokens}
            sampling = {own for own, request in running.items() if not request.is_prefill_chunk}
            in_flight.append((planned, sampling))
        if len(in_flight) > ahead or not scheduler.has_unfinished_requests():
            finish(scheduler, *in_flight.pop(0))


def play(config, scenario, clock):
    scheduler, requests, cached = build(config, scenario), [], {}
    manager = scheduler.kv_cache_manager
    record = manager.record_prefix_cache_stats

    def count(request, hits):
        cached.setdefault(request.request_id, hits)
        record(request, hits)

    manager.record_prefix_cache_stats = count
    for number, (clock.return_value, prompt, new_tokens) in enumerate(JOB[scenario["traffic"]]):
        settings = SamplingParams(max_tokens=new_tokens, ignore_eos=True)
        hasher = get_request_block_hasher(BLOCK, sha256)
        requests.append(Request(str(number), prompt, settings, None, block_hasher=hasher))
        scheduler.add_request(requests[-1])
        if number == scenario.get("fault_at"):
            mock.patch("retention_plugin.leaves.Leaves.evict", side_effect=KeyError("!")).start()
        if (number + 1) % scenario.get("together", 1) == 0:
            drain(scheduler, scenario.get("asynchronous", 0))
    drain(scheduler, 0)
    scheduler.shutdown()
    idle = manager.block_pool.free_block_queue.get_all_free_blocks()
    return {
        "class": type(scheduler).__name__,
        "cached": [cached[request.request_id] for request in requests],
        "preemptions": sum(request.num_preemptions for request in requests),
        "idle": len({block.block_id for block in idle}),
    }


def main():
    init_none_hash(sha256)
    config = EngineArgs(
        JOB["model"],
        skip_tokenizer_init=True,
        dtype="float32",
        block_size=BLOCK,
        max_model_len=1024,
        enable_prefix_caching=True,
    ).create_engine_config()
    results, handler = {}, logging.Handler()
    logging.getLogger("vllm.retention").addHandler(handler)
    for name, scenario in JOB["scenarios"].items():
        said = []
        handler.emit = lambda record, said=said: said.append(record.getMessage())
        clock = mock.patch("retention_plugin.plugin.Plugin.now").start()
        mock.patch.dict(os.environ, scenario.get("environment", {})).start()
        mock.patch.object(vllm, "__version__", scenario.get("version", vllm.__version__)).start()
        results[name] = play(config, scenario, clock) | {"said": said}
        mock.patch.stopall()
    print(json.dumps(results))


main()
