"""Reads the config.json of a released drafter, in any of its authors' layouts.

They differ in where keys stand, in what block_size counts, and in how the tapped layers are
numbered: by the layer whose output is read, as we do, or (speculators, and vLLM's top-level key)
by the layer whose input it is.
"""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

from specjax.drafters.blueprint import BlockConfig, Blueprint, EagleConfig, NetworkConfig
from specjax.drafters.convolutions import convolution_group
from specjax.drafters.heads import HeadConfig
from specjax.drafters.recipes import eagle_taps, spread_taps
from specjax.formats import gguf_keys
from specjax.formats.decoder_keys import read_decoder
from specjax.formats.engines import TABLES
from specjax.formats.released_keys import BlockKeys, CommonKeys, EagleKeys, read_keys
from specjax.io.documents import Json
from specjax.io.errors import UserError, UserNotice, require
from specjax.target.shape import DecoderConfig

MARKOV_TYPES = {"vanilla": "markov", "gated": "gated_markov", "rnn": "recurrent_markov"}


class Released(NamedTuple):
    network: NetworkConfig
    draft_vocabulary: int
    target_layers: int | None
    stores: tuple[str, ...]  # Of embed_tokens and lm_head, those that it cannot be without.

    @property
    def blueprint(self) -> Blueprint:
        """Less what only its tensors can say."""
        return Blueprint(self.network, budget=self.network.drafts + 1)


class _Config(NamedTuple):
    document: Json
    depth: int  # The target's.
    where: str


def _released(network: NetworkConfig, keys: CommonKeys) -> Released:
    shape = network.decoder
    require(
        keys.target_hidden_size in (None, shape.width),
        "target_hidden_size differs from hidden_size, which is not supported",
    )
    size = keys.draft_vocab_size or shape.vocabulary
    stores = ("lm_head",) if keys.has_own_lm_head or size != shape.vocabulary else ()
    return Released(network, size, keys.num_target_layers, stores)


def _head(keys: BlockKeys) -> HeadConfig:
    is_domino = keys.projector_type in ("domino", "causal_v5")
    require(
        is_domino + bool(keys.selector_rank) + bool(keys.markov_rank) <= 1,
        "only one of projector_type domino, selector_rank and markov_rank is supported at a time",
    )
    require(
        bool(keys.selector_rank) == bool(keys.selector_top_k) and keys.selector_top_k >= 0,
        "selector_rank and selector_top_k must both be positive, or neither",
    )
    if is_domino:
        require(keys.emb_dim > 0, "projector_type domino needs emb_dim")
        return HeadConfig(
            "gru",
            rank=keys.emb_dim,
            memory=keys.gru_hidden_dim or keys.emb_dim,
            plain_drafts=keys.pure_draft_prefix_len,
            normed_memory=keys.use_bias_norm,
            gated=keys.use_bias_gate,
        )
    if keys.selector_rank:
        return HeadConfig("selector", keys.selector_rank, candidates=keys.selector_top_k)
    rank, confidence = keys.markov_rank, keys.enable_confidence_head or keys.use_confidence_head
    return HeadConfig(
        MARKOV_TYPES[keys.markov_head_type] if rank else "none",
        rank,
        confidence=confidence,
        confidence_reads_token=confidence and rank > 0 and keys.confidence_head_with_markov,
    )


def _first_stated(*choices: bool | None) -> bool | None:
    return next((choice for choice in choices if choice is not None), None)


def _masked_layers(keys: BlockKeys, layers: Json) -> tuple[DecoderConfig, bool]:
    """The layers, and whether those with a sliding window are causal within the block."""
    window = keys.swa_window_size or layers.get("sliding_window") or 0
    shape = read_decoder(layers | {"sliding_window": window}, "qwen3")
    causal = not keys.sliding_window_non_causal
    if keys.use_swa and not any(shape.windows):
        require(window > 0, "use_swa needs swa_window_size or sliding_window")
        shape, causal = dataclasses.replace(shape, windows=(window,) * shape.layers), False
    everywhere = _first_stated(keys.is_causal, keys.causal)
    if everywhere:  # A causal layer of full attention is one whose window is the whole context.
        windows = tuple(window or shape.context for window in shape.windows)
        shape = dataclasses.replace(shape, windows=windows)
    return shape, bool(_first_stated(everywhere, causal)) or not any(shape.windows)


