"""Plain request logs: token ids, text or chat messages, hashed into blocks."""

import json
from collections.abc import Iterator
from typing import Any

from retention.traces.cells import items, whole_number
from retention.traces.ids import hash_tokens
from retention.traces.rows import Row
from specjax.io.errors import UserError

_TOKEN_COLUMNS = ("prompt_token_ids", "input_ids", "token_ids", "input_token_ids")
PROMPT_COLUMNS = (*_TOKEN_COLUMNS, "messages", "prompt", "text", "input", "tokens")


def unwrapped(row: Row) -> Row:
    """Gateways log the API call under a key of its own."""
    inner: Row = next(
        (row[key] for key in ("request", "body") if isinstance(row.get(key), dict)), {}
    )
    return inner | row


class Hasher:
    """Gives each row the `hash_ids` of its prompt. Loads a tokenizer only if it meets text."""

    def __init__(self, block_size: int, tokenizer: str | None) -> None:
        self._block_size, self._name = block_size, tokenizer
        self._tokenizer: Any = None

    def __call__(self, row: Row) -> Iterator[Row]:
        row = unwrapped(row)
        column = next((key for key in PROMPT_COLUMNS if row.get(key) not in (None, "")), None)
        if column is None:
            raise ValueError(f"no prompt: expected one of {', '.join(PROMPT_COLUMNS)}")
        yield row | {"hash_ids": hash_tokens(self._tokens(row, column), self._block_size)}

    def _tokens(self, row: Row, column: str) -> list[int]:
        value = row[column]
        if column == "messages":
            return self._chat(json.loads(value) if isinstance(value, str) else value, row)
        if isinstance(value, str) and column in ("prompt", "text", "input"):
            return self._loaded()(value, verbose=False)["input_ids"]
        tokens = items(value, column)
        if set(map(type, tokens)) <= {int}:
            return tokens
        return [whole_number(token, f"a token in {column}") for token in tokens]

    def _chat(self, messages: Any, row: Row) -> list[int]:
        import jinja2

        tokenizer = self._loaded()
        if not tokenizer.chat_template:
            raise UserError(
                f"{self._name} has no chat template. Give the chat model's --tokenizer."
            )
        if not (isinstance(messages, list) and all(isinstance(turn, dict) for turn in messages)):
            raise ValueError("messages should be a list of objects with a role and content")
        turns = [turn | {"content": _text(turn.get("content"))} for turn in messages]
        tools = row.get("tools") if isinstance(row.get("tools"), list) else None
        try:
            text = tokenizer.apply_chat_template(
                turns, tools=tools, add_generation_prompt=True, tokenize=False
            )
        except (jinja2.TemplateError, IndexError) as error:
            raise ValueError(f"the chat template refuses these messages ({error})") from None
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _loaded(self) -> Any:
        if self._tokenizer is None:
            if self._name is None:
                raise UserError(
                    "The log holds text. Give --model or --tokenizer to count its tokens."
                )
            import transformers

            try:
                self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                    self._name.removesuffix("config.json") or ".", trust_remote_code=False
                )
            except (OSError, ValueError) as error:
                raise UserError(
                    f"No tokenizer could be loaded from {self._name}: {error}"
                ) from None
        return self._tokenizer


def _text(content: Any) -> str:
    """Content may be a list of parts. One that is not text still tells prompts apart."""
    if not isinstance(content, list):
        return content or ""
    return "".join(
        part["text"] if isinstance(part, dict) and "text" in part else json.dumps(part)
        for part in content
    )
