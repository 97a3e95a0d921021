"""The GPU's programs go through its own compiler, which `make gpu-compiler` installs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.hlo import Module

ROOT = Path(__file__).parents[2]
TEXT = """
%branch (a: f32[]) -> f32[] {
  ROOT %b = f32[] custom-call(%a), custom_call_target="x"
}
%body (a: f32[]) -> f32[] {
  %b = bf16[64,1536,16]{2,1,0} fusion(%a), kind=kLoop, calls=%wrapped_copy
  ROOT %c = f32[] conditional(%a, %a, %a), branch_computations={%test, %branch}
}
%test (a: f32[]) -> pred[] {
}
ENTRY %main (a: f32[]) -> f32[] {
  %b = (f32[], f32[]) all-reduce-start(%a)
  ROOT %c = f32[] while(%a), condition=%test, body=%body, config={"known_trip_count":{"n":"3"}}
}
"""


def test_a_loop_counts_for_each_trip():
    module = Module(TEXT)
    expected = {"kernels": 6, "inner_loops": 1, "large_copies": 3, "all_reduce": 1}
    assert module.counts(module.entry) == expected and module.main_loop() == "body"
    assert module.largest_with(1536, set()) == 64 * 1536 * 16


def rows(command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.slow
def test_decoding_and_training_compile_for_an_h100():
    if not (ROOT / ".venv/gpu-compiler/installed").exists():
        pytest.skip("run `make gpu-compiler`")
    decode, train = rows(["make", "-s", "h100", "FLAGS=--cases=small_decode,small_train"])
    assert decode["inner_loops"] == decode["large_copies"] == 0
    assert 0 < decode["kernels"] < 200
    assert decode["largest_over_capacity"] <= 4 * 2560 * 21  # That of the log probabilities.
    assert train["reduce_scatter"] > 0


@pytest.mark.slow
def test_they_lower_for_a_tpu_at_full_size():
    lowered = rows([sys.executable, "benchmarks/h100.py", "--cases=train_8,decode_8", "--tpu"])
    assert [(row["platforms"], row["devices"]) for row in lowered] == [(["tpu"], 8)] * 2
