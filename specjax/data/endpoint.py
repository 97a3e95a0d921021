"""The target as an OpenAI-compatible server serves it.

Prompts go to /v1/completions as token ids, so the server's template and tool parser play no part,
and vLLM and SGLang return the ids that they sampled. A server without that route gets messages.
"""

import hashlib
import json
import re
import secrets
import time
import warnings

from specjax.chat.records import Dialogue
from specjax.data import endpoint_dialects as dialects
from specjax.data.endpoint_models import NOT_TAKEN, ListedModel, find_model
from specjax.data.endpoint_reply import Reply
from specjax.data.turns import Turn
from specjax.io.documents import Json
from specjax.io.errors import UserNotice, require
from specjax.io.http import Refused, Server, Transient
from specjax.settings import Decoding, Sampling
from specjax.target.card import ModelCard
from specjax.target.checkpoint import stem

_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
# How SGLang, vLLM and OpenAI say that a prompt and its longest answer pass the context.
_OVERFLOW = re.compile(r"context length (?:is|of) (\d+) tokens.*?requested (?:a total of )?(\d+)")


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


def _valid_salt(salt: str) -> str:
    """vLLM refuses some salts that another engine's log may hold. A digest scopes as well."""
    is_valid = re.fullmatch(r"[^@/\\\0]{1,128}", salt)
    return salt if is_valid else hashlib.sha256(ascii(salt).encode()).hexdigest()


