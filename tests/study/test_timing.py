import numpy as np
import pytest

from specjax.study.timing import interleave, speedup


def test_contenders_take_turns_and_keep_their_own_results():
    calls = []
    contenders = [lambda item, name=name: calls.append(name) or f"{name}{item}" for name in "ab"]
    laps = interleave(contenders, [1, 2, 3])
    assert "".join(calls) == "abbaab"
    assert [[lap.result for lap in own] for own in laps] == [["a1", "a2", "a3"], ["b1", "b2", "b3"]]


def test_speedup_is_a_ratio_of_totals_and_its_interval_is_paired():
    base = np.array([[10, 1], [100, 50], [40, 8.0]])
    ratio, interval = speedup(base * [1, 0.5], base)
    assert [ratio, *interval] == pytest.approx([2, 2, 2])
    ratio, (low, high) = speedup(base * [[1, 1], [1, 0.5], [1, 1]], base)
    assert low < ratio == pytest.approx(59 / 34) and ratio < high
    assert speedup(base[:2], base[:2]) == (1, None)
