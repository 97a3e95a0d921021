"""A server's answer to one request, gathered from the events of its stream."""

import dataclasses

from specjax.chat.answers import finish_of
from specjax.chat.records import Finish
from specjax.io.documents import Json


@dataclasses.dataclass
class Reply:
    max_tokens: int  # What the request allowed.
    text: str = ""
    reasoning: str = ""
    calls: dict[int, Json] = dataclasses.field(default_factory=dict)
    token_ids: list[int] = dataclasses.field(default_factory=list)  # If the server gives them.
    # The server's own counts, or 0 if it gives none.
    completion_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    finish_reason: str = ""
    stopped_at: int | str | None = None  # The token or the stop string, if the server tells.
    model: str = ""
    first_token_seconds: float = 0.0
    seconds: float = 0.0

    def add(self, event: Json) -> bool:
        """Takes in an event, and says whether it held any of the answer."""
        self.model = event.get("model") or self.model
        usage = event.get("usage") or {}
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        self.completion_tokens = int(usage.get("completion_tokens") or self.completion_tokens)
        self.prompt_tokens = int(usage.get("prompt_tokens") or self.prompt_tokens)
        self.cached_tokens = int(cached or self.cached_tokens)
        has_output = False
        for choice in event.get("choices") or ():
            has_output |= self._add_choice(choice)
        return has_output

    def _add_choice(self, choice: Json) -> bool:
        said = choice.get("delta") or choice.get("message") or {}
        text = choice.get("text") or said.get("content") or ""
        reasoning = said.get("reasoning_content") or said.get("reasoning") or ""
        token_ids, pieces = choice.get("token_ids") or (), said.get("tool_calls") or ()
        self.text += text
        self.reasoning += reasoning
        self.token_ids += map(int, token_ids)
        for place, piece in enumerate(pieces):
            call = self.calls.setdefault(piece.get("index", place), {"name": "", "arguments": ""})
            for key in call:
                call[key] += (piece.get("function") or {}).get(key) or ""
        if said.get("refusal"):
            self.finish_reason = "refusal"
        if choice.get("finish_reason") and self.finish_reason != "refusal":
            self.finish_reason = str(choice["finish_reason"])
            self.stopped_at = choice.get("stop_reason", choice.get("matched_stop"))
        return bool(text or reasoning or token_ids or pieces)

    @property
    def finish(self) -> Finish:
        """A stream that ends with no reason was cut short."""
        return finish_of(self.finish_reason or "abort", isinstance(self.stopped_at, str))

    @property
    def message(self) -> Json:
        return {
            "role": "assistant",
            "content": self.text,
            "reasoning": self.reasoning,
            "tool_calls": list(self.calls.values()),
        }
