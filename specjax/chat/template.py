"""Text to tokens and back, with the model's own tokenizer and chat template."""

import contextlib
import datetime
import functools
import itertools
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from specjax.chat.dates import dated_template
from specjax.chat.messages import MessageReader, is_message
from specjax.chat.records import Dialogue, reasoning
from specjax.chat.tokenizer import has_tokenizer, load_tokenizer
from specjax.io import limits
from specjax.io.documents import Json
from specjax.io.errors import UserError, UserNotice, require
from specjax.io.ledger import Unusable

__all__ = ["Chat", "Messages", "has_tokenizer"]

Messages = Sequence[Mapping[str, Any]]
_SAID = ("content", "tool_calls", "reasoning_content")
_JOINT_CHARACTERS, _JOINT_TOKENS = 256, 16  # Of a prompt's end: an answer is tokenised after it.
_CUT = "\U0010fffdcut\U0010fffd"  # Marks, through a template, where an answer stopped.


def _read(given: Json) -> list[Json]:
    messages = MessageReader().messages([given])
    is_empty = not any(value for m in messages for key, value in m.items() if key in _SAID)
    if is_empty and is_message(given) and (messages[0]["role"] == "user" or "content" not in given):
        raise ValueError(f"a message has no content (its keys are {', '.join(map(str, given))})")
    return messages


def _with_cut_call(answer: Json, ended: bool) -> tuple[Json, str] | None:
    """If its last call is unfinished: the answer with a mark for the arguments, and their text."""
    *whole, call = answer.get("tool_calls") or [{"function": {"arguments": None}}]
    arguments = call["function"]["arguments"]
    is_open = isinstance(arguments, str) and (not ended or arguments.lstrip().startswith("{"))
    if not (is_open or (arguments == {} and not ended)):
        return None
    marked = call | {"function": call["function"] | {"arguments": _CUT}}
    return answer | {"tool_calls": [*whole, marked]}, arguments or ""


def _as_dialogue(prompt: str | Mapping[str, Any] | Messages, where: str) -> Dialogue:
    if isinstance(prompt, Dialogue):
        return prompt.with_messages(prompt)
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages: list[Json] = []
    try:
        for turn in [turns] if isinstance(turns, Mapping) else turns:
            given = dict(turn) if isinstance(turn, Mapping) else {}
            # What a template takes as it is stays so, with any role and keys of its own.
            is_plain = all(isinstance(given.get(key), str) for key in ("role", "content"))
            messages += [given] if is_plain else _read(given)
    except (ValueError, TypeError, Unusable) as problem:
        raise UserError(f"{where} is neither text nor messages: {problem}.") from None
    return Dialogue(messages)


