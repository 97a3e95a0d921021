import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax.io.cells import unpacked, with_messages

MESSAGES = st.lists(st.fixed_dictionaries({"role": st.just("user"), "content": st.text()}))
SPELLINGS = [
    json.dumps,
    repr,
    lambda items: str(np.array(items, object)),
    lambda items: repr(np.array(items, object)),
]


@given(st.lists(st.text()) | st.lists(st.integers()) | MESSAGES, st.sampled_from(SPELLINGS))
def test_a_list_comes_back_from_every_spelling(items, spell):
    assert unpacked(spell(items), strict=True) == items


def test_arrays_and_numpy_numbers_inside_a_list():
    calls = np.array([{"id": np.int64(7)}, {"id": np.str_("b")}], object)
    turns = np.array([{"calls": calls, "ids": np.arange(2, dtype=np.int32), "x": np.nan}], object)
    assert unpacked(str(turns)) == [{"calls": [{"id": 7}, {"id": "b"}], "ids": [0, 1], "x": None}]


@given(MESSAGES.filter(bool), st.sampled_from(SPELLINGS[:3]), st.data())
def test_messages_that_were_cut_are_refused(messages, spell, data):
    text = spell(messages)
    assert with_messages(text) == messages
    with pytest.raises(ValueError, match="cut short"):
        with_messages(text[: data.draw(st.integers(12, len(text) - 1))])


def test_a_list_that_numpy_shortened_is_refused():
    with pytest.raises(ValueError, match="shortened"):
        unpacked(str(np.array(["a"] * 2000)), strict=True)


@pytest.mark.parametrize("text", ["[INST] Hi [/INST]", "[1] and [2]", "[1] [2]", "{name}, hello"])
def test_text_stays_text(text):
    assert unpacked(text, strict=True) == with_messages(text) == text
