"""Where released drafters name or hold a tensor otherwise than we do."""

import re

import numpy as np

from specjax.target.checkpoint import Checkpoint
from specjax.target.mtp import StoredHead

Tensors = dict[str, np.ndarray]

_DFLASH2 = {  # Our names, or their ends, and the released ones.
    "selector.predecessors": "candidate_selector.predecessor_codebook",
    "selector.successors.weight": "candidate_selector.successor_codebook",
    "selector.state_proj.weight": "candidate_selector.hidden_projection.weight",
    "_conv.dynamic_taps.weight": "_conv.kernel_projection.weight",
    "_conv.static_taps": "_conv.base_kernel",
}
_ALIASES = {  # Patterns of released names, and what we have there.
    r"^midlayer\.": "layers.0.",  # EAGLE-3's authors' and SpecForge's.
    r"^logit_head\.": "",  # Early SpecForge's.
    r"^aux_norm_low\.": "fc_norm.0.",  # Early EAGLE-3.1's.
    r"^aux_norm_mid\.": "fc_norm.1.",
    r"^aux_norm_high\.": "fc_norm.2.",
    r"^(markov_w[12]|gate_proj|joint_proj)\.": r"markov_head.\1.",  # Model-Optimizer's.
    r"^confidence_proj\.": "confidence_head.proj.",
    r"_codebook\.weight$": "_codebook",  # As z-lab's class saves them.
    **{re.escape(theirs): ours for ours, theirs in _DFLASH2.items()},
}
# DFlash2's kernel is [input or output, this slot or the one before, D]. We store it less this.
_IDENTITY_KERNEL = np.array([[[1], [0]], [[1], [0]]], np.float32)


def our_name(stored: str) -> str:
    for pattern, ours in _ALIASES.items():
        stored = re.sub(pattern, ours, stored)
    return stored


def read_as_ours(
    checkpoint: Checkpoint | StoredHead, stored: str, shape: tuple[int, ...]
) -> np.ndarray:
    if not stored.endswith(".base_kernel"):
        return checkpoint.read(stored, shape)
    kernel = checkpoint.read(stored, (2, 2, shape[-1])).astype(np.float32)
    return (kernel - _IDENTITY_KERNEL).reshape(shape)


def as_released(tensors: Tensors, renames: tuple[tuple[str, str], ...]) -> Tensors:
    """`renames` are one layout's own: parts of our names, and what it has there."""
    released = {}
    for name, tensor in tensors.items():
        if name.endswith(".static_taps"):  # In bfloat16, adding 1 would round away what was learnt.
            tensor = tensor.astype(np.float32).reshape(2, 2, -1) + _IDENTITY_KERNEL
        for ours, theirs in (*_DFLASH2.items(), *renames):
            name = name.replace(ours, theirs)
        released[name] = tensor
    return released
