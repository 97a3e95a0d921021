import types

import pytest

from specjax.decode.runner import Runner
from specjax.drafters.interface import Drafter
from specjax.perf import profiling
from specjax.settings import Decoding


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_round_is_timed_without_the_call_around_it(target, monkeypatch, concurrency):
    clock = types.SimpleNamespace(ms=0, perf_counter=lambda: clock.ms / 1e3)
    monkeypatch.setattr(profiling, "time", clock)

    def rounds_of_five_ms(batch, rounds):
        clock.ms += 2 + 5 * int(rounds)
        return batch

    runner = Runner(target, Drafter(), Decoding(8), longest_prompt=8, concurrency=concurrency)
    assert profiling._Bench(runner).ms(rounds_of_five_ms, 8) == pytest.approx(5)
