"""The keys of a Hugging Face config.json that we read, checked for their types."""

import dataclasses
import math
import warnings
from typing import Annotated, Any, Literal

import pydantic

from specjax.io import limits
from specjax.io.documents import Json
from specjax.io.errors import UserNotice, require
from specjax.ops.rotary import Rotary
from specjax.target.architecture import Positions

Size = Annotated[int, pydantic.Field(gt=0, lt=2**63)]
Count = Annotated[int, pydantic.Field(ge=0, lt=2**63)]
Positive = Annotated[float, pydantic.Field(gt=0, lt=2**63)]
LayerType = Literal["full_attention", "sliding_attention", "linear_attention"]
_TEXT_PARTS = ("text_config", "llm_config", "language_config", "thinker_config")
# These say how images are placed, or repeat a key outside. Text does not depend on them.
_IDLE_ROPE_KEYS = {"mrope_section", "mrope_interleaved", "max_position_embeddings"}


def text_part(document: Json) -> Json:
    """The keys of a config.json that describe its language model, which multimodal ones nest."""
    for name in _TEXT_PARTS:
        if isinstance(part := document.get(name), dict):
            outer = {key: own for key, own in document.items() if key not in _TEXT_PARTS}
            stated = {k: own for k, own in part.items() if own is not None or k not in outer}
            if outer.get("tie_word_embeddings"):  # The head belongs to the outer model.
                stated["tie_word_embeddings"] = True
            return text_part(outer | stated)
    return document


def yarn_amplitude(factor: float, weight: float = 1.0) -> float:
    """What YaRN multiplies rotated channels by. DeepSeek's keys call the `weight` mscale."""
    return 1 + 0.1 * math.log(max(factor, 1)) * weight


class Rope(pydantic.BaseModel, extra="allow"):
    rope_type: Literal["default", "linear", "llama3", "yarn", "proportional"] = "default"
    rope_theta: Positive
    partial_rotary_factor: Annotated[float, pydantic.Field(gt=0, le=1)] = 1.0
    original_max_position_embeddings: Size
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_slow: float = 1
    beta_fast: float = 32
    truncate: bool = True
    mscale: float = 0
    mscale_all_dim: float = 0
    attention_factor: float | None = None
    llama_4_scaling_beta: float = 0

    def _needed(self, name: str) -> float:
        value = getattr(self, name)
        require(value is not None, f"rope_type {self.rope_type} needs {name}")
        return value

    def rotary(self) -> Rotary:
        base, kind = self.rope_theta, self.rope_type
        if kind == "default":
            return Rotary(base)
        if kind == "proportional":
            return Rotary(base, factor=self.factor or 1.0)
        rotary = Rotary(base, kind, self._needed("factor"), self.original_max_position_embeddings)
        if kind == "llama3":
            slow, fast = self._needed("low_freq_factor"), self._needed("high_freq_factor")
            return dataclasses.replace(rotary, slow_turns=slow, fast_turns=fast)
        if kind == "linear":
            return rotary
        amplitude = yarn_amplitude(rotary.factor)
        if self.mscale and self.mscale_all_dim:
            amplitude = yarn_amplitude(rotary.factor, self.mscale)
            amplitude /= yarn_amplitude(rotary.factor, self.mscale_all_dim)
        return dataclasses.replace(
            rotary,
            slow_turns=self.beta_slow or 1,
            fast_turns=self.beta_fast or 32,
            whole_bands=self.truncate,
            amplitude=amplitude if self.attention_factor is None else self.attention_factor,
        )

    def positions(self, head_dim: int) -> Positions:
        turning = int(self.partial_rotary_factor * head_dim) // 2 * 2
        channels = head_dim if self.rope_type == "proportional" else turning
        return Positions(self.rotary(), channels, turning)

    def name_unknown_keys(self, where: str) -> None:
        if unknown := sorted((self.model_extra or {}).keys() - _IDLE_ROPE_KEYS):
            message = (
                f"{where}: {', '.join(unknown)} in its RoPE settings has no effect here, as in "
                "transformers. An engine that applies it gives other logits."
            )
            warnings.warn(message, UserNotice, stacklevel=2)


