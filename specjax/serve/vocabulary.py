"""The target's tokens as bytes, which logprobs show and grammars match."""

import llguidance

from specjax.serve.errors import ApiError
from specjax.target.card import ModelCard


class Vocabulary:
    def __init__(self, target: ModelCard) -> None:
        """If llguidance cannot read the tokenizer, only the calls that need it are refused."""
        self._tokenizer, self._problem = None, ""
        try:
            self._tokenizer = llguidance.LLTokenizer(
                target.chat.tokenizer_json(), target.config.vocabulary, list(target.end_tokens)
            )
        except (ValueError, AttributeError) as error:
            self._problem = str(error)

    def tokenizer(self, param: str) -> llguidance.LLTokenizer:
        if self._tokenizer is None:
            raise ApiError(f"{param} cannot be used with this tokenizer: {self._problem}", param)
        return self._tokenizer

    def bytes_of(self, token: int) -> bytes:
        return self.tokenizer("logprobs").decode_bytes([token])

    def text_of(self, token: int) -> str:
        """A part of a character is spelt as OpenAI does."""
        own = self.bytes_of(token)
        try:
            return own.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in own)
