"""Every key by which a trainer or an engine changes a drafter, beyond those of its layers.

A key is a field of a record here, and is honoured; or is in `_NEUTRAL`, and is refused unless it
leaves the mathematics as ours; or is in `_IDLE`. A drafter's own section may hold no other.
"""

import dataclasses
from typing import Literal, TypeVar

from specjax.io.documents import Json, validated
from specjax.io.errors import require

Keys = TypeVar("Keys")

_NEUTRAL: Json = {
    "logit_scale": 1,
    "output_multiplier": 1,
    "input_embedding_scale": 1,
    "attention_value_scale": 1,
    "final_logit_softcapping": 0,
    "is_neox_style": True,
    "rope_is_neox_style": True,
    "rope_dim": None,
    "use_gemma_norm": False,
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "use_aux_hidden_state": True,
    "bias": False,
    "parallel_drafting": False,
    "conditional_head": "gru",
    "dspark_config": None,
    "dspark_bonus_anchor": False,
    "dspark_draft_topk": None,
    "dspark_target_layer_ids": None,
    # Model-Optimizer's.
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_draft_step": 1,
}
# These bear on training alone, repeat another key, or size what `_NEUTRAL` rules out.
_IDLE = {
    *("num_anchors", "loss_decay_gamma", "bias_gate_init", "confidence_head_alpha"),
    *("mask_token", "next_layer_regular", "parallel_draft_heads_num_layers"),
}
_Attention = Literal["gqa", "mha"]  # The numbers of heads say which.


@dataclasses.dataclass(frozen=True, kw_only=True)
class CommonKeys:
    draft_vocab_size: int | None = None
    target_hidden_size: int | None = None
    num_target_layers: int | None = None
    has_own_lm_head: bool = False
    target_layer_ids: tuple[int, ...] = ()
    eagle_aux_hidden_state_layer_ids: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockKeys(CommonKeys):
    block_size: int
    mask_token_id: int
    aux_hidden_state_layer_ids: tuple[int, ...] = ()
    sample_from_anchor: bool | None = None
    shift_label: bool | None = None  # Domino's and Model-Optimizer's name for the same.
    attention_mode: _Attention = "gqa"
    attention_modes: tuple[_Attention, ...] = ()
    # The mask. The first two hold for every layer, the last for sliding ones.
    is_causal: bool | None = None
    causal: bool | None = None
    sliding_window_non_causal: bool | None = None
    use_swa: bool = False  # Every layer slides, unless layer_types says which do.
    swa_window_size: int = 0
    # Domino.
    projector_type: Literal["domino", "causal_v5", "dspark"] | None = None
    emb_dim: int = 0
    gru_hidden_dim: int = 0
    pure_draft_prefix_len: int = 0
    use_bias_norm: bool = False
    use_bias_gate: bool = False
    # DSpark.
    markov_rank: int = 0
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    enable_confidence_head: bool = False
    use_confidence_head: bool = False  # Model-Optimizer's name for the same.
    confidence_head_with_markov: bool = True
    # DFlash2.
    conv_kernel_size: Literal[0, 2] = 0
    conv_group_size: int = 0
    selector_rank: int = 0
    selector_top_k: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class EagleKeys(CommonKeys):
    ttt_length: int = 7
    norm_before_fc: bool = False
    fc_norm: bool = False
    use_aux_norm: bool = False  # An older name for the same.
    norm_before_residual: bool = False
    norm_output: bool = False  # The normalised state is fed back. The head reads it in any case.


def read_keys(kind: type[Keys], outer: Json, section: Json, where: str) -> Keys:
    """The keys of a drafter's own `section`, and failing that of the config around it."""
    known = {*kind.__dataclass_fields__, *_NEUTRAL, *_IDLE}  # type: ignore[attr-defined]
    unknown = ", ".join(sorted(set(section) - known))
    require(not unknown, f"these keys are not supported: {unknown}")
    given = (item for keys in (outer, section) for item in keys.items())
    keys = {key: value for key, value in given if value is not None}
    for key, neutral in _NEUTRAL.items():
        require(
            keys.get(key, neutral) == neutral, f"{key} is {keys.get(key)}, which is not supported"
        )
    return validated(kind, keys, where, strict=False)
