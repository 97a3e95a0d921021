import numpy as np
import pytest

from specjax.study.acceptance import ReplayedAnswers, demand, explain, loops, walk

SCORES = ReplayedAnswers(
    accepted=np.array([[2, 0, 0, 0, 3, 3, 3, 0], [0, 0, 0, 0, 0, 0, 0, 0]]),
    drafted=np.array([[3, 3, 3, 1, 3, 3, 3, 0], [0, 0, 0, 0, 0, 0, 0, 0]]),
    entropy=np.array([[9, 1, 1, 5, 5, 1, 1, 9], [9, 5, 9, 0, 0, 0, 0, 0.0]]),
    size=np.array([8, 3]),
    prompt=np.array([62, 10]),
    loops=np.array([True, False]),
)


def test_rounds_follow_the_accepted_drafts_and_end_with_the_answer():
    assert walk(SCORES, 4).tolist() == [[3, 0, 0, 1, 3, 0, 0, 0], [1, 1, 0, 0, 0, 0, 0, 0]]
    assert walk(SCORES, 2)[0].tolist() == [2, 0, 1, 1, 2, 0, 1, 0]
    assert demand(SCORES, 4) == pytest.approx((2.5, 2.4, np.std([4, 2, 4, 1, 1])))


def test_the_reasons_worked_by_hand():
    found = explain(SCORES, 4)
    assert vars(found.definitions) == pytest.approx(
        {
            "with_prefill_token": 11 / 5,
            "mean_of_answers": (7 / 3 + 1) / 2,
            "at_every_anchor": 14 / 9,
        }
    )
    assert (found.without_loops, found.survival) == (1, [0.4, 0.4, 0])
    assert (found.entropy_accepted, found.entropy_ending) == (1, 5)
    assert [[*vars(row).values()] for row in found.by_context] == [[64, 3, 5 / 3], [128, 2, 2]]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ([*range(50), *[7] * 25], True),
        ([*range(50), *range(20, 50)], True),
        ([*range(50), *[1, 2, 3] * 3], False),
        ([*range(50), 99, *range(30)], False),
        ([4], False),
    ],
)
def test_an_answer_loops_if_it_ends_in_a_long_cycle(answer, expected):
    assert loops(np.array(answer)) == expected
