"""The tokenizer in a GGUF file, as the files that transformers reads.

A file has the tokens and merges, but only names the rules that split text before merging.
"""

from pathlib import Path
from typing import Any, NamedTuple

import gguf
import tokenizers
from tokenizers import pre_tokenizers

from specjax.io.documents import Json

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _Rules(NamedTuple):
    pattern: str  # Each match is a piece...
    as_gpt2: bool = False  # ...which GPT-2's own pattern may split further.
    whole_words: bool = False  # A piece that is a token is not merged up from its bytes.
    composed: bool = False  # Text is normalised to NFC.


_LLAMA3 = _Rules(_WORDS.replace("DIGITS", "{1,3}"), whole_words=True)
RULES = {
    "smollm": _Rules(r"\p{N}", as_gpt2=True),
    "qwen2": _Rules(_WORDS.replace("DIGITS", ""), composed=True),
    "llama-bpe": _LLAMA3,
    "smaug-bpe": _LLAMA3,  # SmolLM3's.
}


def is_readable(keys: Json) -> bool:
    return keys.get("ggml.model") == "gpt2" and keys.get("ggml.pre") in RULES


def write_tokenizer(keys: Json, folder: Path) -> Json:
    """From the keys under `tokenizer.`. Writes tokenizer.json, and returns its config."""
    rules, tokens = RULES[keys["ggml.pre"]], keys["ggml.tokens"]
    ids = {token: number for number, token in reversed(list(enumerate(tokens)))}
    pairs: list[Any] = [tuple(merge.split(" ", 1)) for merge in keys.get("ggml.merges", ())]
    merges = [pair for pair in pairs if "".join(pair) in ids]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, merges, ignore_merges=rules.whole_words)
    )
    if rules.composed:
        tokenizer.normalizer = tokenizers.normalizers.NFC()
    split = pre_tokenizers.Split(tokenizers.Regex(rules.pattern), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rules.as_gpt2)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            tokenizers.AddedToken(token, special=kind == gguf.TokenType.CONTROL, normalized=False)
            for token, kind in zip(tokens, keys.get("ggml.token_type", ()), strict=False)
            if kind in (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)
        ]
    )
    special = {
        f"{name}_token": tokens[keys[key]]
        for name in ("bos", "eos")
        if (key := f"ggml.{name}_token_id") in keys
    }
    if keys.get("ggml.add_bos_token", keys["ggml.pre"] == "llama-bpe") and "bos_token" in special:
        first = special["bos_token"]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            [first, "$A"], special_tokens=[(first, ids[first])]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **special}
    return config | {"chat_template": keys.get("chat_template")}
