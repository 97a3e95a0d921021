"""Has a server write the answers of a corpus."""

import dataclasses
import datetime
import re
from collections.abc import Iterator

from specjax.chat.messages import read_message
from specjax.data.endpoint import Endpoint
from specjax.data.endpoint_reply import Reply
from specjax.data.turns import Turn, answer_tokens
from specjax.data.writing import Answered, Answerer
from specjax.io.errors import UserError, require
from specjax.io.http import Refused, concurrently
from specjax.io.ledger import RowLedger
from specjax.settings import Decoding

# A refusal that concerns one prompt. Any other would meet the next prompt too, and ends the run.
_OF_THE_PROMPT = re.compile(
    r"context|too long|max_model_len|template|content.(filter|management|policy)", re.IGNORECASE
)


def _letters(text: str) -> str:
    return re.sub(r"[^A-Za-z]", "", text)


def reply_tokens(endpoint: Endpoint, turn: Turn, reply: Reply) -> list[int]:
    """The ids that the server sampled or, if it keeps them, those of its text."""
    target = endpoint.target
    if tokens := reply.token_ids:
        spelt = (_letters(target.chat.decode(tokens, special)) for special in (True, False))
        require(
            target.has_tokens(tokens)
            and (not endpoint.takes_tokens or any(_letters(reply.text)[:20] in s for s in spelt)),
            f"The endpoint {endpoint.server.url} serves another model: its token ids are not "
            f"those of {target.identity.name}. Check --target and --served_model.",
        )
        return tokens
    if endpoint.takes_tokens:
        tokens = target.chat.continuation_of_tokens(turn.prompt.tolist(), reply.text)
    else:
        assert turn.request is not None
        message, ended = read_message(reply.message), reply.finish == "end"
        tokens = answer_tokens(target, turn.request, message, ended=ended)
    has_end = bool(tokens) and tokens[-1] in target.end_tokens
    if reply.finish != "end":
        return tokens[:-1] if has_end else tokens
    if has_end:
        return tokens
    ended_by = [token for token in target.end_tokens if token == reply.stopped_at]
    return [*tokens, *(ended_by or target.turn_end)]


def _check_prompt(endpoint: Endpoint, turn: Turn, reply: Reply) -> None:
    """A server that gets messages renders them itself, and may not render them as we do."""
    if reply.prompt_tokens not in (0, len(turn.prompt)):
        endpoint.notice(
            "counts other prompt tokens than the target's chat template gives, so its answers "
            "are to other prompts than the corpus holds. Check its template and its context."
        )
    if turn.request and not endpoint.takes_tokens:
        chat, of_today = endpoint.target.chat, turn.request.with_messages(turn.request)
        of_today.date = datetime.date.today().isoformat()
        if chat.render(of_today) != chat.render(turn.request):
            endpoint.notice("prints today's date in its prompts, where the corpus has an earlier.")


def _kept_tokens(
    endpoint: Endpoint, turn: Turn, reply: Reply | Refused, ledger: RowLedger
) -> list[int]:
    """What the corpus keeps of a reply. `ledger` hears of all that it does not."""
    if isinstance(reply, Refused):
        ledger.drop(turn.where, reply)
        return []
    if reply.finish == "filtered":  # Text was left out, or may have been.
        reason = endpoint.server.quote(reply.finish_reason)
        ledger.drop(turn.where, f"the server ended its answer for the reason {reason}")
        return []
    _check_prompt(endpoint, turn, reply)
    tokens = reply_tokens(endpoint, turn, reply)
    length = reply.completion_tokens or len(reply.token_ids)
    if not tokens:
        ledger.drop(turn.where, "its answer is empty")
    elif reply.finish != "end" and 0 < length < reply.max_tokens:
        ledger.shorten(turn.where, "the server cut its answer, by a limit or a stop of its own")
    return tokens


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
        askable = []
        for number, turn in pending.items():
            if obstacle := endpoint.obstacle(turn):
                endpoint.notice(f"cannot answer every turn: {obstacle}.")
                ledger.drop(turn.where, obstacle)
                yield Answered(number, [])
            else:
                askable.append((number, turn))
        try:
            for number, reply in concurrently(ask, askable, concurrency):
                yield Answered(number, _kept_tokens(endpoint, pending[number], reply, ledger))
        except UserError as error:
            raise UserError(f"{error} Finished answers are kept: run the command again.") from None

    settings = {"decoding": dataclasses.asdict(decoding), "served_model": endpoint.model}
    return Answerer(answer, {"answers": "endpoint", **settings})
