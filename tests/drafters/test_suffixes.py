import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import specjax
from specjax.decode.replay import replay
from specjax.drafters import suffixes
from specjax.drafters.suffixes import ORDERS, Earlier, hashed, new_table, remember
from specjax.settings import Decoding

SIZE = 24
recall = jax.jit(suffixes.recall)


def padded(text):
    return np.int32([*text, *[0] * (SIZE - len(text))])


def endings(text, salt):
    return [(salt, *([None] * order + text)[-order:]) for order in ORDERS]


def slow_recall(answers, text, salt):
    known = {}
    for answer, own_salt in answers:
        for place, token in list(enumerate(answer))[1:]:
            for key, first in zip(
                endings(answer[:place], own_salt), suffixes._FIRST_TRUST, strict=True
            ):
                if key not in known:
                    known[key] = token, first, 1
                    continue
                usual, trust, seen = known[key]
                seen = min(seen + 1, suffixes._MEMORY)
                trust = np.float32(trust) + np.float32((usual == token) - trust) / np.float32(seen)
                known[key] = usual if trust > 0.5 else token, trust, seen
    return max((known.get(key, (0, 0))[:2] for key in endings(text, salt)), key=lambda own: own[1])


def recalled(table, text, salt):
    earlier = Earlier(table, hashed(salt)[None])
    return [x.item() for x in recall(earlier, np.int32([[[*[-1] * SIZE, *text][-SIZE:]]]))]


TEXTS = st.lists(st.integers(0, 2), min_size=1, max_size=SIZE)


@given(st.lists(st.tuples(TEXTS, st.sampled_from("ab")), max_size=4), TEXTS)
def test_the_table_equals_a_dictionary_of_endings(answers, text):
    table = new_table()
    for answer, salt in answers:
        table = remember(table, hashed(salt), padded(answer), 1, len(answer))
    for own in (text, *(answer[:-1] or answer for answer, _ in answers)):
        assert recalled(table, own, "a") == pytest.approx(slow_recall(answers, own, "a"))
        assert recalled(table, own, "c") == [0, 0]


def test_a_full_table_forgets_the_old_and_invents_nothing():
    table, texts = new_table(64), np.random.default_rng(0).integers(999, size=(30, SIZE))
    for text in texts:
        table = remember(table, hashed(""), padded(text), 1, SIZE)
    assert recalled(table, texts[-1, :-1], "")[0] == texts[-1, -1]
    assert recalled(table, texts[0, :-1], "") == [0, 0]


def test_replay_refuses_what_it_cannot_measure(target):
    with pytest.raises(specjax.UserError, match="earlier answers"):
        next(replay(target, specjax.load_drafter("suffix", target), [], Decoding()))
