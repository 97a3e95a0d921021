"""Text to tokens and back, with the model's own tokenizer and chat template."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from specjax.io.errors import UserError, UserNotice, require

Messages = Sequence[Mapping[str, str]]
TOKENIZER_FILES = ("tokenizer*", "*_tokens*.json", "vocab.json", "merges.txt", "chat_template.*")


class Chat:
    def __init__(self, folder: Path) -> None:
        require(
            any(
                (folder / name).exists()
                for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
            ),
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

    def encode(
        self, prompt: str | Messages, thinking: bool = False, where: str = "The prompt"
    ) -> list[int]:
        """The tokens of one user turn, or a conversation, up to where the assistant speaks."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        try:
            for message in messages:
                message["content"].encode()
        except UnicodeError as error:
            raise UserError(f"{where} is not valid Unicode: {error}.") from None
        if not self._tokenizer.chat_template:
            return self._tokenizer.encode("\n\n".join(message["content"] for message in messages))
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), add_generation_prompt=True, enable_thinking=thinking,
                return_dict=True,
            )["input_ids"]  # fmt: skip
        except jinja2.TemplateError as error:
            raise UserError(f"{where} is rejected by the model's chat template: {error}") from None

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(
            list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
