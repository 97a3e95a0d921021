"""What a prefix cache would hold, who is held out, and how time is shared."""

import hypothesis
import hypothesis.strategies as st
import numpy as np

from specjax.autotune import pace, traffic
from specjax.chat.records import RequestSettings
from specjax.data.turns import Turn

BLOCK, END = traffic.BLOCK, 9


def turn(tokens, salt=None, group=0):
    return Turn(np.array(tokens, np.int32), group, settings=RequestSettings(cache_salt=salt))


def slow_cached(turns):
    for index, own in enumerate(turns):
        earlier = [other.prompt for other in turns[:index] if other.settings == own.settings]
        yield max(
            end
            for end in range(0, len(own.prompt), BLOCK)
            if not end
            or any(other[:end].tolist() == own.prompt[:end].tolist() for other in earlier)
        )


runs = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 2 * BLOCK)), min_size=1, max_size=4)


@hypothesis.given(st.lists(st.tuples(runs, st.sampled_from([None, "a"])), max_size=8))
def test_the_cache_holds_the_whole_blocks_that_an_earlier_request_of_the_salt_had(requests):
    turns = [turn([token for token, n in own for _ in range(n)], salt) for own, salt in requests]
    assert traffic.cached_tokens(turns, [END]).tolist() == list(slow_cached(turns))


def test_the_next_turn_finds_the_last_answer_cached_too():
    first, answer, question = [1] * 20, [2] * 30 + [END], [3] * 40
    turns = [turn(first), turn(first + answer + question), turn([*first[:-1], 4, *answer, 3])]
    assert traffic.cached_tokens(turns, [END]).tolist() == [0, 48, 16]


@hypothesis.given(st.lists(st.integers(0, 60)), st.lists(st.integers(0, 60)))
def test_no_conversation_is_trained_on_in_one_log_and_held_out_in_another(old, new):
    before, after = (traffic.split([turn([1], group=g) for g in log]) for log in (old, old + new))
    trained = {own.group for own in before.training + after.training}
    tested = [own.group for own in after.test]
    assert not trained & {*tested} and trained | {*tested} == {*old, *new}
    assert len(tested) == len({*tested})


@hypothesis.given(st.floats(0.05, 3), st.floats(0.05, 10), st.floats(1, 50), st.integers(32, 10**5))
def test_an_allotment_fits_its_time_and_uses_it_unless_the_log_runs_out(answer, step, spare, log):
    own = pace.Pace(request=answer, answer=answer, step=step, start=15, batch_size=4)
    seconds = spare * pace.least_seconds(own)
    share = pace.allot(seconds, own, log)
    assert share.answers <= log and share.steps >= pace.FEWEST_STEPS
    assert share.seconds <= seconds + step
    assert share.answers == log or share.seconds > seconds - step - answer
