"""Finds and opens a drafter's weights: safetensors, PyTorch's own file, or GGUF."""

import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy

from specjax.formats import gguf_file
from specjax.io.errors import UserError, require
from specjax.io.files import local_path
from specjax.io.imports import revealed
from specjax.target.checkpoint import WEIGHT_FILES, Checkpoint, locate

PICKLED = "pytorch_model.bin"
PICKLES = "pytorch_model*.bin"
_MASK_EMBEDDING = "mask_embedding.pt"
_FIRST_SAFE_TORCH = "2.6"  # Before it, weights_only could be made to run code (CVE-2025-32434).


def _has_safetensors(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in WEIGHT_FILES)


def _is_pickled(folder: Path) -> bool:
    return any(folder.glob(PICKLES)) and not _has_safetensors(folder)


def _download(name: str) -> Path:
    """The folder of a hub id with its safetensors, or only failing those with PyTorch's file."""
    import huggingface_hub

    folder = locate(name, ("config.json", _MASK_EMBEDDING, *WEIGHT_FILES), "drafter")
    if _has_safetensors(folder):
        return folder
    try:
        return Path(huggingface_hub.hf_hub_download(name, PICKLED)).parent
    except Exception as error:  # The hub's client raises its own types, httpx's and OSError.
        raise UserError(
            f"The hub gave us neither model.safetensors nor {PICKLED} of {name} "
            f"({type(error).__name__}). Check the name and the network."
        ) from None


def _convert_pickle(pickled: Path, converted: Path) -> None:
    try:
        with revealed("torch"):
            import safetensors.torch
            import torch
    except ImportError:
        raise UserError(
            f"{pickled} is a pickle, which only PyTorch can read safely. Run `pip install torch` "
            "and try again; `specjax export` then writes a copy that needs no PyTorch."
        ) from None
    require(
        torch.__version__ >= _FIRST_SAFE_TORCH,  # Its type compares as a version, not as text.
        f"{pickled} is a pickle, which PyTorch reads safely only from {_FIRST_SAFE_TORCH} on. Run "
        "`pip install --upgrade torch`.",
    )
    try:
        tensors = torch.load(pickled, map_location="cpu", weights_only=True)
        separate = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        safetensors.torch.save_file(separate, converted)
    except Exception:  # A damaged pickle can raise almost anything.
        raise UserError(
            f"{pickled} is damaged, or holds more than named tensors, so PyTorch's weights_only "
            "loader cannot read it. Download it again, or ask its "
            "authors for safetensors."
        ) from None


def _convert_gguf(source: Path, converted: Path) -> None:
    tensors = gguf_file.read_tensors(source)
    safetensors.numpy.save_file({k: np.ascontiguousarray(x) for k, x in tensors.items()}, converted)


def _converted(home: Path, files: list[Path], convert: Callable[[Path, Path], None]) -> Checkpoint:
    """Of copies in safetensors, which last as long as it does."""
    scratch = tempfile.TemporaryDirectory()
    copies = [Path(scratch.name, file.name) for file in files]
    for file, copy in zip(files, copies, strict=True):
        convert(file, copy)
    checkpoint = Checkpoint(home, copies)
    weakref.finalize(checkpoint, scratch.cleanup)
    return checkpoint


def open_weights(name: str, config: Path) -> Checkpoint:
    """Of the drafter `name`, which the file `config` describes."""
    if config.suffix == gguf_file.SUFFIX:
        return _converted(config, [config], _convert_gguf)
    folder = config.parent
    is_here = local_path(name).is_dir() or name == "bundled" or _is_pickled(folder)
    folder = folder if is_here else _download(name)
    require(
        not (folder / _MASK_EMBEDDING).exists(),
        f"{name} has a {_MASK_EMBEDDING} in place of its mask token's, which is not supported.",
    )
    if _is_pickled(folder):
        return _converted(folder, sorted(folder.glob(PICKLES)), _convert_pickle)
    return Checkpoint(folder)
