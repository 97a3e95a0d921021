"""The released layouts that we write. `released.py` reads them back, which says what each holds."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from specjax.drafters.blueprint import BlockConfig, Blueprint, EagleConfig, NetworkConfig
from specjax.drafters.convolutions import convolution_group
from specjax.drafters.kinds import backbone_of, recipe_of
from specjax.formats import gguf_keys
from specjax.formats.decoder_keys import write_decoder
from specjax.formats.engines import GGUF, TABLES, algorithm, method_of
from specjax.formats.released import MARKOV_TYPES
from specjax.io.documents import Json, read_json
from specjax.target.loading import Target


def _algorithm(network: NetworkConfig) -> str:
    return algorithm(recipe_of(Blueprint(network)))


def method(network: NetworkConfig) -> str:
    """The engines' name for this kind of drafter."""
    return method_of(_algorithm(network))


def _block_layers(network: BlockConfig) -> Json:
    """Unless told, the engines and z-lab make sliding layers causal within the block, and no other.

    Each key that could tell them holds for every layer, so it is written only to say "none".
    """
    is_bidirectional = any(network.decoder.windows) and not network.causal_windows
    return write_decoder(network.decoder) | ({"is_causal": False} if is_bidirectional else {})


def _markov(network: BlockConfig) -> Json:
    head = network.head
    kind = next((name for name, ours in MARKOV_TYPES.items() if ours == head.kind), None)
    return {
        "markov_rank": head.rank if kind else 0,
        "markov_head_type": kind or "vanilla",
        "enable_confidence_head": head.confidence,
        "confidence_head_with_markov": head.confidence_reads_token,
    }


def _domino(network: BlockConfig) -> Json:
    head = network.head
    return {
        "projector_type": "domino",
        "shift_label": network.shifted,
        "emb_dim": head.rank,
        "gru_hidden_dim": head.memory,
        "pure_draft_prefix_len": head.plain_drafts,
        "use_bias_norm": head.normed_memory,
        "use_bias_gate": head.gated,
    }


def _dflash2(network: BlockConfig) -> Json:
    """Its classes always have both parts, so a drafter with one does not come back as it was."""
    return {
        "conv_kernel_size": 2,
        "conv_group_size": convolution_group(network.decoder.width),
        "selector_rank": network.head.rank,
        "selector_top_k": network.head.candidates,
    }


def _output_ids(network: NetworkConfig, target: Target) -> list[int]:
    """These layouts call the state after the final norm the last layer's."""
    return [min(tap, target.config.layers - 1) for tap in network.taps]


def _input_ids(network: NetworkConfig) -> list[int]:
    return [tap + 1 for tap in network.taps]


def _zlab(network: BlockConfig, size: int, target: Target) -> Json:
    architecture, outer = "DFlashDraftModel", _block_layers(network)
    own = {"mask_token_id": network.mask_token, "target_layer_ids": _output_ids(network, target)}
    if _algorithm(network) == "domino":
        own |= _domino(network)
        outer["emb_dim"] = network.head.rank  # Its authors read this one.
    if _algorithm(network) == "dflash2":
        architecture, own = "DFlash2DraftModel", own | _dflash2(network)
    if network.context == "mixture":  # DFlash's own code knows one alignment, and reads no key.
        architecture, own = "DFlareDraftModel", own | {"shift_label": network.shifted}
    return {
        "architectures": [architecture],
        **outer,
        "block_size": network.slots,
        "num_target_layers": target.config.layers,
        "dflash_config": own,
    }


def _deepspec(network: BlockConfig, size: int, target: Target) -> Json:
    return {
        "architectures": ["Qwen3DSparkModel"],
        **_block_layers(network),
        "block_size": network.slots,
        "sample_from_anchor": True,
        "mask_token_id": network.mask_token,
        "target_layer_ids": _output_ids(network, target),
        "num_target_layers": target.config.layers,
        "num_anchors": 512,  # DeepSpec's class needs the key. It bears on training alone.
        **_markov(network),
    }


def _specforge(network: EagleConfig, size: int, target: Target) -> Json:
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        **write_decoder(dataclasses.replace(network.decoder, head_norms=False)),
        "draft_vocab_size": size,
        "ttt_length": network.drafts,
        "norm_before_fc": network.joint_norm,
        "fc_norm": network.tap_norms,
        # SpecForge before its pull request 879 takes false to remove the norm before the head.
        **({"norm_output": True} if network.normed_feedback else {}),
        # SGLang reads the first of these, and vLLM the second, which counts from the embedding.
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": list(network.taps)},
        "eagle_aux_hidden_state_layer_ids": _input_ids(network),
    }


