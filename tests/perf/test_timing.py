import functools
import time

import numpy as np
import pytest

from specjax.decode.requests import Request
from specjax.decode.scheduler import Scheduler
from specjax.drafters.interface import Drafter
from specjax.perf.costs import Prefill, Timings
from specjax.perf.profiling import Profiling
from specjax.perf.timing import answer_in_steps, interleave, speedup
from specjax.settings import Decoding


def test_contenders_take_turns_and_keep_their_own_results():
    calls = []
    contenders = [lambda item, name=name: calls.append(name) or f"{name}{item}" for name in "ab"]
    laps = interleave(contenders, [1, 2, 3])
    assert "".join(calls) == "abbaab"
    assert [[lap.result for lap in own] for own in laps] == [["a1", "a2", "a3"], ["b1", "b2", "b3"]]


def test_steps_of_contenders_alternate_and_what_happens_between_is_off_the_clock(monkeypatch):
    clock, calls, shares = [0.0], [], []
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def contender(name, steps, item):
        for step in range(steps):
            clock[0] += 1
            calls.append(name)
            yield (step + 1) / steps
        return name

    def between(done):
        clock[0] += 100
        shares.append(done)

    contenders = [functools.partial(contender, "a", 4), functools.partial(contender, "b", 2)]
    assert interleave(contenders, [0], between) == [[("a", 4)], [("b", 2)]]
    assert "".join(calls) == "abaaba"
    assert shares == sorted(shares) and shares[-1] == 1


def test_an_answers_times_leave_out_the_turns_of_others(target, monkeypatch):
    scheduler = Scheduler(target, Drafter(), Decoding(40), longest_prompt=4, concurrency=2)
    requests = [Request(number, [3 + number, 5, 7]) for number in range(3)]
    expected, clock = [answer.token_ids for answer in scheduler.answer(requests)], [1.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def between(done):
        clock[0] += 100

    ((lap,),) = interleave([functools.partial(answer_in_steps, scheduler)], [requests], between)
    assert [answer.token_ids for answer in lap.result] == expected
    assert clock[0] > 300 and {answer.seconds for answer in lap.result} == {0}


def test_a_profile_is_spread_evenly_and_one_stall_counts_for_little():
    times = iter([9000, 10, 10, 1000, 10, 10])
    profile = Profiling([lambda: Prefill(8, next(times))], Timings(engine="ours"))
    profile.advance(0.5)
    assert times.__length_hint__() == 3
    assert profile.finish() == Timings(prefills=(Prefill(8, 11),), engine="ours")


def test_speedup_is_a_ratio_of_totals_and_its_interval_is_paired():
    base = np.array([[10, 1], [100, 50], [40, 8.0]])
    ratio, interval = speedup(base * [1, 0.5], base)
    assert [ratio, *interval] == pytest.approx([2, 2, 2])
    ratio, (low, high) = speedup(base * [[1, 1], [1, 0.5], [1, 1]], base)
    assert low < ratio == pytest.approx(59 / 34) and ratio < high
    assert speedup(base[:2], base[:2]) == (1, None)
