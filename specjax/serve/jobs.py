"""From a call's body to the scheduler's requests."""

import dataclasses
import secrets
import time
from collections.abc import Sequence

from specjax.chat.reading import read_conversations
from specjax.chat.records import Dialogue
from specjax.decode.requests import Request
from specjax.decode.text import Spelling
from specjax.io.documents import Json, read_json
from specjax.io.errors import UserError
from specjax.io.ledger import Unusable
from specjax.serve.errors import ApiError, refuse_unless
from specjax.serve.grammars import matcher_for
from specjax.serve.markup import THINK, Markup
from specjax.serve.protocol import Body, ChatBody, CompletionBody
from specjax.serve.vocabulary import Vocabulary
from specjax.settings import Decoding, Penalties, Sampling
from specjax.target.card import ModelCard

# As in vLLM: OpenAI's defaults, but where the model's generation_config.json has its own.
_DEFAULTS: Json = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
_COMPLETION_TOKENS = 16  # OpenAI's limit for a completion that states none.
_PROMPT_FIELDS = (
    *("messages", "tools", "chat_template_kwargs", "reasoning_effort"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
)


@dataclasses.dataclass(frozen=True)
class Job:
    document: Json  # The body, as it came.
    body: Body
    requests: list[Request]  # `body.n` for each prompt.
    markup: Markup | None  # None for a completion, which is bare text.
    arrival: float  # Unix time.


def model_defaults(target: ModelCard) -> Json:
    homes = [target.folder, *([target.lora.folder] if target.lora else [])]
    stated: Json = {}
    for path in (home / "generation_config.json" for home in homes):
        stated |= read_json(path) if path.exists() else {}
    names = (*_DEFAULTS, "max_new_tokens")
    return _DEFAULTS | {name: stated[name] for name in names if stated.get(name) is not None}


def _dialogue(document: Json) -> Dialogue:
    """By the reader of logs, so that a logged request gives the tokens that it gave here."""
    fields = {name: document[name] for name in _PROMPT_FIELDS if name in document}
    # `parsed` is the openai package's own copy of an answer's JSON.
    fields["messages"] = [message | {"parsed": None} for message in fields["messages"]]
    (conversation,) = read_conversations({"request": fields}, "The request", of_cache=True)
    if name := next(iter(conversation.unread), None):
        raise ApiError(f"{name} is not supported.", name, code="unsupported_parameter")
    dialogue = conversation.last_request()
    assert isinstance(dialogue, Dialogue)
    return dialogue


class JobReader:
    def __init__(
        self, target: ModelCard, names: Sequence[str], context: int, most_answers: int
    ) -> None:
        """`names` are those that a call may give the model. The first is the one that is listed."""
        self.target, self.names, self.context = target, names, context
        self.defaults, self._most_answers = model_defaults(target), most_answers
        self.decoding(Body(), [0])  # A model's own defaults may be out of range too.
        self.vocabulary = Vocabulary(target)
        target.chat.encode("Hi")  # The template is compiled at first use.

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            message = f"The model {name!r:.200} does not exist. This server has {self.names[0]}."
            raise ApiError(message, "model", 404, "model_not_found")

    def chat(self, document: Json) -> Job:
        arrival, body = time.time(), ChatBody.read(document)
        self.check_model(body.model)
        chat = self.target.chat
        try:
            dialogue = _dialogue(document)
            prompt = chat.encode(dialogue, thinking=None)
        except (ValueError, TypeError, Unusable) as problem:
            raise ApiError(f"messages: {str(problem).rstrip('.')}.", "messages") from None
        for keyword in sorted(dialogue.keywords.keys() - {"reasoning_effort"}):
            param = f"chat_template_kwargs.{keyword:.200}"
            refuse_unless(chat.reads(keyword), param, f"The chat template does not read {param}.")
        if body.tools and body.tool_choice != "none":
            bare = dialogue.with_messages(dialogue)
            bare.tools = None
            refuse_unless(
                chat.render(bare) != chat.render(dialogue),
                "tools",
                f"The chat template of {self.names[0]} does not show tools to the model.",
            )
        functions = {tool.function.name: tool.function.parameters or {} for tool in body.tools}
        ending = chat.decode(prompt[-8:], special=True).rstrip()
        markup = Markup(
            opens_thought=ending.endswith(THINK),
            functions={} if body.tool_choice == "none" else functions,
            one_call=not body.parallel_tool_calls,
        )
        requests = self._requests(body, [prompt], "messages", ending)
        return Job(document, body, requests, markup, arrival)

    def completion(self, document: Json) -> Job:
        arrival, body = time.time(), CompletionBody.read(document)
        self.check_model(body.model)
        self._check_size(body, len(body.prompt))
        special = body.add_special_tokens is not False
        try:
            prompts = [
                self.target.chat.tokenize(own, "prompt", special) if isinstance(own, str) else own
                for own in body.prompt
            ]
        except UserError as error:
            raise ApiError(str(error), "prompt") from None
        return Job(document, body, self._requests(body, prompts, "prompt"), None, arrival)

    def _check_size(self, body: Body, prompts: int) -> None:
        refuse_unless(
            body.n * prompts <= self._most_answers,
            "n",
            f"The call asks for {body.n * prompts} answers, n for each prompt, and this server "
            f"holds {self._most_answers} at a time.",
        )

    def _check_tokens(self, tokens: Sequence[int], param: str) -> None:
        size = self.target.config.vocabulary
        refuse_unless(
            all(0 <= token < size for token in tokens),
            param,
            f"{param} has a token id outside the vocabulary, 0 to {size - 1}.",
        )

    def _check_length(self, body: Body, prompt: Sequence[int], param: str) -> None:
        refuse_unless(prompt, param, f"{param} is empty.")
        answer = body.max_completion_tokens or body.max_tokens or 1
        if len(prompt) + answer > self.context:
            message = (
                f"This model's maximum context length is {self.context} tokens. However, you "
                f"requested {len(prompt) + answer} tokens ({len(prompt)} in the {param}, {answer} "
                f"in the completion). Shorten the {param}, or lower max_tokens."
            )
            raise ApiError(message, param, code="context_length_exceeded")

    def decoding(self, body: Body, prompt: Sequence[int]) -> Decoding:
        given = self.defaults | body.model_dump(include=set(_DEFAULTS), exclude_none=True)
        usual = _COMPLETION_TOKENS if isinstance(body, CompletionBody) else self.context
        longest = (
            body.max_completion_tokens or body.max_tokens or given.get("max_new_tokens", usual)
        )
        return Decoding(
            min(longest, self.context - len(prompt)),
            Sampling(
                given["temperature"], max(given["top_k"], 0), given["top_p"], min_p=given["min_p"]
            ),
            seed=secrets.randbits(32) if body.seed is None else body.seed % 2**32,
            stop=tuple(body.stop),
            penalties=Penalties(
                given["repetition_penalty"],
                body.presence_penalty or 0.0,
                body.frequency_penalty or 0.0,
                (body.logit_bias,),
            ),
            logprobs=body.alternatives,
        )

    def _requests(
        self, body: Body, prompts: Sequence[Sequence[int]], param: str, ending: str = ""
    ) -> list[Request]:
        self._check_size(body, len(prompts))
        self._check_tokens(body.stop_token_ids, "stop_token_ids")
        self._check_tokens([*map(int, body.logit_bias)], "logit_bias")
        if body.alternatives is not None:
            self.vocabulary.tokenizer("logprobs")
        ends = (*(() if body.ignore_eos else self.target.end_tokens), *body.stop_token_ids)
        spelling = Spelling(not body.skip_special_tokens, isinstance(body, CompletionBody))
        grammar, requests = matcher_for(body, ending, self.vocabulary), []
        for prompt in prompts:
            self._check_length(body, prompt, param)
            self._check_tokens(prompt, param)
            decoding = self.decoding(body, prompt)
            requests += [
                Request(n, prompt, decoding, ends, spelling, body.cache_salt, grammar)
                for n in range(body.n)
            ]
        return requests
