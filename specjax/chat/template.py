"""Text to tokens and back, with the model's own tokenizer and chat template."""

import contextlib
import functools
import itertools
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from specjax.io import limits
from specjax.io.documents import Json
from specjax.io.errors import UserError, UserNotice, require

Messages = Sequence[Mapping[str, Any]]
TOKENIZER_FILES = ("tokenizer*", "*_tokens*.json", "vocab.json", "merges.txt", "chat_template.*")
_JOINT = 256  # Characters of a prompt's end that an answer is tokenised after.


def has_tokenizer(folder: Path) -> bool:
    return any((folder / n).exists() for n in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def reasoning(message: Mapping[str, Any]) -> str:
    """What the assistant thought before it answered: in a field of its own, or in the text."""
    before, closed, _ = (message.get("content") or "").partition("</think>")
    inline = before.rpartition("<think>")[2] if closed else ""
    return (message.get("reasoning_content") or inline).strip()


class Dialogue(list[Json]):
    """Messages, with the other parts of their request that the chat template reads."""

    def __init__(
        self,
        messages: Iterable[Json],
        tools: list[Json] | None = None,
        thinking: bool | None = None,  # None leaves it to the caller.
    ) -> None:
        super().__init__(messages)
        self.tools, self.thinking = tools, thinking

    def before(self, index: int) -> "Dialogue":
        """The request that message `index` answers. If it reasons, thinking was on."""
        return Dialogue(self[:index], self.tools, bool(reasoning(self[index])) or self.thinking)


class Chat:
    def __init__(self, folder: Path) -> None:
        require(
            has_tokenizer(folder),
            f"{folder} has no tokenizer.json, so it takes token ids but not text. Copy the "
            "model's tokenizer files there.",
        )
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would miss PyTorch.
        from transformers import AutoTokenizer

        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # The Rust tokenizer raises a bare Exception.
            raise UserError(f"The tokenizer in {folder} cannot be loaded: {error}") from None
        if not self._tokenizer.chat_template:
            message = f"{folder} has no chat template, so prompts are continued as plain text."
            warnings.warn(message, UserNotice, stacklevel=2)

    @property
    def can_think(self) -> bool:
        return "enable_thinking" in str(self._tokenizer.chat_template)

    @functools.cached_property
    def _opening(self) -> str:
        """The special token that the template begins with, if it does."""
        with contextlib.suppress(UserError, IndexError):
            first = self._tokenizer.added_tokens_decoder.get(self.encode("x")[0])
            if first and self._tokenizer.chat_template:
                return first.content
        return ""

    def is_rendered(self, text: str) -> bool:
        return bool(self._opening) and text.startswith(self._opening)

    def render(self, request: Dialogue, answer: Json | None = None, where: str = "It") -> str:
        """The template's text up to where the assistant speaks, or with its `answer` as well."""
        messages = [*request, answer] if answer else [*request]
        if not self._tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        try:
            return self._tokenizer.apply_chat_template(
                messages, request.tools, add_generation_prompt=not answer, tokenize=False,
                enable_thinking=bool(request.thinking),
            )  # fmt: skip
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"{where} is rejected by the model's chat template: {error}") from None

    def tokenize(self, text: str, where: str = "It", starts: bool = False) -> list[int]:
        """Text as it stands. If it `starts` a prompt with no template, it gets a start token."""
        most = limits.PROMPT_CHARACTERS
        require(len(text) <= most, f"{where} has over {most} characters. Shorten it.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"{where} is not valid Unicode ({error.reason}).") from None
        marked = starts and not self._tokenizer.chat_template
        return self._tokenizer.encode(text, add_special_tokens=marked, verbose=False)

    def encode(
        self, prompt: str | Messages, thinking: bool = False, where: str = "The prompt"
    ) -> list[int]:
        """The tokens of one user turn, or a conversation, up to where the assistant speaks."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        request = Dialogue(map(dict, messages), thinking=thinking)
        if isinstance(prompt, Dialogue):
            request.tools = prompt.tools
            request.thinking = thinking if prompt.thinking is None else prompt.thinking
        return self.tokenize(self.render(request, where=where), where, starts=True)

    def encode_answer(self, request: Dialogue, answer: Json, where: str = "It") -> list[int]:
        """What the model would emit after `request` to give `answer`, and the template's tail.

        Templates rewrite history: Qwen3's drops earlier reasoning, and Mistral's moves the system
        turn. So an answer is rendered as the last turn, and a prompt never has its answer in it.
        """
        prompt, whole = self.render(request, None, where), self.render(request, answer, where)
        if whole.startswith(prompt):
            return self.continuation(prompt, whole[len(prompt) :], where)
        # The answer then starts where it departs from others.
        tokens = self.tokenize(whole, where)
        others = (self.render(request, {"role": "assistant", "content": c}, where) for c in "Az")
        columns = zip(tokens, *map(self.tokenize, others), strict=False)
        tokens = tokens[len(list(itertools.takewhile(lambda c: len(set(c)) == 1, columns))) :]
        thought = reasoning(answer)
        if thought and prompt.rstrip().endswith("<think>") and thought not in whole:
            # DeepSeek-R1's template opens a thought in the prompt, and never prints one.
            return self.continuation(prompt, f"{thought}\n</think>\n\n", where) + tokens
        return tokens

    def continuation(self, prompt: str, text: str, where: str = "It") -> list[int]:
        """The tokens of `text` after a prompt. Alone, SentencePiece would put a space before it."""
        end = prompt[-_JOINT:]
        before, joined = self.tokenize(end, where), self.tokenize(end + text, where)
        return joined[len(before) :] if joined[: len(before)] == before else self.tokenize(text)

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return self._tokenizer.decode(
            list(tokens), skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )
