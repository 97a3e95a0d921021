import functools
import json

import pytest

from specjax.chat import template
from specjax.data.settings import PromptSource
from specjax.data.turns import Renderer
from specjax.io.ledger import RowLedger
from specjax.target.card import open_card
from tests import tiny
from tests.templates import AGENT, with_template

# It also prints a keyword, the documents and the effort.
TEMPLATE = "{{ style }}{{ reasoning_effort }}{{ documents | tojson if documents }}" + AGENT


@pytest.fixture(scope="package")
def card(tmp_path_factory):
    """A model with no weights. Its tokenizer is loaded once, however many logs are read."""
    folder = tmp_path_factory.mktemp("card")
    (folder / "config.json").write_text(json.dumps(tiny.CONFIG | {"max_position_embeddings": 4000}))
    tiny.write_tokenizer(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(template, "load_tokenizer", functools.cache(template.load_tokenizer))
        yield open_card(with_template(folder, TEMPLATE))


@pytest.fixture(scope="package")
def turns_of(card):
    """The turns that `data --answers=logged` makes of prompts, and its ledger."""

    def read(prompts, card=card):
        ledger = RowLedger()
        conversations = PromptSource(prompts).conversations(ledger, keep_answers=True)
        return Renderer(card, ledger, 4000, keep_answers=True).turns(conversations), ledger

    return read
