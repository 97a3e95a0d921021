"""Reads the config.json of a released drafter, in any of its authors' layouts.

All of them name tensors as we do, but for `ALIASES`. They differ in where keys stand, in what
block_size counts, and in how taps are numbered: by the block whose output is read, as we do, or
(speculators, and vLLM's top-level key) by the block whose input it is.
"""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from specjax.drafters.block_network import BlockConfig
from specjax.drafters.eagle import EagleConfig
from specjax.drafters.heads import HeadConfig
from specjax.drafters.recipes import eagle_taps, spread_taps
from specjax.formats.decoder_keys import read_decoder, require_neutral
from specjax.io.documents import Json
from specjax.io.errors import UserError, UserNotice, require

ALIASES = {"midlayer.": "layers.0.", "logit_head.": ""}  # SpecForge's prefixes, and ours for them.
MARKOV_TYPES = {"vanilla": "markov", "gated": "gated_markov", "rnn": "recurrent_markov"}

_DFLARE = ("DFlareDraftModel", "QwenDFlareDraftModel")
_DSPARK = ("Qwen3DSparkModel", "DSparkDraftModel")
_BLOCKS = ("DFlashDraftModel", "DominoDraftModel", *_DFLARE, *_DSPARK)
_DEEPSPEC = ("Qwen3DSparkModel", "Qwen3Eagle3Model")
_EAGLES = (
    "LlamaForCausalLMEagle3",
    "Eagle3LlamaForCausalLM",
    "Qwen3Eagle3Model",
    "Eagle3DraftModel",
)
_NESTED_KEYS = {
    *("block_size", "mask_token", "mask_token_id", "target_layer_ids", "num_target_layers"),
    *("num_anchors", "sample_from_anchor", "shift_label", "causal", "projector_type"),
    *("emb_dim", "gru_hidden_dim", "pure_draft_prefix_len"),
    *("use_bias_norm", "use_bias_gate", "bias_gate_init"),
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
    *("confidence_head_alpha", "eagle_aux_hidden_state_layer_ids", "use_aux_hidden_state"),
    "norm_before_fc",
}


class Released(NamedTuple):
    network: BlockConfig | EagleConfig
    draft_vocabulary: int
    target_layers: int | None
    stores: tuple[str, ...] = ()  # Of embed_tokens and lm_head, those that it cannot be without.


def _flattened(document: Json, section: str) -> Json:
    nested = document.get(section) or {}
    unknown = sorted(set(nested) - _NESTED_KEYS)
    require(not unknown, f"{section} has keys that are not supported: {', '.join(unknown)}")
    return {key: value for key, value in (document | nested).items() if value is not None}


def _head(keys: Json) -> HeadConfig:
    projector = keys.get("projector_type")
    if projector in ("domino", "causal_v5"):
        return HeadConfig(
            "gru",
            rank=keys["emb_dim"],
            memory=keys.get("gru_hidden_dim") or keys["emb_dim"],
            plain_drafts=keys.get("pure_draft_prefix_len", 0),
            normed_memory=bool(keys.get("use_bias_norm")),
            gated=bool(keys.get("use_bias_gate")),
        )
    require(projector in (None, "dspark"), f"projector_type {projector} is not supported")
    rank, kind = keys.get("markov_rank", 0), keys.get("markov_head_type", "vanilla")
    require(kind in MARKOV_TYPES, f"markov_head_type {kind} is not supported")
    confidence = bool(keys.get("enable_confidence_head"))
    return HeadConfig(
        MARKOV_TYPES[kind] if rank else "none",
        rank,
        confidence=confidence,
        confidence_reads_token=confidence
        and rank > 0
        and keys.get("confidence_head_with_markov", True),
    )


def _block(keys: Json, layers: Json, taps: tuple[int, ...], shifted: bool) -> BlockConfig:
    shifted = bool(keys.get("sample_from_anchor", keys.get("shift_label", shifted)))
    shape = read_decoder(layers, head_norms=True)
    config = BlockConfig(
        shape,
        taps,
        drafts=keys["block_size"] - (not shifted),
        mask_token=keys["mask_token_id"],
        shifted=shifted,
        head=_head(keys),
    )
    require(config.drafts > 0, f"block_size {keys['block_size']} leaves no room for a draft")
    require(0 <= config.mask_token < shape.vocabulary, "mask_token_id is not a token")
    require(not keys.get("causal") or all(shape.windows), "causal needs sliding_attention layers")
    causal = keys.get("causal", not keys.get("sliding_window_non_causal"))
    return dataclasses.replace(config, causal_windows=causal or not any(shape.windows))


def _eagle(keys: Json, layers: Json, taps: tuple[int, ...], drafts: int) -> EagleConfig:
    shape = read_decoder(layers)
    require(shape.layers == 1, f"num_hidden_layers is {shape.layers}, but EAGLE-3 has one")
    switches = (bool(keys.get(k)) for k in ("norm_before_fc", "fc_norm", "norm_before_residual"))
    return EagleConfig(shape, taps, drafts, *switches)


