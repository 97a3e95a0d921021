"""The forecast's arithmetic. benchmarks/advice.py holds it against real runs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax.autotune.forecast import acceptance_length, novelty
from specjax.data.corpus import Sample

TEXTS = st.lists(st.integers(0, 4), min_size=1, max_size=12)


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=5))
def test_novelty_counts_the_pairs_that_no_text_so_far_and_no_other_answer_has(texts):
    def pairs(text, start=1):
        return [text[n - 1 : n + 1] for n in range(start, len(text))]

    answers = [pairs(prompt + answer, len(prompt)) for prompt, answer in texts]
    is_new = [
        pair not in pairs(prompt) + own[:place]
        and not any(pair in other for other in answers if other is not own)
        for (prompt, _), own in zip(texts, answers, strict=True)
        for place, pair in enumerate(own)
    ]
    samples = [Sample(np.array(prompt + answer), len(prompt)) for prompt, answer in texts]
    assert novelty(samples) == pytest.approx(max(np.mean(is_new), 0.01))


@given(st.floats(0.01, 1), st.floats(1, 1e9), st.floats(1, 1e9))
def test_training_on_from_a_drafter_is_training_on_both_corpora(novel, first, second):
    start = acceptance_length(novel, first)
    assert acceptance_length(novel, second, start) == pytest.approx(
        acceptance_length(novel, first + second)
    )
    assert 1 <= start <= acceptance_length(novel / 2, first)
