import copy
import dataclasses

import numpy as np
import pytest

import specjax
from specjax.checks.ties import first_difference
from specjax.drafters.lookup import Lookup
from specjax.drafters.model import ModelDrafter
from specjax.drafters.tree import Tree
from tests import tiny

PROMPTS = [np.random.default_rng(n).integers(9, size=n).tolist() for n in (1, 5, 128, 17, 300, 40)]


def drafters(target):
    block = tiny.block_drafter(target, np.arange(0, 260, 2), context="mixture", shifted=True)
    return {
        "none": None,
        "ngram": Lookup(),
        "both": Lookup(block),
        "tree": Tree(Lookup(tiny.drafter(target, tiny.eagle(target))), 3),
        "model": ModelDrafter(target.decoder, 260),
    }


def knowing(prompt, answer, wrong=()):
    """A drafter that knows the answer, but for the tokens at the `wrong` places."""
    text = [*prompt, *((token + (i in wrong)) % 260 for i, token in enumerate(answer))]
    return tiny.Scripted(20 * np.eye(260)[text])


@pytest.fixture(scope="module")
def expected(xla_target):
    return [tiny.slow_greedy(xla_target, prompt, 30) for prompt in PROMPTS]


@pytest.mark.parametrize("name", ["none", "ngram", "both", "tree", "model"])
@pytest.mark.parametrize("path", ["target", "xla_target"])
def test_greedy_answers_equal_uncached_decoding(request, expected, path, name):
    target = request.getfixturevalue(path)
    answers = specjax.generate_many(
        target, drafters(target)[name], PROMPTS, max_new_tokens=30, concurrency=4, min_confidence=0
    )
    assert [answer.token_ids for answer in answers] == expected
    if name == "model":  # It is the target, so with its cache right, every round is whole.
        assert all(set(answer.round_lengths[:-1]) <= {5} for answer in answers)


@pytest.mark.parametrize("path", ["target", "xla_target"])
def test_a_tree_is_followed_through_second_choices(request, expected, path):
    """Every other right token is only the runner-up, so the cache has to be compacted."""
    target, prompt, text = request.getfixturevalue(path), PROMPTS[1], expected[1]
    right = np.eye(260)[[*prompt, *text]]
    decoy = np.roll(right, 1, axis=1) * (np.arange(len(right)) % 2)[:, None]
    drafter = tiny.Scripted(20 * right + 20.2 * decoy)
    settings = {"max_new_tokens": 29, "min_confidence": 0}
    answer = specjax.generate(target, Tree(drafter), prompt, budget=12, **settings)
    assert answer.token_ids == text[:29]
    assert answer.round_lengths[:6] == [4] * 6


def test_rounds_end_where_drafts_are_wrong(target, expected):
    drafter = knowing(PROMPTS[1], expected[1], wrong={2, 3, 10})
    answer = specjax.generate(target, drafter, PROMPTS[1], max_new_tokens=16)
    assert answer.token_ids == expected[1][:16]
    assert answer.round_lengths == [2, 1, 4, 3, 4, 1]
    assert answer.acceptance_length == 2.5


@pytest.mark.parametrize("stop", range(6))
def test_every_stop_crossed_with_every_cap(target, expected, stop):
    """The end token in each slot of a block, with the cap before, on and after it.

    github.com/huggingface/transformers/issues/47912 ran past it, github.com/sgl-project/sglang/
    issues/31599 leaked tokens at the cap, and github.com/vllm-project/vllm/issues/56101 counted
    tokens that it never sent.
    """
    prompt, text = next(
        (p, t) for p, t in zip(PROMPTS, expected, strict=True) if len(set(t[:6])) == 6
    )
    ending = dataclasses.replace(target, end_tokens=(text[stop],))
    for cap in range(1, 9):
        answer = specjax.generate(ending, knowing(prompt, text), prompt, max_new_tokens=cap)
        size = min(stop + 1, cap)
        assert answer.token_ids == text[:size]
        assert answer.finish_reason == ("stop" if stop < cap else "length")
        assert answer.round_lengths == [min(4, size - done) for done in range(1, size, 4)]


def test_sampled_answers_depend_on_the_seed_but_not_on_neighbours(target):
    def sample(concurrency, seed=0):
        return specjax.generate_many(
            target, drafters(target)["both"], [*PROMPTS, PROMPTS[0]], concurrency=concurrency,
            max_new_tokens=20, temperature=1, draft_temperature=1, seed=seed,
        )  # fmt: skip

    alone = sample(1)
    assert alone == sample(3)
    assert alone[0] != alone[-1]
    assert alone != sample(1, seed=1)


