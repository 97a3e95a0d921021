"""The released layouts that we write. `released.py` reads them back, which says what each holds."""

import dataclasses
from collections.abc import Callable

from specjax.drafters.block_network import BlockConfig
from specjax.drafters.eagle import EagleConfig
from specjax.formats.decoder_keys import write_decoder
from specjax.formats.released import MARKOV_TYPES
from specjax.io.documents import Json, read_json
from specjax.target.loading import Target

Network = BlockConfig | EagleConfig


def method(network: Network) -> str:
    """The engines' name for this kind of drafter."""
    if isinstance(network, EagleConfig):
        return "eagle3"
    return "dspark" if network.head.kind in MARKOV_TYPES.values() else "dflash"


def _markov(network: BlockConfig) -> Json:
    head = network.head
    kind = next((name for name, ours in MARKOV_TYPES.items() if ours == head.kind), None)
    return {
        "markov_rank": head.rank if kind else 0,
        "markov_head_type": kind or "vanilla",
        "enable_confidence_head": head.confidence,
        "confidence_head_with_markov": head.confidence_reads_token,
    }


def _zlab(network: BlockConfig, size: int, target: Target) -> Json:
    head = network.head
    own: Json = {"mask_token_id": network.mask_token, "target_layer_ids": _blocks(network, target)}
    if any(network.decoder.windows):
        own["causal"] = network.causal_windows
    if head.kind == "gru":
        own |= {
            "projector_type": "domino",
            "emb_dim": head.rank,
            "gru_hidden_dim": head.memory,
            "pure_draft_prefix_len": head.plain_drafts,
            "use_bias_norm": head.normed_memory,
            "use_bias_gate": head.gated,
        }
    mixture = network.context == "mixture"
    if head.kind == "gru" or mixture:  # DFlash's own code knows one alignment, and reads no key.
        own["shift_label"] = network.shifted
    return {
        "architectures": ["DFlareDraftModel" if mixture else "DFlashDraftModel"],
        **write_decoder(network.decoder),
        "block_size": network.slots,
        "num_target_layers": target.config.layers,
        "dflash_config": own,
        **({"emb_dim": head.rank} if head.kind == "gru" else {}),
    }


def _blocks(network: Network, target: Target) -> list[int]:
    """These layouts call the state after the final norm the last block's."""
    return [min(tap, target.config.layers - 1) for tap in network.taps]


def _deepspec(network: BlockConfig, size: int, target: Target) -> Json:
    return {
        "architectures": ["Qwen3DSparkModel"],
        **write_decoder(network.decoder),
        "block_size": network.slots,
        "sample_from_anchor": True,
        "mask_token_id": network.mask_token,
        "target_layer_ids": _blocks(network, target),
        "num_target_layers": target.config.layers,
        "num_anchors": 512,  # DeepSpec's class needs the key. It bears on training alone.
        **_markov(network),
    }


def _specforge(network: EagleConfig, size: int, target: Target) -> Json:
    """norm_output is left out: SpecForge and the engines mean different things by it."""
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        **write_decoder(dataclasses.replace(network.decoder, head_norms=False)),
        "draft_vocab_size": size,
        "ttt_length": network.drafts,
        "norm_before_fc": network.joint_norm,
        "fc_norm": network.tap_norms,
        # SGLang reads the first of these, and vLLM the second, which counts from the embedding.
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": list(network.taps)},
        "eagle_aux_hidden_state_layer_ids": [tap + 1 for tap in network.taps],
    }


def _speculators(network: Network, size: int, target: Target) -> Json:
    kind, taps = method(network), [tap + 1 for tap in network.taps]
    own: Json
    if isinstance(network, EagleConfig):
        own = {
            "eagle_aux_hidden_state_layer_ids": taps,
            "num_aux_hidden_states": len(taps),
            "norm_before_fc": network.joint_norm,
            "fc_norm": network.tap_norms,
            "norm_before_residual": network.normed_residual,
            "norm_output": network.normed_feedback,
        }
    else:
        own = {
            "aux_hidden_state_layer_ids": taps,
            "block_size": network.slots,
            "mask_token_id": network.mask_token,
            "sample_from_anchor": network.shifted,
            "sliding_window_non_causal": not network.causal_windows,
            **(_markov(network) if kind == "dspark" else {}),
        }
    layers = write_decoder(network.decoder)
    if count := own.pop("num_aux_hidden_states", None):  # vLLM passes on only the layers' keys.
        layers["num_aux_hidden_states"] = count
    names = {
        "eagle3": "Eagle3DraftModel",
        "dflash": "DFlashDraftModel",
        "dspark": "DSparkDraftModel",
    }
    architectures = read_json(target.folder / "config.json").get("architectures") or []
    return {
        "architectures": [names[kind]],
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": network.drafts}],
            "verifier": {"name_or_path": target.origin, "architectures": architectures},
        },
        "transformer_layer_config": layers,
        "draft_vocab_size": size,
        **own,
    }


@dataclasses.dataclass(frozen=True)
class Layout:
    networks: tuple[type, ...]
    config: Callable[..., Json]  # From the network, the size of its vocabulary, and the target.
    tables: tuple[str, ...] = ()  # Of embed_tokens and lm_head, those that it stores.
    renames: tuple[tuple[str, str], ...] = ()  # Our prefixes, and its own for them.


_BOTH = ("embed_tokens", "lm_head")
LAYOUTS = {
    "zlab": Layout((BlockConfig,), _zlab),
    "deepspec": Layout((BlockConfig,), _deepspec, _BOTH),
    "specforge": Layout((EagleConfig,), _specforge, _BOTH, (("layers.0.", "midlayer."),)),
    "speculators": Layout((BlockConfig, EagleConfig), _speculators, _BOTH),
}