def _speculators(kind: str, architecture: str, drafts: int, size: int, target: Target) -> Json:
    architectures = read_json(target.folder / "config.json").get("architectures") or []
    return {
        "architectures": [architecture],
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": drafts}],
            "verifier": {"name_or_path": target.origin, "architectures": architectures},
        },
        "draft_vocab_size": size,
    }


def _speculators_eagle(network: EagleConfig, size: int, target: Target) -> Json:
    # vLLM passes on only the layers' keys, and needs the count.
    layers = write_decoder(network.decoder) | {"num_aux_hidden_states": len(network.taps)}
    return {
        **_speculators("eagle3", "Eagle3DraftModel", network.drafts, size, target),
        "transformer_layer_config": layers,
        "eagle_aux_hidden_state_layer_ids": _input_ids(network),
        "norm_before_fc": network.joint_norm,
        "fc_norm": network.tap_norms,
        "norm_before_residual": network.normed_residual,
        "norm_output": network.normed_feedback,
    }


def _speculators_block(network: BlockConfig, size: int, target: Target) -> Json:
    kind, architecture, head = {
        "dspark": ("dspark", "DSparkDraftModel", _markov(network)),
        "dflash2": ("dflash2", "DFlash2DraftModel", _dflash2(network)),
    }.get(_algorithm(network), ("dflash", "DFlashDraftModel", {}))
    # To speculators, false makes the sliding layers causal; to vLLM, every layer.
    has_causal_layers = any(network.decoder.windows) and network.causal_windows
    return {
        **_speculators(kind, architecture, network.drafts, size, target),
        "transformer_layer_config": _block_layers(network),
        "aux_hidden_state_layer_ids": _input_ids(network),
        "block_size": network.slots,
        "mask_token_id": network.mask_token,
        "sample_from_anchor": network.shifted,
        "sliding_window_non_causal": not has_causal_layers,
        **head,
    }


def _as_vllm_reads_speculators(blueprint: Blueprint, config: Json) -> Json:
    """It gives all of a DFlash's layers one mask, so causal ones cannot stand beside full ones."""
    is_dflash = method_of(config["speculators_model_type"]) == "dflash"
    has_full_layers = not all(blueprint.network.decoder.windows)
    return {"sliding_window_non_causal": True} if is_dflash and has_full_layers else {}


def _own_head(blueprint: Blueprint, config: Json) -> Json:
    return {"has_own_lm_head": True} if blueprint.own_head else {}


def _either_alignment(blueprint: Blueprint, config: Json) -> Json:
    return {"sample_from_anchor": recipe_of(blueprint).shifted}


@dataclasses.dataclass(frozen=True)
class Layout:
    # For each backbone that it holds: the config, from the network, its vocabulary and the target.
    writers: Mapping[str, Callable[[Any, int, Target], Json]]
    tables: tuple[str, ...] = ()  # Of embed_tokens and lm_head, those that it always stores.
    renames: tuple[tuple[str, str], ...] = ()  # Our prefixes, and its own for them.
    # For an engine that reads it otherwise than its authors do: the keys to change.
    dialects: Mapping[str, Callable[[Blueprint, Json], Json]] = dataclasses.field(
        default_factory=dict
    )
    optional_tables: tuple[str, ...] = ()  # It stores these only if they are the drafter's own.

    def config(self, blueprint: Blueprint, target: Target, engine: str | None) -> Json:
        size = target.config.vocabulary if blueprint.ids is None else len(blueprint.ids)
        config = self.writers[backbone_of(blueprint)](blueprint.network, size, target)
        dialect = self.dialects.get(engine or "")
        return config | dialect(blueprint, config) if dialect else config


LAYOUTS = {
    "zlab": Layout({"block": _zlab}, dialects={"sglang": _own_head}),
    "deepspec": Layout({"block": _deepspec}, TABLES, dialects={"sglang": _either_alignment}),
    "specforge": Layout({"eagle": _specforge}, TABLES, (("layers.0.", "midlayer."),)),
    "speculators": Layout(
        {"block": _speculators_block, "eagle": _speculators_eagle},
        TABLES,
        dialects={"vllm": _as_vllm_reads_speculators},
    ),
    GGUF: Layout(
        {"block": gguf_keys.write_block, "eagle": gguf_keys.write_eagle}, optional_tables=TABLES
    ),
}