class OwnSizes(pydantic.BaseModel, extra="forbid"):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Keys(pydantic.BaseModel):
    """A family's own defaults are filled in first."""

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    intermediate_size: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    rms_norm_eps: Positive = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    layer_types: list[LayerType] | None = None
    sliding_window: Count | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 0
    sliding_window_pattern: Size = 6
    full_attention_interval: Size = 4

    # transformers 4 wrote rope_theta and rope_scaling; 5 writes both into rope_parameters.
    rope_parameters: Json | None = None
    rope_scaling: Json | None = None
    rope_theta: Positive = 10000.0
    rope_local_base_freq: Positive = 10000.0
    partial_rotary_factor: float = 1.0
    original_max_position_embeddings: Size | None = None
    no_rope_layers: list[bool] | None = None  # Despite the name, true where a layer has RoPE.
    no_rope_layer_interval: Size = 4

    num_experts: Count | None = None
    num_local_experts: Count | None = None  # transformers 5's name.
    num_experts_per_tok: Size = 1
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None
    shared_expert_intermediate_size: Size = 512
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    n_routed_experts: Size = 256
    n_shared_experts: Count = 1
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: float = 1.0
    first_k_dense_replace: Count = 0
    moe_layer_freq: Literal[1] = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    use_qk_norm: bool = False

    q_lora_rank: Size | None = None
    kv_lora_rank: Size = 512
    qk_rope_head_dim: Size = 64
    qk_nope_head_dim: Size = 128
    v_head_dim: Size = 128
    rope_interleave: bool = True

    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Annotated[int, pydantic.Field(ge=2, le=64)] = 4

    hidden_activation: str = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Positive = 256
    use_bidirectional_attention: Literal[False, "vision"] | None = None
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[int, OwnSizes] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    enable_moe_block: bool = False
    hidden_size_per_layer_input: Count | None = None
    vocab_size_per_layer_input: Count = 262144

    @pydantic.model_validator(mode="after")
    def _fits(self) -> "Keys":
        layers = self.num_hidden_layers
        require(layers <= limits.LAYERS, f"num_hidden_layers is over {limits.LAYERS}")
        for name in ("layer_types", "no_rope_layers"):
            listed = getattr(self, name)
            require(
                not listed or len(listed) >= layers, f"{name} must list each of {layers} layers"
            )
        return self

    @property
    def experts(self) -> int:
        return (self.num_experts if self.num_local_experts is None else self.num_local_experts) or 0

    def every(self, period: int, others: LayerType) -> list[LayerType]:
        """The layers' types. Unless they are listed, one in `period` has full attention."""
        numbers = range(1, self.num_hidden_layers + 1)
        usual: list[LayerType] = [others if n % period else "full_attention" for n in numbers]
        kinds = (self.layer_types or usual)[: self.num_hidden_layers]
        require(
            set(kinds) <= {"full_attention", others},
            f"layer_types must list only full_attention and {others}",
        )
        return kinds

    def rope(self, layer_type: LayerType = "full_attention") -> dict[str, Any]:
        """One set of RoPE settings, from either spelling, to be checked as a `Rope`."""
        is_local = layer_type == "sliding_attention"
        given = self.rope_parameters or {}
        if any(isinstance(value, dict) for value in given.values()):
            given = given.get(layer_type) or {}
        given = given | ({} if is_local else self.rope_scaling or {})
        given = {name: value for name, value in given.items() if value is not None}
        return {
            "rope_theta": self.rope_local_base_freq if is_local else self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "original_max_position_embeddings": self.original_max_position_embeddings
            or self.max_position_embeddings,
            "rope_type": given.pop("type", "default"),
            **given,
        }