def _after_final_norm(taps: Sequence[int], depth: int) -> tuple[int, ...]:
    """These were trained on transformers' hidden states, whose last follows the final norm."""
    return tuple(depth if tap == depth - 1 else tap for tap in taps)


def _dflash_family(document: Json, architecture: str, depth: int) -> BlockConfig:
    """z-lab's layout, with what DFlare, Domino and DeepSpec's DSpark add to it."""
    keys = _flattened(document, "dflash_config")
    require_neutral(keys)
    count = keys["num_hidden_layers"]  # Without target_layer_ids there is a tap for each layer.
    taps = keys.get("target_layer_ids") or (
        spread_taps(count, depth) if count > 1 else [depth // 2]
    )
    is_dspark = architecture in _DSPARK or keys.get("projector_type") == "dspark"
    config = _block(keys, document, _after_final_norm(taps, depth), shifted=is_dspark)
    if architecture not in _DFLARE:
        return config
    if config.slots in (7, 15) and not keys.keys() & {"shift_label", "sample_from_anchor"}:
        message = (
            f"The drafter has {config.slots} slots and does not say whether the first one drafts. "
            'We take it not to. If `specjax check` differs, add "shift_label": true to its config.'
        )
        warnings.warn(message, UserNotice, stacklevel=2)
    return dataclasses.replace(config, context="mixture")


def _eagle_family(document: Json, depth: int) -> EagleConfig:
    """SpecForge's and DeepSpec's. Here norm_output only says whether the head follows a norm."""
    keys, name = _flattened(document, "eagle_config"), "eagle_aux_hidden_state_layer_ids"
    own = (document.get("eagle_config") or {}).get(name) or keys.get("target_layer_ids")
    taps = own or [tap - 1 for tap in keys.get(name, [])] or eagle_taps(depth)
    config = _eagle(keys, document, tuple(taps), keys.get("ttt_length", 7))
    return dataclasses.replace(config, output_norm=keys.get("norm_output", True))


def _speculators(document: Json, depth: int) -> BlockConfig | EagleConfig:
    keys = {key: value for key, value in document.items() if value is not None}
    require_neutral(keys)
    kind, layers = keys["speculators_model_type"], keys["transformer_layer_config"]
    if kind == "eagle3":
        taps = [tap - 1 for tap in keys.get("eagle_aux_hidden_state_layer_ids", [])]
        drafts = keys["speculators_config"]["proposal_methods"][0]["speculative_tokens"]
        eagle = _eagle(keys, layers, tuple(taps) or eagle_taps(depth), drafts)
        return dataclasses.replace(eagle, normed_feedback=bool(keys.get("norm_output")))
    require(kind in ("dflash", "dspark"), f"speculators_model_type {kind} is not supported")
    taps = [tap - 1 for tap in keys["aux_hidden_state_layer_ids"]]
    block = _block(keys, layers, tuple(taps), shifted=kind == "dspark")
    return dataclasses.replace(block, anchored_windows=any(block.decoder.windows))


def _architecture(document: Json) -> str:
    return str(next(iter(document.get("architectures") or []), None))


def is_language_model(document: Json) -> bool:
    """EAGLE's own releases call themselves language models too, but have a draft vocabulary."""
    drafter = _architecture(document) in _EAGLES or "draft_vocab_size" in document
    return _architecture(document).endswith("ForCausalLM") and not drafter


def _parse(document: Json, depth: int) -> Released:
    architecture = _architecture(document)
    if "speculators_model_type" in document:  # First: it shares architectures with the others.
        network = _speculators(document, depth)
    elif architecture in _BLOCKS:
        network = _dflash_family(document, architecture, depth)
    else:
        require(
            architecture in _EAGLES or "draft_vocab_size" in document,
            f"architectures is {architecture}, which is no layout that we read. Those are "
            f"speculators' and {', '.join(_BLOCKS + _EAGLES)}",
        )
        network = _eagle_family(document, depth)
    shape = network.decoder
    require(
        document.get("target_hidden_size") in (None, shape.width),
        "target_hidden_size differs from hidden_size, which is not supported",
    )
    size = document.get("draft_vocab_size") or shape.vocabulary
    needs_head = isinstance(network, EagleConfig) or size != shape.vocabulary
    stores = ("embed_tokens", "lm_head") if architecture in _DEEPSPEC else ("lm_head",) * needs_head
    made_for = (document | (document.get("dflash_config") or {})).get("num_target_layers")
    return Released(network, size, made_for, stores)


def parse_released(document: Json, depth: int, where: str) -> Released:
    """`depth` is the target's, which decides the taps of a config that names none."""
    try:
        return _parse(document, depth)
    except KeyError as error:
        raise UserError(f"{where} lacks the key {error}.") from None
    except (UserError, TypeError, AttributeError, IndexError) as error:
        raise UserError(f"{where}: {str(error).rstrip('.')}.") from None
