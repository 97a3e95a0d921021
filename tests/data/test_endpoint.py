"""What each engine is asked, against mocks."""

import dataclasses
import warnings

import numpy as np
import pytest

from benchmarks.gguf_target import write_target as write_gguf
from specjax.chat.records import Dialogue, RequestSettings
from specjax.data.endpoint import Endpoint
from specjax.data.turns import Turn
from specjax.io.errors import UserNotice
from specjax.io.http import Server
from specjax.settings import Decoding, Penalties, Sampling
from specjax.target.card import open_card
from tests import engines, tiny
from tests.servers import CONTEXT, serving
from tests.templates import with_template

HI = [{"role": "user", "content": "Hi"}]
TURN = Turn(np.arange(5), 0, request=Dialogue(HI))


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    return open_card(with_template(tiny.write_target(tmp_path_factory.mktemp("asked") / "tiny")))


def named(card, name):
    return dataclasses.replace(card, identity=dataclasses.replace(card.identity, name=name))


def ask(mock, card, turn=TURN, served_model=None, **decoding):
    """The request that the server answered, and the notices that came with it."""
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always", UserNotice)
        endpoint = Endpoint(Server(mock.url, "NO_KEY"), card, served_model)
        assert endpoint.ask(turn, Decoding(**decoding), 0).text
    return mock.finished[-1], " ".join(str(notice.message) for notice in notices)


@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("target", "served_model", "weights"),
    [
        ("shop", None, "shop"),
        ("mine", "shop", "shop"),
        ("mine", "tiny:shop", "shop"),
        ("tiny", None, "tiny"),
    ],
)
def test_the_adapter_answers_if_it_is_the_target(
    card, engine, routed, target, served_model, weights
):
    with serving(engine=engine, routed=routed, adapter="shop") as mock:
        request, _ = ask(mock, named(card, target), served_model=served_model)
    assert mock.weights(request) == weights


@pytest.mark.parametrize("name", ["tiny.gguf", "/models/Tiny-Q4_K_M.gguf", "org/tiny-GGUF:BF16"])
def test_a_gguf_is_found_by_its_models_name(card, name):
    with serving(engine="llamacpp", model=name) as mock:
        assert ask(mock, card)[0]["model"] == name


@pytest.mark.parametrize(
    ("engine", "context"),
    [("vllm", CONTEXT), ("llamacpp", CONTEXT), ("ollama", CONTEXT), ("sglang", CONTEXT - 45)],
)
def test_the_context_is_what_the_engine_gives_a_request(card, engine, context):
    with serving(engine=engine, reserved=40 * (engine == "sglang")) as mock:
        assert ask(mock, card, max_new_tokens=10_000)[0]["max_tokens"] == context - 5


def test_what_an_engine_behind_a_router_reserves_is_learnt_from_its_refusal(card):
    with serving(engine="sglang", routed=True, reserved=12) as mock:
        assert ask(mock, card, max_new_tokens=10_000)[0]["max_tokens"] == CONTEXT - 5 - 12


VLLM = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
LLAMA_CPP = {"top_k": 0, "min_p": 0, "repeat_penalty": 1, "mirostat": 0}
LLAMA_CPP["samplers"] = ["penalties", "temperature", "top_k", "min_p", "top_p"]


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize(
    ("engine", "neutral"),
    [
        *((engine, VLLM) for engine in ("vllm", "sglang", "gateway")),
        ("llamacpp", LLAMA_CPP),
        ("ollama", {}),
        ("strict", {}),
    ],
)
def test_no_sampling_field_is_left_to_the_server_unless_it_is_named(
    card, engine, neutral, temperature
):
    with serving(engine=engine) as mock:
        request, notices = ask(mock, card, sampling=Sampling(temperature))
    stated = {"temperature": temperature, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
    assert request | stated | neutral == request
    assert ("no min_p or repetition penalty" in notices) == (not neutral)
    assert ("no top_k" in notices) == (not neutral and temperature > 0)


@pytest.mark.parametrize(("thinking", "effort"), [(False, "none"), (True, None)])
def test_ollama_thinks_only_if_the_target_is_to(card, thinking, effort):
    turn = TURN._replace(request=Dialogue(HI, thinking=thinking))
    with serving(engine="ollama") as mock:
        request, notices = ask(mock, card, turn)
    assert request.get("reasoning_effort") == effort and "template" not in notices


def test_llama_cpp_is_told_to_keep_special_tokens(card):
    with serving(engine="llamacpp") as mock:
        assert "</s>" in ask(mock, card)[0]["preserved_tokens"]


@engines.needs_llama_cpp
def test_llama_cpp_applies_min_p_and_penalties(tmp_path):
    """It takes the settings of a sampler that the request does not list, and ignores them."""
    folder = tiny.write_target(tmp_path / "tiny")
    write_gguf(folder, tmp_path / "tiny.gguf", "f32")
    card = open_card(folder)
    with engines.llama_server(["--model", tmp_path / "tiny.gguf"], tmp_path / "log") as url:
        endpoint = Endpoint(Server(url, "NO_KEY"), card)

        def text(**decoding):
            return endpoint.ask(TURN, Decoding(max_new_tokens=32, **decoding), 0).text

        greedy = text()
        assert text(sampling=Sampling(5)) != greedy
        assert text(sampling=Sampling(5, min_p=1)) == greedy
        assert text(penalties=Penalties(presence_penalty=-2)) != greedy


def test_salts_that_vllm_would_refuse_still_keep_requests_apart(card):
    given = ("a/b", "a@b", "a\\b", "a\0b", "a" * 129)
    with serving() as mock:
        turns = (TURN._replace(settings=RequestSettings(cache_salt=salt)) for salt in given)
        sent = {ask(mock, card, turn)[0]["cache_salt"] for turn in turns}
    assert len(sent) == len(given) and all(salt.isalnum() and len(salt) <= 128 for salt in sent)
