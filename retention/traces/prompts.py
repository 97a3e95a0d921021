"""Plain request logs, as `specjax.chat` reads them, hashed into blocks."""

import datetime
import functools
import warnings
from collections.abc import Collection, Iterator

from retention.traces.ids import MASK, MULTIPLIERS, hash_tokens, salt_of
from retention.traces.rows import Row
from specjax.chat import fields
from specjax.chat.answers import read_response
from specjax.chat.reading import NoRequest, read_conversations
from specjax.chat.records import Conversation, Dialogue
from specjax.chat.settings import read_arrival
from specjax.chat.shapes import SHAPES
from specjax.chat.template import Chat
from specjax.io.errors import UserError, UserNotice, require
from specjax.io.ledger import Unusable
from specjax.io.rows import column_name

PROMPT_COLUMNS = tuple(SHAPES)


def unwrapped(row: Row) -> Row:
    """With the fields of the API call that it wraps, and its arrival if a server implies it."""
    flat = fields.unwrapped(row)
    if not flat.keys() & {"response", "out", "startTime"}:
        return flat
    given = fields.Fields(flat)
    try:
        response = read_response(given)
    except ValueError:
        return flat  # It is reported when the row is read.
    is_implied = response.latency or "starttime" in given or read_arrival(given) is None
    arrival = read_arrival(given, response.created, response.latency) if is_implied else None
    return flat if arrival is None else {"arrival_time": arrival} | flat


class Hasher:
    """Gives each request the `hash_ids` of its prompt. Loads a tokenizer only if it meets text."""

    def __init__(
        self, block_size: int, tokenizer: str | None, own_columns: Collection[str] = ()
    ) -> None:
        """The trace itself reads `own_columns`, so they are not named as unread."""
        self._block_size, self._tokenizer = block_size, tokenizer
        self._mentioned = set(map(column_name, own_columns))

    def __call__(self, row: Row) -> Iterator[Row]:
        try:
            conversations = read_conversations(row, "", of_cache=True)
        except NoRequest as reason:
            if self._first_mentions([str(reason)]):
                warnings.warn(f"Rows were left out. The first: {reason}.", UserNotice, 2)
            return
        except Unusable as reason:
            raise ValueError(str(reason)) from None
        flat = unwrapped(row)
        for conversation in conversations:
            if names := self._first_mentions(conversation.unread):
                notice = (
                    f"Fields of the log are not read: {', '.join(names)}. If one changes the "
                    "prompt or the cache's key, the hits are wrong: log token ids or block hashes."
                )
                warnings.warn(notice, UserNotice, stacklevel=2)
            yield flat | {"hash_ids": self._blocks(conversation)}

    def _first_mentions(self, names: Collection[str]) -> list[str]:
        new = [name for name in names if name not in self._mentioned]
        self._mentioned.update(new)
        return new

    def _blocks(self, conversation: Conversation) -> list[int]:
        request = conversation.last_request()
        tokens = self._encode(request) if isinstance(request, Dialogue) else request
        blocks = hash_tokens(tokens, self._block_size)
        if blocks and (scope := conversation.settings.cache_scope):
            # As in vLLM, it enters the first block. The keys are then `block_keys`' for `scope`.
            blocks[0] = (blocks[0] + salt_of(scope) * MULTIPLIERS[0]) & MASK
        return blocks

    def _encode(self, request: Dialogue) -> list[int]:
        chat = self._chat
        require(
            request.raw or chat.has_template,
            f"{self._tokenizer} has no chat template. Give the chat model's --tokenizer.",
        )
        try:
            return chat.encode(request, thinking=None, where="it")
        except UserError as error:  # A fault of this line, which --skip_bad_lines may skip.
            raise ValueError(str(error)) from None

    @functools.cached_property
    def _chat(self) -> Chat:
        if self._tokenizer is None:
            raise UserError("The log holds text. Give --model or --tokenizer to count its tokens.")
        chat = Chat(self._tokenizer.removesuffix("config.json") or ".")
        chat.today = datetime.date.today()  # Midnight during the reading must not end the hits.
        return chat
