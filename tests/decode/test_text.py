from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.decode.text import AnswerText, Spelling

WORDS = st.lists(st.sampled_from(["a", "b", " ", "é", "𝄞", "<s>"]), max_size=12).map("".join)


@settings(max_examples=150)
@given(WORDS, st.lists(WORDS.filter(bool), max_size=1), st.integers(0, 3), st.booleans())
def test_text_by_tokens_equals_the_whole_and_takes_nothing_back(target, words, stops, cut, special):
    tokens = target.chat.tokenize(words)
    tokens = tokens[: max(0, len(tokens) - cut)]  # Perhaps within a character.
    whole = target.chat.decode(tokens, special)
    expected = whole.partition(stops[0])[0] if stops else whole
    text = AnswerText(target.chat, stops, Spelling(special, continues=True), [5, 6])
    for token in tokens:
        text.add(token)
        assert expected.startswith(text.settled)
    text.finish()
    assert text.settled == expected
