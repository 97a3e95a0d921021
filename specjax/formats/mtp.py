"""A model's MTP head: named as a drafter, and written back into a copy of the model."""

import dataclasses
import json
import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

from specjax.drafters.blueprint import Blueprint, MtpConfig
from specjax.formats.tensor_names import Tensors
from specjax.io.documents import Json, read_json
from specjax.io.errors import UserError, require
from specjax.io.files import local_path
from specjax.target.card import ModelCard, open_card
from specjax.target.checkpoint import INDEX, SINGLE, locate, stored_bytes, weight_files
from specjax.target.mtp import StoredHead, layout_of

_NAME = "mtp"
_SHARD = "model-mtp.safetensors"
_STEPS = 3  # That training unrolls, as in FastMTP (arXiv 2509.18362).
_SIDE_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py")


def names_head(name: str) -> bool:
    """Whether a drafter's name is mtp or mtp:MODEL. A folder of that name comes first."""
    return name.partition(":")[0] == _NAME and not local_path(name).is_dir()


def has_head(card: ModelCard) -> bool:
    try:
        StoredHead(card)
    except UserError:
        return False
    return True


def open_head(name: str, target: ModelCard) -> tuple[Blueprint, StoredHead]:
    """The target's own head, or with mtp:MODEL that of another model of the same shape."""
    origin = name.partition(":")[2]
    owner = open_card(origin) if origin else target
    head, layout = StoredHead(owner), str(owner.architecture.mtp_layout)
    require(
        layout == target.architecture.mtp_layout
        and owner.architecture.mtp_layer == target.architecture.mtp_layer
        and (owner.config.width, owner.config.vocabulary)
        == (target.config.width, target.config.vocabulary),
        f"The MTP head of {owner.identity.name} is for another model than {target.identity.name}: "
        "their families or sizes differ.",
    )
    shape = dataclasses.replace(target.config, windows=(0,), sparse_layers=())
    network = MtpConfig(shape, (target.config.layers,), _STEPS, layout)
    return Blueprint(network, budget=_STEPS + 1), head


def _changed(tensors: Tensors, target: ModelCard) -> Tensors:
    """By stored names, those that differ from the target's by more than a drafter's rounding."""
    layout, layers = layout_of(target), target.config.layers
    head = StoredHead(target) if has_head(target) else None
    changed = {}
    for name, tensor in tensors.items():
        own = head.read(name, tensor.shape) if head else None
        if own is None or not np.array_equal(own.astype(tensor.dtype), tensor):
            changed[layout.stored(name, layers)] = tensor
    return changed


def _link(source: Path, copy: Path) -> None:
    try:
        os.link(source.resolve(), copy)
    except OSError:  # Another file system.
        shutil.copyfile(source, copy)


def _with_head_key(document: Json, key: str) -> Json:
    inner = document.get("text_config")
    if isinstance(inner, dict):
        return document | {"text_config": _with_head_key(inner, key)}
    return document | {key: document.get(key) or 1}


def write_model(tensors: Tensors, target: ModelCard, folder: Path, marks: Json) -> None:
    """A copy of the target with this head, and `marks` in its config. Other shards are linked."""
    home = locate(target.origin, ("model*.safetensors", INDEX, *_SIDE_FILES), "target")
    changed, size = _changed(tensors, target), 0
    shard_of: dict[str, str] = {}
    config = read_json(home / "config.json")
    require(
        not (changed and "quantization_config" in config),
        f"{target.identity.name} is quantised, and rounding a tuned head to match would lose much "
        "of what it learnt. Export with the unquantised model as --target, then quantise that.",
    )
    for file in weight_files(home):
        stored = stored_bytes(file)
        name = "model-text.safetensors" if file.name == SINGLE else file.name
        if replaced := stored.keys() & changed.keys():
            stored |= {key: changed.pop(key).astype(stored[key].dtype) for key in replaced}
            safetensors.numpy.save_file(stored, folder / name, metadata={"format": "pt"})
        else:
            _link(file, folder / name)
        shard_of |= dict.fromkeys(stored, name)
        size += sum(tensor.nbytes for tensor in stored.values())
    if changed:
        require(
            not layout_of(target).among(shard_of, target.config.layers),
            f"The head of {target.identity.name} has fused experts, which are not this drafter's.",
        )
        added = {
            name: np.ascontiguousarray(own, ml_dtypes.bfloat16) for name, own in changed.items()
        }
        safetensors.numpy.save_file(added, folder / _SHARD, metadata={"format": "pt"})
        shard_of |= dict.fromkeys(added, _SHARD)
        size += sum(tensor.nbytes for tensor in added.values())
    for file in {file for pattern in _SIDE_FILES for file in home.glob(pattern)}:
        shutil.copyfile(file, folder / file.name)
    index = {"metadata": {"total_size": size}, "weight_map": shard_of}
    config = _with_head_key(config, layout_of(target).key) | marks
    for name, document in ((INDEX, index), ("config.json", config)):
        (folder / name).write_text(json.dumps(document, indent=1) + "\n")