def _block(keys: BlockKeys, layers: Json, taps: Sequence[int], shifted: bool) -> BlockConfig:
    """`shifted` holds unless a key says otherwise."""
    shifted = bool(_first_stated(keys.sample_from_anchor, keys.shift_label, shifted))
    shape, causal_windows = _masked_layers(keys, layers)
    drafts = keys.block_size if shifted else keys.block_size - 1
    require(drafts > 0, f"block_size {keys.block_size} leaves no room for a draft")
    require(0 <= keys.mask_token_id < shape.vocabulary, "mask_token_id is not a token")
    group = convolution_group(shape.width) if keys.conv_kernel_size else 0
    require(
        keys.conv_group_size == group,
        f"conv_group_size is {keys.conv_group_size}, but only {group} is supported here",
    )
    return BlockConfig(
        shape,
        tuple(taps),
        drafts,
        keys.mask_token_id,
        shifted=shifted,
        convolved=bool(keys.conv_kernel_size),
        head=_head(keys),
        causal_windows=causal_windows,
    )


def _eagle(keys: EagleKeys, shape: DecoderConfig, taps: Sequence[int], drafts: int) -> Released:
    require(shape.layers == 1, f"num_hidden_layers is {shape.layers}, but EAGLE-3 has one")
    require(type(drafts) is int and drafts > 0, "ttt_length or speculative_tokens must be positive")
    network = EagleConfig(
        shape,
        tuple(taps),
        drafts,
        joint_norm=keys.norm_before_fc,
        tap_norms=keys.fc_norm or keys.use_aux_norm,
        normed_residual=keys.norm_before_residual,
        normed_feedback=keys.norm_output,
    )
    return _released(network, keys)


def _as_outputs(input_ids: Sequence[int]) -> list[int]:
    return [layer - 1 for layer in input_ids]


