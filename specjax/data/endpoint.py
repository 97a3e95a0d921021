"""The target as an OpenAI-compatible server serves it.

Prompts go to /v1/completions as token ids, so the server's template and tool parser play no part,
and vLLM returns the ids that it sampled. A server without that route gets chat messages.
"""

import dataclasses
import json
import time
from typing import Any, NamedTuple

from specjax.data.turns import Turn
from specjax.io.documents import Json
from specjax.io.errors import UserError, require
from specjax.io.http import Refused, Server, Transient
from specjax.settings import Decoding
from specjax.target.card import ModelCard
from specjax.target.checkpoint import stem

_NO_SUCH_ROUTE = (400, 404, 405, 422, 501)


@dataclasses.dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: dict[int, Json] = dataclasses.field(default_factory=dict)
    token_ids: list[int] = dataclasses.field(default_factory=list)  # If the server gives them.
    count: int = 0  # Of the new tokens, if the server gives it.
    finish_reason: str = ""
    model: str = ""
    first_seconds: float = 0.0  # From the request to the first token.
    seconds: float = 0.0

    def add(self, event: Json) -> None:
        self.model = event.get("model") or self.model
        self.count = (event.get("usage") or {}).get("completion_tokens") or self.count
        for choice in event.get("choices") or ():
            said = choice.get("delta") or choice.get("message") or {}
            self.text += choice.get("text") or said.get("content") or ""
            self.reasoning += said.get("reasoning_content") or said.get("reasoning") or ""
            self.token_ids += map(int, choice.get("token_ids") or ())
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            for place, piece in enumerate(said.get("tool_calls") or ()):
                call = self.calls.setdefault(
                    piece.get("index", place), {"name": "", "arguments": ""}
                )
                for key in call:
                    call[key] += (piece.get("function") or {}).get(key) or ""

    @property
    def message(self) -> Json:
        calls = list(self.calls.values())
        return {
            "role": "assistant",
            "content": self.text,
            "reasoning": self.reasoning,
            "tool_calls": calls,
        }


def _on_the_wire(message: Json) -> Json:
    """The API takes a call's arguments as text."""
    calls = []
    for index, call in enumerate(message.get("tool_calls", ())):
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        calls.append(
            {"id": f"call{index}", **call, "function": call["function"] | {"arguments": text}}
        )
    return message | {"tool_calls": calls} if calls else message


class Served(NamedTuple):
    """A model in the server's list."""

    name: str
    aliases: frozenset[str]
    context: int | None


def _find_model(server: Server, target: ModelCard, name: str | None) -> Served:
    try:
        (listing,) = server.persist(lambda: list(server.events("/v1/models")) or [{}], retries=2)
        cards = {str(card["id"]): card for card in listing["data"]}
    except Refused as refusal:
        if refusal.status not in _NO_SUCH_ROUTE or not name:
            raise
        cards = {name: {}}
    except (KeyError, TypeError):
        raise UserError(f"{server.url}/v1/models lists no models. Check --endpoint.") from None
    ours = stem(target.identity.name)
    matches = [key for key in cards if stem(key) == ours]
    matches += [key for key, card in cards.items() if stem(card.get("root")) == ours]
    chosen = name or next(iter(matches), "")
    require(
        chosen in cards,
        f"The endpoint {server.url} serves another model: {', '.join(cards) or 'none'}, not "
        f"{name or target.identity.name}. If one is the target, name it with --served_model.",
    )
    card = cards[chosen]
    context = (cards.get(card.get("parent"), {}) | {k: v for k, v in card.items() if v}).get(
        "max_model_len"
    )
    names = (chosen, card.get("root") or chosen)
    return Served(
        chosen, frozenset(map(stem, names)), context if isinstance(context, int) else None
    )


class Endpoint:
    def __init__(self, server: Server, target: ModelCard, model: str | None = None) -> None:
        """Checks that the server has the target, and learns which route it takes."""
        self.server, self.target, self.takes_tokens = server, target, True
        self.model = _find_model(server, target, model)
        self.context = min(target.config.context, self.model.context or target.config.context)
        probe = {"model": self.model.name, "prompt": [0], "max_tokens": 1}
        try:
            server.persist(lambda: list(server.events("/v1/completions", probe)))
        except Refused as refusal:
            if refusal.status not in _NO_SUCH_ROUTE:
                raise
            self.takes_tokens = False

    def _request(self, turn: Turn, decoding: Decoding, number: int) -> tuple[str, Json]:
        sampling = decoding.sampling
        body: Json = {
            "model": self.model.name,
            "max_tokens": min(decoding.max_new_tokens, self.context - len(turn.prompt)),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        body |= {} if sampling.greedy else {"seed": (decoding.seed * 1_000_003 + number) % 2**31}
        if self.takes_tokens:
            exact = {"return_token_ids": True, "skip_special_tokens": False}
            exact |= {"spaces_between_special_tokens": False}
            prompt = {"prompt": turn.prompt.tolist(), "top_k": sampling.top_k or -1}
            return "/v1/completions", body | exact | prompt
        if turn.request is None:
            raise UserError(
                f"{turn.where} is token ids, and {self.server.url} takes only messages."
            )
        extras: Json = {"tools": turn.request.tools, "top_k": sampling.top_k}
        if self.target.chat.can_think:
            extras["chat_template_kwargs"] = {"enable_thinking": bool(turn.request.thinking)}
        body |= {key: value for key, value in extras.items() if value}
        return "/v1/chat/completions", body | {"messages": [*map(_on_the_wire, turn.request)]}

    def ask(self, turn: Turn, decoding: Decoding, number: int, **extras: Any) -> Reply:
        """One try at a whole reply."""
        path, body = self._request(turn, decoding, number)
        reply, start = Reply(), time.perf_counter()
        for event in self.server.events(path, body | extras):
            try:
                reply.add(event)
            except (TypeError, AttributeError, ValueError):
                raise Transient(f"sent no completion, but {self.server.quote(event)}") from None
            if not reply.first_seconds and (
                reply.text or reply.token_ids or reply.reasoning or reply.calls
            ):
                reply.first_seconds = time.perf_counter() - start
        reply.seconds = time.perf_counter() - start
        if reply.finish_reason in ("", "abort", "error"):
            raise Transient("cut a stream short, before the answer was finished")
        require(
            not reply.model or stem(reply.model) in self.model.aliases,
            f"The endpoint {self.server.url} serves another model: a request for "
            f"{self.model.name} was answered by {self.server.quote(reply.model)}.",
        )
        return reply
