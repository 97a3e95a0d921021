"""The arithmetic of training, from shapes alone. Attention and recomputation are left out."""

from specjax.drafters.blueprint import Blueprint
from specjax.target.config import DecoderConfig

# Dense bfloat16 TFLOP/s, by the makers' sheets. The first name that a device's kind has counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
}


def peak_flops(device_kind: str) -> float | None:
    return next((1e12 * peak for name, peak in _PEAKS.items() if name in device_kind), None)


def layer_parameters(shape: DecoderConfig) -> int:
    """In the matrices of all its layers that one token uses."""
    attention, sparse = (
        2 * (shape.heads + shape.kv_heads) * shape.head_dim,
        len(shape.sparse_layers),
    )
    inner = (
        shape.layers - sparse
    ) * shape.mlp_width + sparse * shape.active_experts * shape.expert_width
    return shape.width * (3 * inner + shape.layers * attention)


def model_parameters(shape: DecoderConfig) -> int:
    return layer_parameters(shape) + shape.vocabulary * shape.width


def head_parameters(blueprint: Blueprint) -> int:
    shape = blueprint.network.decoder
    return (shape.vocabulary if blueprint.ids is None else len(blueprint.ids)) * shape.width


def whole_blocks(blueprint: Blueprint, anchors: float, unrolled_share: float) -> float:
    """The anchors that would cost as much if every one were unrolled."""
    return anchors * (unrolled_share + (1 - unrolled_share) / blueprint.network.drafts)


def sequence_flops(
    blueprint: Blueprint, per_position: float, per_token: float, anchors: float, tokens: float
) -> float:
    """Of training on one sequence: 6 for each use of a trained weight, and 4 of a frozen one.

    `per_position` parameters run at each position that an anchor drafts, and `per_token` at each
    token of the sequence.
    """
    positions = anchors * getattr(blueprint.network, "slots", blueprint.network.drafts)
    frozen = 0 if blueprint.own_head else head_parameters(blueprint)
    return (6 * per_position + 4 * frozen) * positions + 6 * per_token * tokens


def trained_parameters(blueprint: Blueprint) -> tuple[int, int]:
    """Those that run at each drafted position, and at each token of the sequence."""
    shape, head = blueprint.network.decoder, blueprint.own_head * head_parameters(blueprint)
    return layer_parameters(shape) + head, len(blueprint.network.taps) * shape.width**2


def training_flops(
    blueprint: Blueprint, target: DecoderConfig, anchors: float, tokens: float, is_online: bool
) -> float:
    """With the target's forward pass, if the hidden states are not cached."""
    flops = sequence_flops(blueprint, *trained_parameters(blueprint), anchors, tokens)
    return flops + is_online * 2 * model_parameters(target) * tokens