def _read_zlab(config: _Config, shifted: bool = False, context: str = "concatenate") -> Released:
    """z-lab's layout, with what DFlare, Domino, DSpark and DFlash2 add to it."""
    document, depth, where = config
    keys = read_keys(BlockKeys, document, document.get("dflash_config") or {}, where)
    count = document["num_hidden_layers"]  # Without target_layer_ids there is a tap for each layer.
    usual = spread_taps(count, depth) if count > 1 else (depth // 2,)
    vllms = tuple(_as_outputs(keys.eagle_aux_hidden_state_layer_ids))  # It reads this key first.
    taps = keys.target_layer_ids or vllms or usual
    require(vllms in ((), taps), "eagle_aux_hidden_state_layer_ids must be target_layer_ids plus 1")
    # These were trained on transformers' hidden states, whose last follows the final norm.
    taps = tuple(depth if tap == depth - 1 else tap for tap in taps)
    network = _block(keys, document, taps, shifted or keys.projector_type == "dspark")
    is_stated = _first_stated(keys.sample_from_anchor, keys.shift_label) is not None
    if context == "mixture" and network.slots in (7, 15) and not is_stated:
        message = (
            f"The drafter has {network.slots} slots and does not say whether the first one drafts. "
            'We take it not to. If `specjax check` differs, add "shift_label": true to its config.'
        )
        warnings.warn(message, UserNotice, stacklevel=2)
    return _released(dataclasses.replace(network, context=context), keys)


def _read_specforge(config: _Config, family: str = "llama") -> Released:
    """EAGLE-3 as SpecForge, its authors, DeepSpec, Model-Optimizer and AngelSlim store it."""
    document, depth, where = config
    section = document.get("eagle_config") or {}
    keys = read_keys(EagleKeys, document, section, where)
    listed = keys.eagle_aux_hidden_state_layer_ids
    if section.get("eagle_aux_hidden_state_layer_ids"):
        taps: Sequence[int] = listed
    else:
        taps = keys.target_layer_ids or _as_outputs(listed) or eagle_taps(depth)
    return _eagle(keys, read_decoder(document, family), taps, keys.ttt_length)


def _typed_family(layers: Json) -> str:
    """For the classes that are built from the layer that model_type names."""
    family = layers.get("model_type", "llama")
    require(family in ("llama", "qwen3"), f"the model_type {family} of its layers is not supported")
    return family


def _read_speculators(config: _Config) -> Released:
    document, depth, where = config
    kind, layers = document["speculators_model_type"], document["transformer_layer_config"]
    stated = layers | {key: value for key, value in document.items() if value is not None}
    if kind == "eagle3":
        eagle = read_keys(EagleKeys, stated, {}, where)
        taps = _as_outputs(eagle.eagle_aux_hidden_state_layer_ids) or eagle_taps(depth)
        drafts = document["speculators_config"]["proposal_methods"][0]["speculative_tokens"]
        return _eagle(eagle, read_decoder(layers, _typed_family(layers)), taps, drafts)
    require(
        kind in ("dflash", "dflash2", "dspark"), f"speculators_model_type {kind} is not supported"
    )
    keys = read_keys(
        BlockKeys, {"sliding_window_non_causal": kind == "dflash2"} | stated, {}, where
    )
    require(bool(keys.aux_hidden_state_layer_ids), "aux_hidden_state_layer_ids is missing")
    block = _block(keys, layers, _as_outputs(keys.aux_hidden_state_layer_ids), kind == "dspark")
    return _released(dataclasses.replace(block, anchored_windows=any(block.decoder.windows)), keys)


_READERS: dict[str, Callable[[_Config], Released]] = {
    "DFlashDraftModel": _read_zlab,
    "QwenDFlashDraftModel": _read_zlab,
    "DFlash2DraftModel": _read_zlab,
    "DominoDraftModel": _read_zlab,
    "DFlareDraftModel": lambda config: _read_zlab(config, context="mixture"),
    "QwenDFlareDraftModel": lambda config: _read_zlab(config, context="mixture"),
    "DSparkDraftModel": lambda config: _read_zlab(config, shifted=True),
    "Qwen3DSparkModel": lambda config: _read_zlab(config, shifted=True),
    "LlamaForCausalLMEagle3": _read_specforge,
    "Eagle3LlamaForCausalLM": _read_specforge,
    "Eagle3Qwen3ForCausalLM": lambda config: _read_specforge(config, "qwen3"),
    "Qwen3Eagle3Model": lambda config: _read_specforge(config, "qwen3"),
    "Eagle3DraftModel": lambda config: _read_specforge(config, _typed_family(config.document)),
}
_DEEPSPEC = ("Qwen3DSparkModel", "Qwen3Eagle3Model")


def _architecture(document: Json) -> str:
    return str(next(iter(document.get("architectures") or []), None))


def is_language_model(document: Json) -> bool:
    """EAGLE's own releases call themselves language models too, but have a draft vocabulary."""
    if gguf_keys.ARCHITECTURE in document:
        return document[gguf_keys.ARCHITECTURE] not in gguf_keys.DRAFTERS
    is_drafter = _architecture(document) in _READERS or "draft_vocab_size" in document
    return _architecture(document).endswith("ForCausalLM") and not is_drafter


def _parse(config: _Config) -> Released:
    document, architecture = config.document, _architecture(config.document)
    if gguf_keys.ARCHITECTURE in document:
        network = gguf_keys.read_network(document, config.where)
        return _released(network, CommonKeys(draft_vocab_size=document["draft_vocab_size"]))
    if "speculators_model_type" in document:  # First: it shares architectures with the others.
        return _read_speculators(config)
    is_eagles_own = architecture.endswith("ForCausalLM") and "draft_vocab_size" in document
    require(
        architecture in _READERS or is_eagles_own,
        f"architectures is {architecture}, which is no layout that we read. Those are "
        f"speculators' and {', '.join(_READERS)}",
    )
    released = _READERS.get(architecture, _read_specforge)(config)
    return released._replace(stores=TABLES) if architecture in _DEEPSPEC else released


def parse_released(document: Json, depth: int, where: str) -> Released:
    """`depth` is the target's, which decides the taps of a config that names none."""
    try:
        return _parse(_Config(document, depth, where))
    except KeyError as error:
        raise UserError(f"{where} lacks the key {error}.") from None
    except (UserError, TypeError, AttributeError, IndexError) as error:
        message = str(error).rstrip(".")
        place = "" if message.startswith(where) else f"{where}: "
        raise UserError(f"{place}{message}.") from None
