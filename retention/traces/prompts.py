"""Plain request logs, as `specjax.chat` reads them, hashed into blocks."""

import collections
import datetime
import functools
import warnings
from collections.abc import Collection, Iterator

from retention.traces.ids import hash_tokens, salted
from retention.traces.rows import Row
from specjax.chat import fields
from specjax.chat.answers import read_response
from specjax.chat.batches import BatchPart, batch_part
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
    """With the fields of the API call that it wraps, and what its response implies."""
    flat = _with_response_facts(fields.unwrapped(row))
    # The other part of a batch will bring the time, or the prompt.
    return {"arrival_time": None, "messages": None} | flat if _awaited_part(row) else flat


def _awaited_part(row: Row) -> BatchPart | None:
    """A batch's request needs its result only for a time."""
    part = batch_part(row)
    is_timed = part == "request" and read_arrival(fields.Fields(fields.unwrapped(row))) is not None
    return None if is_timed else part


def _with_response_facts(flat: Row) -> Row:
    if not flat.keys() & {"response", "out", "result", "startTime"}:
        return flat
    given = fields.Fields(flat)
    try:
        response = read_response(given)
    except ValueError:
        return flat  # It is reported when the row is read.
    if response.model and given.peek("model", "model_name") is None:
        flat = flat | {"model_name" if "model_name" in flat else "model": response.model}
    is_implied = response.latency or "starttime" in given or read_arrival(given) is None
    arrival = read_arrival(given, response.created, response.latency) if is_implied else None
    return flat if arrival is None else {"arrival_time": arrival} | flat


class Hasher:
    """Gives each request the `hash_ids` of its prompt. Loads a tokenizer only if it meets text."""

    ADDED_COLUMNS = ("hash_ids", "input_length")

    def __init__(
        self, block_size: int, tokenizer: str | None, own_columns: Collection[str] = ()
    ) -> None:
        """The trace itself reads `own_columns`, so they are not named as unread."""
        self._block_size, self._tokenizer = block_size, tokenizer
        self._mentioned = set(map(column_name, own_columns))
        # Rows of batches that wait for their other part, by their own part and `custom_id`.
        self._waiting: dict[tuple[str, str], list[Row]] = collections.defaultdict(list)

    @property
    def unjoined(self) -> int:
        """How many rows of batches have not met their other part."""
        return sum(map(len, self._waiting.values()))

    def _joined(self, row: Row, part: BatchPart) -> Row | None:
        label, other = str(row["custom_id"]), "result" if part == "request" else "request"
        if partners := self._waiting.get((other, label)):
            partner = partners.pop(0)
            return partner | row if part == "request" else row | partner
        own = self._waiting[part, label]
        if not any(row is waiting for waiting in own):  # A log's first rows come several times.
            own.append(row)
        return None

    def __call__(self, row: Row) -> Iterator[Row]:
        if part := _awaited_part(row):
            if (joined := self._joined(row, part)) is None:
                return
            row = joined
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
            yield flat | self._hashed(conversation)

    def _first_mentions(self, names: Collection[str]) -> list[str]:
        new = [name for name in names if name not in self._mentioned]
        self._mentioned.update(new)
        return new

    def _hashed(self, conversation: Conversation) -> Row:
        request = conversation.last_request()
        tokens = self._encode(request) if isinstance(request, Dialogue) else request
        counted = conversation.prompt_tokens
        if counted not in (None, len(tokens)) and self._first_mentions(["usage"]):
            notice = (
                f"A response's usage counts {counted} prompt tokens where we find {len(tokens)}. "
                "If the server had another template or tokenizer, hits are wrong: log token ids."
            )
            warnings.warn(notice, UserNotice, stacklevel=2)
        blocks, scope = hash_tokens(tokens, self._block_size), conversation.settings.cache_scope
        ids = salted(blocks, scope, content=True) if scope else blocks
        return dict(zip(self.ADDED_COLUMNS, (ids, len(tokens)), strict=True))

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