class Endpoint:
    """Checks that `server` has the target, and learns how it must be asked.

    `served_model` is the target's name there, if it is another.
    """

    def __init__(self, server: Server, target: ModelCard, served_model: str | None = None) -> None:
        self.server, self.target = server, target
        self._noticed: set[str] = set()
        listed = find_model(server, target.identity.name, served_model)
        self.dialect = dialects.find_dialect(server, listed.owned_by)
        for name in self._names(listed):
            self.model = name
            self.takes_tokens = self._accepts(_COMPLETIONS, {"prompt": [0]})
            if self.takes_tokens or name == listed.id or self._probe({}):
                break
        if self.dialect is dialects.GATEWAY:
            self.dialect = dialects.narrow_gateway(self._probe)
        self._aliases = {stem(name) for name in (self.model, listed.id, listed.root) if name}
        if self.dialect is dialects.OLLAMA:
            self._probe({})  # Loads the model, whose context it tells only then.
        stated = (listed.context, self.dialect.read_context(server, self.model))
        limits = [limit for limit in stated if isinstance(limit, int) and limit > 0]
        self.context = min([target.context, *limits])

    def _names(self, listed: ListedModel) -> list[str]:
        """The names by which to ask for the model, until the server takes one.

        Under an adapter's listed name SGLang lets the base answer, and echoes that name.
        """
        if not (listed.parent and self.dialect.qualifies_adapters):
            return [listed.id]
        qualified = f"{listed.parent}:{listed.id}"
        return [qualified] if self.dialect is dialects.SGLANG else [qualified, listed.id]

    def _accepts(self, path: str, fields: Json) -> bool:
        try:
            self.server.document(path, {"model": self.model, "max_tokens": 1} | fields)
        except Refused as refusal:
            if refusal.status in NOT_TAKEN:
                return False
            raise
        return True

    def _probe(self, fields: Json) -> bool:
        """Whether the server answers the least request that has `fields`."""
        if self.takes_tokens:
            return self._accepts(_COMPLETIONS, {"prompt": [0]} | fields)
        return self._accepts(_CHAT, {"messages": [{"role": "user", "content": "Hi"}]} | fields)

    def notice(self, doing: str) -> None:
        """Says what the server does that changes a result, once."""
        if doing not in self._noticed:
            self._noticed.add(doing)
            message = f"{self.dialect.title} at {self.server.url} {doing}"
            warnings.warn(message, UserNotice, stacklevel=2)

    def _sampling(self, sampling: Sampling) -> Json:
        fields: Json = {
            "temperature": 0.0 if sampling.greedy else sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            **self.dialect.neutral,
        }
        if not self.dialect.neutral:
            self.notice("takes no min_p or repetition penalty, so any that it has set will apply.")
        if self.dialect.every_token is not None:
            fields["top_k"] = sampling.top_k or self.dialect.every_token
        elif not sampling.greedy:
            self.notice("takes no top_k, so any that it has set applies in place of --top_k.")
        return fields

    def _steering(self, decoding: Decoding) -> Json:
        """The settings that are seldom given, in place of their neutral values."""
        penalties, neutral = decoding.penalties, self.dialect.neutral
        fields: Json = {
            "presence_penalty": penalties.presence_penalty,
            "frequency_penalty": penalties.frequency_penalty,
            "logit_bias": {str(token): bias for token, bias in penalties.biases.items()},
            "stop": list(decoding.stop),
            "min_p": decoding.sampling.min_p,
        }
        if penalties.repetition_penalty != 1:
            name = "repeat_penalty" if "repeat_penalty" in neutral else "repetition_penalty"
            fields[name] = penalties.repetition_penalty
        require(
            bool(neutral) or not (fields["min_p"] or "repetition_penalty" in fields),
            f"The endpoint {self.server.url} takes no --min_p or --repetition_penalty.",
        )
        fields = {name: value for name, value in fields.items() if value}
        if decoding.logprobs is None:
            return fields
        if self.takes_tokens:
            return fields | {"logprobs": decoding.logprobs}
        return fields | {"logprobs": True, "top_logprobs": decoding.logprobs}

    def _caching(self, turn: Turn, uncached: bool) -> Json:
        salt = secrets.token_hex(8) if uncached else turn.settings.cache_salt
        if salt and self.dialect.takes_salt:
            return {"cache_salt": _valid_salt(salt)}
        if salt and not self.dialect.uncached:
            self.notice(
                "cannot be kept from its prefix cache, so repeated prompts seem quicker."
                if uncached
                else "takes no cache_salt, so rows with different salts share its prefix cache."
            )
        return self.dialect.uncached if salt else {}

    def obstacle(self, turn: Turn) -> str | None:
        """Why the server cannot be given this turn's prompt, if it cannot."""
        request = turn.request
        if self.takes_tokens:
            return None
        if request is None or request.raw:
            return "it is token ids or bare text, and the server takes only messages"
        if self.dialect.takes_template_keywords:
            return None
        if request.prefill or not request.generation_prompt:
            return "its answer continues a prefill, and the server takes no continue_final_message"
        return None

    def _token_prompt(self, turn: Turn) -> Json:
        fields = {"prompt": turn.prompt.tolist(), **self.dialect.verbatim}
        if self.dialect.hides_special_tokens:
            fields["preserved_tokens"] = self.target.chat.special_tokens
        return fields

    def _template_fields(self, request: Dialogue) -> Json:
        keywords = dict(request.keywords)
        if self.target.chat.can_think:
            keywords["enable_thinking"] = bool(request.thinking)
        fields: Json = {}
        if "reasoning_effort" in keywords:  # OpenAI's API has a field for this one.
            fields["reasoning_effort"] = keywords.pop("reasoning_effort")
        if request.prefill or not request.generation_prompt:
            fields["add_generation_prompt"] = False
            fields["continue_final_message"] = bool(request.prefill)
        if self.dialect.takes_template_keywords:
            if request.special_tokens is not None:
                fields["add_special_tokens"] = request.special_tokens
            return fields | ({"chat_template_kwargs": keywords} if keywords else {})
        if self.dialect.thinks_by_default and not keywords.pop("enable_thinking", True):
            fields["reasoning_effort"] = "none"
        for keyword in keywords:
            self.notice(f"takes no chat_template_kwargs, so its template does not get {keyword}.")
        return fields

    def _chat_prompt(self, turn: Turn) -> Json:
        request = turn.request
        assert request is not None, "see obstacle"
        messages = [*request, request.prefill] if request.prefill else request
        tools = {"tools": request.tools} if request.tools else {}
        return {
            "messages": [*map(_on_the_wire, messages)],
            **tools,
            **self._template_fields(request),
        }

    def ask(self, turn: Turn, decoding: Decoding, number: int, *, uncached: bool = False) -> Reply:
        """One try at a whole reply. `number` picks the seed; `uncached` shuns the prefix cache."""
        body: Json = {
            "model": self.model,
            "max_tokens": min(decoding.max_new_tokens, self.context - len(turn.prompt)),
            "stream": True,
            "stream_options": {"include_usage": True},
            **self._sampling(decoding.sampling),
            **self._steering(decoding),
            **self._caching(turn, uncached),
            **(self._token_prompt(turn) if self.takes_tokens else self._chat_prompt(turn)),
        }
        if not decoding.sampling.greedy:
            body["seed"] = (decoding.seed * 1_000_003 + number) % 2**31
        try:
            return self._stream(body)
        except Refused as refusal:
            # A router hides what its engines reserve, and a server's template may be longer.
            overflow = _OVERFLOW.search(str(refusal))
            excess = int(overflow[2]) - int(overflow[1]) if overflow else 0
            if not 0 < excess < body["max_tokens"]:
                raise
            return self._stream(body | {"max_tokens": body["max_tokens"] - excess})

    def _stream(self, body: Json) -> Reply:
        reply = Reply(body["max_tokens"])
        start = last_output = time.perf_counter()
        for event in self.server.events(_COMPLETIONS if self.takes_tokens else _CHAT, body):
            now = time.perf_counter()
            try:
                has_output = reply.add(event)
            except (TypeError, AttributeError, ValueError):
                raise Transient(f"sent no completion, but {self.server.quote(event)}") from None
            if has_output:
                reply.first_token_seconds = reply.first_token_seconds or now - start
                last_output = now
            elif now - last_output > self.server.timeout:  # Empty events are keep-alives too.
                raise self.server.stalled()
        reply.seconds = time.perf_counter() - start
        if reply.finish == "aborted":
            raise Transient("cut a stream short, before the answer was finished")
        require(
            not reply.model or stem(reply.model) in self._aliases,
            f"The endpoint {self.server.url} serves another model: a request for "
            f"{self.model} was answered by {self.server.quote(reply.model)}.",
        )
        return reply
