import datetime
import json
import os
import shutil
import subprocess
import sys

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from specjax.chat.reading import read_conversations
from specjax.chat.template import Chat
from specjax.chat.tokenizer import end_token
from specjax.io.errors import UserError
from tests import tiny
from tests.templates import with_template


def test_a_template_prints_the_requests_date_or_one_that_is_held(tmp_path):
    tiny.write_tokenizer(tmp_path)
    chat = Chat(with_template(tmp_path, "{{ strftime_now('%d %b %Y') }}"))
    chat.today = datetime.date(2020, 2, 29)
    rows = [{"timestamp": "2025-07-04T23:30:00-07:00"}, {"created": 10**9}, {"time_s": 5}]
    requests = [read_conversations({"prompt": "a", **row}, "")[0].last_request() for row in rows]
    found = [chat.decode(chat.encode(request)) for request in requests]
    assert found == ["04 Jul 2025", "09 Sep 2001", "29 Feb 2020"]


@pytest.mark.parametrize(
    "template",
    [
        "\n {% if strftime_now is defined %}{{ strftime_now('%a %B %-d, %Y 1%%d') }}{% endif %}",
        "  {% set day = strftime_now('%d') | int %}{{ day - 1 }}/{{ strftime_now('%y-%m')[3:] }}",
        "{% macro head() %}{{ 'On ' + strftime_now(format='%F') }}{% endmacro %}\n{{ head() }}\n",
    ],
)
def test_todays_date_is_printed_as_transformers_prints_it(tmp_path, template):
    tiny.write_tokenizer(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(with_template(tmp_path, template))
    chat, messages = Chat(tmp_path), [{"role": "user", "content": "a"}]
    around_midnight = [tokenizer.apply_chat_template(messages, tokenize=False)]
    found = chat.decode(chat.encode(messages))
    assert found in [*around_midnight, tokenizer.apply_chat_template(messages, tokenize=False)]


def test_one_message_is_a_prompt_and_a_malformed_one_is_the_users_error(card):
    parts = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    assert card.chat.encode(parts) == card.chat.encode([parts]) == card.chat.encode("Hi")
    for wrong in ([{"content": "Hi"}], ["Hi", 5], {"role": "user", "content": 5}, 5):
        with pytest.raises(UserError, match="neither text nor messages"):
            card.chat.encode(wrong)


@pytest.fixture(scope="module")
def byte_fallback(tmp_path_factory):
    """As Llama 2's: id 0 is the letter a, and id 1 + n is the byte n."""
    folder = tmp_path_factory.mktemp("bytes")
    vocabulary = {"a": 0} | {f"<0x{byte:02X}>": 1 + byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    decoders = tokenizers.decoders
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return Chat(folder)


@given(st.lists(st.text("aé海🌊").map(str.encode) | st.binary(max_size=2), max_size=4))
def test_a_cut_or_bad_byte_spoils_only_its_own_character(byte_fallback, pieces):
    data = b"".join(pieces)
    tokens = [0 if byte == ord("a") else 1 + byte for byte in data]
    for end in range(len(data) + 1):
        assert byte_fallback.decode(tokens[:end]) == data[:end].decode(errors="replace")


@pytest.mark.parametrize(
    ("config", "special_map"),
    [
        ({"eos_token": "</s>"}, None),
        ({"eos_token": {"__type": "AddedToken", "content": "<s>"}}, None),
        ({}, {"eos_token": {"content": "</s>"}}),
        ({"eos_token": "</s>", "added_tokens_decoder": {"259": {"content": "</s>"}}}, None),
        ({"eos_token": "z"}, None),
        ({}, None),
    ],
)
def test_the_end_token_is_transformers(tmp_path, config, special_map):
    tiny.write_tokenizer(tmp_path)
    config |= {"tokenizer_class": "PreTrainedTokenizerFast"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    if special_map:
        (tmp_path / "special_tokens_map.json").write_text(json.dumps(special_map))
    assert end_token(tmp_path) == transformers.AutoTokenizer.from_pretrained(tmp_path).eos_token_id


def test_the_end_token_needs_no_heavy_import(tmp_path):
    tiny.write_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    program = (
        "import pathlib, sys; from specjax.chat.tokenizer import end_token;"
        "print(end_token(pathlib.Path(sys.argv[1])), {'transformers', 'jax'} & set(sys.modules))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path], env=environment)
    assert printed.split() == [b"259", b"set()"]


def test_mistrals_own_tokenizer_file_changes_nothing(tmp_path):
    mistral_common = pytest.importorskip("mistral_common")
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG | {"model_type": "mistral"}))
    tiny.write_tokenizer(tmp_path)
    expected = Chat(tmp_path).encode("Hi")
    data = os.path.join(mistral_common.__path__[0], "data")  # noqa: PTH118
    shutil.copy(f"{data}/tekken_240911.json", tmp_path / "tekken.json")
    assert Chat(tmp_path).encode("Hi") == expected