def test_in_bf16_answers_part_only_at_ties(target_folder, target, expected):
    """github.com/ml-explore/mlx-lm/issues/1470. In float32, the first test demands equality."""
    coarse = specjax.load_target(target_folder, "bfloat16")
    answers = specjax.generate_many(coarse, drafters(coarse)["both"], PROMPTS, max_new_tokens=30)
    margins = [
        first_difference(target, prompt, answer.token_ids, exact)[1]
        for prompt, answer, exact in zip(PROMPTS, answers, expected, strict=True)
        if answer.token_ids != exact
    ]
    assert margins and max(margins) < 0.15
    fault = [expected[1][0], (expected[1][1] + 1) % 260]
    assert first_difference(target, PROMPTS[1], expected[1], fault)[1] > 1


def test_an_answer_ends_with_the_context(target):
    answer = specjax.generate(target, Lookup(), [5] * 397, max_new_tokens=50)
    assert (len(answer.token_ids), answer.finish_reason) == (3, "length")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([5] * 400, "400 tokens, but the context"),
        ([], "empty"),
        (" ", "empty"),
        ([260], "vocabulary"),
    ],
)
def test_bad_prompts_are_refused(target, prompt, message):
    with pytest.raises(specjax.UserError, match=message):
        specjax.generate(target, None, prompt)


def test_python_callers_may_pass_what_they_have(target, target_folder):
    def tokens(drafter="ngram", prompt=(5, 6, 5), **settings):
        return specjax.generate(
            target, drafter, prompt, **{"max_new_tokens": 9} | settings
        ).token_ids

    expected = tokens(Lookup(), [5, 6, 5])
    assert tokens(prompt=np.uint8([5, 6, 5]), max_new_tokens=np.int64(9)) == expected
    assert (
        tokens(prompt=iter(np.int64([5, 6, 5])), budget=np.array(8), seed=np.uint8(1)) == expected
    )
    message = {"role": "user", "content": "Hi"}
    assert tokens(prompt=message) == tokens(prompt=iter([message])) == tokens(prompt="Hi")
    for prompts in ("Hi", message, (text for text in ["Hi"]), np.array(["Hi"])):
        (answer,) = specjax.generate_many(target, "ngram", prompts, max_new_tokens=9)
        assert answer.token_ids == tokens(prompt="Hi")
    assert (
        specjax.generate(target_folder, "ngram", [5, 6, 5], max_new_tokens=9).token_ids == expected
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_tokens": 5}, "no keyword max_tokens. Did you mean max_new_tokens"),
        ({"temperature": "warm"}, "temperature is 'warm', but must be a number"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"max_new_tokens": 2.5}, "whole number"),
        ({"budget": "many"}, "budget is 'many'"),
        ({"on_text": "stdout"}, "on_text is 'stdout', but must be a function"),
        ({"num_speculative_tokens": 3}, "Use budget, which is one more"),
        ({"prompt": None}, "must be a text"),
        ({"prompt": [1.5, 2]}, "must be a text"),
        ({"prompt": ["Hi", "there"]}, "must be a text"),
        ({"drafter": 3}, "drafter"),
        ({"target": None}, "target is None"),
    ],
)
def test_a_wrong_value_or_keyword_is_named(target, arguments, message):
    with pytest.raises(specjax.UserError, match=message):
        specjax.generate(**{"target": target, "drafter": None, "prompt": [1]} | arguments)


def test_a_conversation_is_one_prompt_but_users_turns_are_many(target):
    roles = ("user", "assistant", "user")
    talk = [{"role": role, "content": "Hi"} for role in roles]
    assert specjax.generate_many(target, None, talk, max_new_tokens=9) == [
        specjax.generate(target, None, talk, max_new_tokens=9)
    ]
    assert len(specjax.generate_many(target, None, talk[::2], max_new_tokens=9)) == 2


def test_a_copy_of_an_answer_holds_its_text_and_no_target(target):
    answer = specjax.generate(target, None, "Hi", max_new_tokens=9, on_text=None)
    twin = copy.deepcopy(answer)
    assert twin == answer and twin.text == answer.text
    assert {type(value) for value in vars(twin).values()} == {list, str, int, type(None)}


def test_loaders_name_an_unknown_keyword(target_folder):
    with pytest.raises(specjax.UserError, match=r"torch_dtype.*Use dtype"):
        specjax.load_target(target_folder, torch_dtype="float32")


def test_streamed_pieces_make_the_text(target):
    pieces = []  # Random bytes, so that characters are split between tokens.
    answer = specjax.generate(
        target, None, "Héllo", max_new_tokens=80, temperature=2, on_text=pieces.append
    )
    assert len(pieces) > 5
    assert "".join(pieces) == answer.text


def test_a_budget_beyond_the_drafters_is_lowered(target):
    with pytest.warns(specjax.UserNotice, match="budget of 4"):
        proposal = specjax.first_proposal(target, tiny.block_drafter(target), [1, 2, 3], budget=9)
    assert proposal.tokens.shape == (3,)
