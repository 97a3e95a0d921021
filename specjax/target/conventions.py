"""How any family scales its embedding and its logits, and stores its norms."""

import dataclasses
import math

from specjax.io.documents import Json, validated
from specjax.target.architecture import Conventions

# By the start of `model_type`.
_SCALED_EMBEDDING = ("gemma", "recurrent_gemma", "vaultgemma")
_GAINS_LESS_ONE = ("gemma", "vaultgemma", "recurrent_gemma", "qwen3_next", "qwen3_5", "qwen4")
_PLAIN_GAINS = ("gemma3n", "gemma4")  # Exceptions to the last.
_LAYER_NORM = (
    *("gpt2", "gpt_neo", "gptj", "gpt_bigcode", "opt", "bloom", "cohere", "starcoder2"),
    *("stablelm", "persimmon", "mpt", "dbrx", "phimoe"),
)


@dataclasses.dataclass(frozen=True)
class _Keys:
    model_type: str = ""
    final_logit_softcapping: float | None = None
    embedding_multiplier: float | None = None  # Granite's and Falcon-H1's.
    logits_scaling: float | None = None  # Granite's, which divides.
    logit_scale: float | None = None  # Cohere's.
    lm_head_multiplier: float | None = None  # Falcon-H1's.


def read_conventions(keys: Json, width: int, where: str) -> Conventions:
    own = validated(_Keys, keys, where, strict=False)
    family = own.model_type
    scale = math.sqrt(width) if family.startswith(_SCALED_EMBEDDING) else own.embedding_multiplier
    return Conventions(
        embedding_scale=scale or 1.0,
        logit_scale=(own.logit_scale or own.lm_head_multiplier or 1) / (own.logits_scaling or 1),
        soft_cap=own.final_logit_softcapping or 0.0,
        gains_less_one=family.startswith(_GAINS_LESS_ONE) and not family.startswith(_PLAIN_GAINS),
        centered=family.startswith(_LAYER_NORM) or family in ("phi", "falcon"),
    )