class Chat:
    def __init__(self, source: Path | str) -> None:
        """`source` is a folder or, as a string, also a hub id."""
        self._source, self._tokenizer = source, load_tokenizer(source)
        self._notices: set[str] = set()
        self._today: datetime.date | None = None

    @property
    def today(self) -> datetime.date:
        """What a template prints for a request with no date of its own. Set it to hold it still."""
        return self._today or datetime.date.today()

    @today.setter
    def today(self, date: datetime.date) -> None:
        self._today = date

    @property
    def has_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @property
    def can_think(self) -> bool:
        return self.reads("enable_thinking")

    def reads(self, keyword: str) -> bool:
        return keyword in str(self._tokenizer.chat_template)

    @functools.cached_property
    def special_tokens(self) -> list[str]:
        added = self._tokenizer.added_tokens_decoder.values()
        return [token.content for token in added if token.special]

    @functools.cached_property
    def _opening(self) -> str:
        """The special token that the template begins with, if it does."""
        with contextlib.suppress(UserError, IndexError):
            first = self._tokenizer.added_tokens_decoder.get(self.encode("x")[0])
            if first and self.has_template:
                return first.content
        return ""

    def _notice(self, fact: str) -> None:
        if fact not in self._notices:
            self._notices.add(fact)
            warnings.warn(f"{self._source} {fact}.", UserNotice, stacklevel=3)

    def tokenizer_json(self) -> str:
        return self._tokenizer.backend_tokenizer.to_str()

    def is_rendered(self, text: str) -> bool:
        return bool(self._opening) and text.startswith(self._opening)

    def render(self, request: Dialogue, answer: Json | None = None, where: str = "It") -> str:
        """The template's text up to where the assistant speaks, or with its `answer` as well."""
        last = answer or request.prefill
        if answer and request.prefill:
            last = request.prefill | answer
            last["content"] = request.prefill["content"] + answer["content"]
        messages = [*request, last] if last else [*request]
        if request.raw:
            return "".join(message["content"] for message in messages)
        if not self.has_template:
            self._notice("has no chat template, so prompts are continued as plain text")
            return "\n\n".join(message["content"] for message in messages)
        date = request.date or self.today.isoformat()
        switch = {} if request.thinking is None else {"enable_thinking": request.thinking}
        try:
            template = self._tokenizer.get_chat_template(tools=request.tools)
            return self._tokenizer.apply_chat_template(
                messages,
                request.tools,
                add_generation_prompt=not last and request.generation_prompt,
                continue_final_message=bool(last and not answer),
                tokenize=False,
                **request.keywords | switch | dated_template(template, date),
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"{where} is rejected by the model's chat template: {error}") from None

    def tokenize(self, text: str, where: str = "It", special: bool = False) -> list[int]:
        """Text as it stands or, with `special`, after the start token if the model has one."""
        most = limits.PROMPT_CHARACTERS
        require(len(text) <= most, f"{where} has over {most} characters. Shorten it.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"{where} is not valid Unicode ({error.reason}).") from None
        return self._tokenizer.encode(text, add_special_tokens=special, verbose=False)

    def encode(
        self,
        prompt: str | Mapping[str, Any] | Messages,
        thinking: bool | None = False,
        where: str = "The prompt",
    ) -> list[int]:
        """The tokens of a user turn, a message or a conversation, up to where the assistant speaks.

        `thinking` holds unless the request itself says. None leaves it to the template.
        """
        request = _as_dialogue(prompt, where)
        if thinking and not self.can_think:
            self._notice("has no enable_thinking in its chat template, so --thinking has no effect")
        request.thinking = thinking if request.thinking is None else request.thinking
        special = request.special_tokens
        if special is None:  # A template prints the start token itself.
            special = request.raw or not self.has_template
        return self.tokenize(self.render(request, where=where), where, special)

    def encode_answer(
        self, request: Dialogue, answer: Json, where: str = "It", *, ended: bool = True
    ) -> list[int]:
        """What the model would emit after `request` to give `answer`.

        If it `ended`, the template's tail follows. Templates rewrite history: Qwen3's drops earlier
        reasoning, and Mistral's moves the system turn. So an answer is rendered as the last turn,
        and a prompt never has its answer in it.
        """
        prompt, content = self.render(request, None, where), answer["content"]
        thought, has_calls = reasoning(answer), "tool_calls" in answer
        opens_a_thought = prompt.rstrip().endswith("<think>")
        if not (request.raw or request.generation_prompt):  # The model wrote its own header.
            return self.continuation(prompt, content, where)
        if not (ended or has_calls):
            if content.lstrip().startswith("<think>") and "</think>" not in content:
                text = re.sub(r"^\s*<think>\n?", "", content) if opens_a_thought else content
                return self.continuation(prompt, text, where)
            field = "content" if content or not thought else "reasoning_content"
            answer = answer | {field: answer[field] + _CUT}
            if field != "content" and _CUT not in self.render(request, answer, where):
                return self.continuation(prompt, thought, where) if opens_a_thought else []
        if cut_call := _with_cut_call(answer, ended):
            marked, arguments = cut_call
            whole, mark, after = self.render(request, marked, where).partition(_CUT)
            if not mark:
                return []
            # A template may quote the mark, as it would any text.
            whole = (whole.removesuffix('"') if after.startswith('"') else whole) + arguments
        else:
            whole = self.render(request, answer, where).partition(_CUT)[0]
        if whole.startswith(prompt):
            return self.continuation(prompt, whole[len(prompt) :], where)
        others = [self.render(request, {"role": "assistant", "content": c}, where) for c in "Az"]
        tokens = self._departure(prompt, whole, others, where)
        if thought and opens_a_thought and thought not in whole:
            # DeepSeek-R1's template opens a thought in the prompt, and never prints one.
            return self.continuation(prompt, f"{thought}\n</think>\n\n", where) + tokens
        return tokens

    def _departure(self, prompt: str, whole: str, others: list[str], where: str) -> list[int]:
        """The tokens of `whole` from where it departs from renderings of other answers."""
        header = os.path.commonprefix([whole, *others])  # noqa: RUF071  These are no paths.
        # One token could span the header's last word and the answer. A tag's name is no such word.
        if header[-1:].isalnum() and not re.search(r"[<\[][/|｜]?\w*\Z", header[-40:]):
            return self.continuation(prompt, whole[len(header) :], where)
        tokens = self.tokenize(whole, where)
        columns = zip(tokens, *map(self.tokenize, others), strict=False)
        shared = list(itertools.takewhile(lambda column: len(set(column)) == 1, columns))
        return tokens[len(shared) :]

    def continuation(self, prompt: str, text: str, where: str = "It") -> list[int]:
        """The tokens of `text` after a prompt. Alone, SentencePiece would put a space before it."""
        end = prompt[-_JOINT_CHARACTERS:]
        before, joined = self.tokenize(end, where), self.tokenize(end + text, where)
        return joined[len(before) :] if joined[: len(before)] == before else self.tokenize(text)

    def continuation_of_tokens(
        self, prompt: Sequence[int], text: str, where: str = "It"
    ) -> list[int]:
        """As `continuation`, of a prompt that is token ids."""
        return self.continuation(self.decode(prompt[-_JOINT_TOKENS:], special=True), text, where)

    @functools.cached_property
    def _byte_tokens(self) -> dict[int, int]:
        """The byte that each of SentencePiece's fallback tokens stands for, if it has them."""
        ids = self._tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in range(256)])
        return dict(zip(ids, range(256), strict=True)) if len(set(ids)) == 256 else {}

    def _with_valid_bytes(self, tokens: Sequence[int]) -> list[int]:
        """One bad or missing byte would void its whole run, and the finished characters in it."""
        byte_of, repaired = self._byte_tokens, []
        token_of = list(byte_of)
        for is_bytes, run in itertools.groupby(tokens, byte_of.__contains__):
            if is_bytes:
                valid = bytes(byte_of[token] for token in run).decode(errors="replace").encode()
                repaired += [token_of[byte] for byte in valid]
            else:
                repaired += run
        return repaired

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return self._tokenizer.decode(
            self._with_valid_bytes(list(map(int, tokens))),
            skip_special_tokens=not special,
            clean_up_tokenization_spaces=False,
        )
