"""Has a server write the answers of a corpus."""

import dataclasses
import re
from collections.abc import Iterator

from specjax.chat.messages import read_message
from specjax.data.endpoint import Endpoint, Reply
from specjax.data.turns import Turn, answer_tokens
from specjax.data.writing import Answered, Answerer
from specjax.io.errors import UserError, require
from specjax.io.http import Refused, concurrently
from specjax.io.ledger import RowLedger
from specjax.settings import Decoding

# A refusal that concerns one prompt. Any other would meet the next prompt too, and ends the run.
_OF_THE_PROMPT = re.compile(
    r"context|too long|max_model_len|template|content.filter", re.IGNORECASE
)


def _letters(text: str) -> str:
    return re.sub(r"[^A-Za-z]", "", text)


def reply_tokens(endpoint: Endpoint, turn: Turn, reply: Reply) -> list[int]:
    """The ids that the server sampled or, if it keeps them, those of its text."""
    target = endpoint.target
    if tokens := reply.token_ids:
        known = 0 <= min(tokens) <= max(tokens) < target.config.vocabulary
        spelt = (_letters(target.chat.decode(tokens, special)) for special in (True, False))
        require(
            known
            and (not endpoint.takes_tokens or any(_letters(reply.text)[:20] in s for s in spelt)),
            f"The endpoint {endpoint.server.url} serves another model: its token ids are not "
            f"those of {target.identity.name}. Check --target and --served_model.",
        )
        return tokens
    if endpoint.takes_tokens:
        tokens = target.chat.continuation(
            target.chat.decode(turn.prompt[-16:].tolist(), True), reply.text
        )
    else:
        assert turn.request is not None
        tokens = answer_tokens(target, turn.request, read_message(reply.message))
    has_end = bool(tokens) and tokens[-1] in target.end_tokens
    if reply.finish_reason == "length":
        return tokens[:-1] if has_end else tokens
    return tokens if has_end else [*tokens, *target.turn_end]


def served(endpoint: Endpoint, decoding: Decoding, concurrency: int, ledger: RowLedger) -> Answerer:
    def ask(numbered: tuple[int, Turn]) -> tuple[int, Reply | Refused]:
        number, turn = numbered
        try:
            return number, endpoint.server.persist(lambda: endpoint.ask(turn, decoding, number))
        except Refused as refusal:
            if refusal.status in (400, 413, 422) and _OF_THE_PROMPT.search(str(refusal)):
                return number, refusal
            raise

    def answer(pending: dict[int, Turn]) -> Iterator[Answered]:
        try:
            for number, reply in concurrently(ask, list(pending.items()), concurrency):
                turn = pending[number]
                tokens = [] if isinstance(reply, Refused) else reply_tokens(endpoint, turn, reply)
                if not tokens:
                    ledger.drop(
                        turn.where, reply if isinstance(reply, Refused) else "its answer is empty"
                    )
                yield Answered(number, tokens)
        except UserError as error:
            raise UserError(f"{error} Finished answers are kept: run the command again.") from None

    settings = {"decoding": dataclasses.asdict(decoding), "served_model": endpoint.model.name}
    return Answerer(answer, {"answers": "endpoint", **settings})
