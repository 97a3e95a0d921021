"""Finds a model's files, in a folder or on the hub, and reads its safetensors strictly."""

import contextlib
import functools
import hashlib
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors

from specjax.io.documents import read_json
from specjax.io.errors import UserError, first_line, require
from specjax.ops.quantized import Stored
from specjax.target import fp8

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WEIGHT_FILES = ("model*.safetensors", INDEX)
_TYPES: dict[str, Any] = {
    **{"BF16": ml_dtypes.bfloat16, "F16": "<f2", "F32": "<f4", "F64": "<f8"},
    **{"I32": "<i4", "I64": "<i8", "BOOL": bool, **fp8.TYPES},
}
# Multimodal releases nest the language model. An adapter's names have a prefix of their own.
_NESTED = re.compile(r"^(base_model\.model\.)?(?:model\.language_model\.|language_model\.model\.)")
# Tensors that text does not need: other modalities, and what follows from the config.
_IDLE = re.compile(
    r"^(model\.)?(visual|vision_\w+|audio_\w+|embed_(vision|audio)|multi_modal_projector)\."
    r"|inv_freq$"
)
_FUSED = re.compile(r".*\.experts\.(gate_up|gate|up|down)_proj(\.weight)?")


def _is_whole(folder: Path, patterns: Sequence[str]) -> bool:
    if (folder / ADAPTER_CONFIG).exists():
        return ADAPTER_WEIGHTS not in patterns or (folder / ADAPTER_WEIGHTS).exists()
    if INDEX not in patterns:
        return (folder / "config.json").exists()
    try:
        return all(file.exists() for file in weight_files(folder))
    except UserError:
        return False


def _from_hub(name: str, patterns: Sequence[str]) -> Path:
    """A whole cached copy, else a download, else whatever is cached if it has the weights."""
    import huggingface_hub

    snapshot = functools.partial(
        huggingface_hub.snapshot_download, name, allow_patterns=[*patterns]
    )
    with contextlib.suppress(OSError):
        if _is_whole(folder := Path(snapshot(local_files_only=True)), patterns):
            return folder
    try:
        return Path(snapshot())
    except OSError:
        for file in ("config.json", ADAPTER_CONFIG):
            config = huggingface_hub.try_to_load_from_cache(name, file)
            if isinstance(config, str) and _is_whole(Path(config).parent, patterns):
                return Path(config).parent
        raise


def locate(name: str, patterns: Sequence[str], role: str) -> Path:
    """The folder of a path or a hub id, with the files that match `patterns`."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    require(not path.is_file(), f"The {role} {name} is a file. Give the folder that holds it.")
    unknown = f"The {role} {name!r} is neither a folder nor a model that the hub would give us"
    require(bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)), f"{unknown}. Check the path.")
    try:
        return _from_hub(name, patterns)
    except Exception as error:  # The hub's client raises its own types, httpx's and OSError.
        raise UserError(
            f"{unknown} ({first_line(error)}). Check the name and the network; for a gated model, "
            "run `hf auth login`."
        ) from None


def fetch(name: str, folder: Path, file: str) -> bool:
    """Whether a model's `folder` has the file, after asking the hub if it came from there."""
    if (folder / file).exists() or Path(name).is_dir():
        return (folder / file).exists()
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(name, file, revision=folder.name)
    except huggingface_hub.errors.RemoteEntryNotFoundError:
        return False
    except Exception as error:  # The hub's client raises its own types, httpx's and OSError.
        raise UserError(f"{file} of {name} cannot be fetched ({first_line(error)}).") from None
    return True


def origin(name: str) -> str:
    """The hub id, or the absolute path."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name


def stem(name: object) -> str:
    """A hub id, its folder in the hub's cache and a folder of the same name are one model."""
    path = str(name).rstrip("/").partition("/snapshots/")[0]
    return path.rpartition("/")[2].rpartition("--")[2].lower()


def shards_by_tensor(folder: Path) -> dict[str, str]:
    """The file of each tensor, by its index."""
    require(
        (folder / INDEX).exists(),
        f"{folder} has no {SINGLE} or {INDEX}. Weights are read from safetensors only.",
    )
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise UserError(f"{folder / INDEX} has no weight_map. Download the model again.")
    for shard in shards.values():
        require(
            Path(str(shard)).name == shard, f"{folder / INDEX} points outside its folder: {shard}"
        )
    return {text_name(name): shard for name, shard in shards.items()}


def weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    return [folder / shard for shard in sorted(set(shards_by_tensor(folder).values()))]


def text_name(name: str) -> str:
    """What a tensor would be called in a model of text alone."""
    return _NESTED.sub(r"\1model.", name).replace("language_model.lm_head.", "lm_head.")


class Place(NamedTuple):
    """Where a tensor lies."""

    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int


def _layout(file: Path) -> dict[str, Place]:
    """safetensors checks the file, but gives NumPy no FP8."""
    require(file.exists(), f"The weight file {file} is missing. Download or copy it again.")
    try:
        with safetensors.safe_open(file, "np") as opened, file.open("rb") as raw:
            size = int.from_bytes(raw.read(8), "little")
            header = json.loads(raw.read(size))
            entries = {name: header[name] for name in opened.offset_keys()}
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(
            f"The weight file {file} is truncated or damaged ({error}). Download or copy it again."
        ) from None
    return {
        name: Place(
            file, entry["dtype"], tuple(entry["shape"]), 8 + size + entry["data_offsets"][0]
        )
        for name, entry in entries.items()
    }


def stored_bytes(file: Path) -> dict[str, np.ndarray]:
    """A file's tensors as they are named and typed there, mapped rather than read."""
    tensors: dict[str, np.ndarray] = {}
    for name, (_, dtype, shape, offset) in _layout(file).items():
        require(dtype in _TYPES, f"{file}: {name} is quantised ({dtype}), so we cannot copy it.")
        tensors[name] = np.memmap(file, _TYPES[dtype], "r", offset, shape)
    return tensors


def _each_expert(name: str, fused: Place) -> dict[str, Place]:
    """transformers 5 may save a layer's experts as one tensor. These are its parts' usual names."""
    home, _, leaf = name.removesuffix(".weight").rpartition(".")
    parts = leaf.split("_")[:-1]
    if len(fused.shape) != 3 or fused.dtype not in _TYPES:
        return {name: fused}
    shape = (fused.shape[1] // len(parts), fused.shape[2])
    size = math.prod(shape) * np.dtype(_TYPES[fused.dtype]).itemsize
    names = (f"{home}.{e}.{part}_proj.weight" for e in range(fused.shape[0]) for part in parts)
    return {
        n: fused._replace(shape=shape, offset=fused.offset + i * size) for i, n in enumerate(names)
    }


class Checkpoint:
    """A folder's tensors. A missing, misshapen or unused one is an error, never a default."""

    def __init__(
        self,
        folder: Path,
        files: Sequence[Path] = (),  # By default, the folder's model.
        scale_block: tuple[int, int] | None = None,  # Of FP8 weights.
    ) -> None:
        self._folder, self._scale_block = folder, scale_block
        self._stored: dict[str, Place] = {}
        self._samples: dict[str, bytes] = {}
        for file in files or weight_files(folder):
            self._stored |= {text_name(name): own for name, own in _layout(file).items()}
        for name in [name for name in self._stored if _FUSED.fullmatch(name)]:
            self._stored |= _each_expert(name, self._stored.pop(name))

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    @property
    def names(self) -> list[str]:
        return sorted(self._stored)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._stored[name].shape

    def _load(self, name: str) -> np.ndarray:
        file, dtype, shape, offset = self._stored[name]
        require(
            dtype in _TYPES,
            f"{file}: {name} is quantised ({dtype}). Use the model's FP8 or unquantised weights.",
        )
        self.pass_over(name)
        return np.fromfile(file, _TYPES[dtype], math.prod(shape), offset=offset).reshape(shape)

    def _tensor(self, name: str) -> Stored:
        stored, tensor = self._stored[name], self._load(name)
        if stored.dtype not in fp8.TYPES:
            return tensor
        scales = [name + end for end in fp8.SCALES if name + end in self]
        require(
            bool(scales) and tensor.ndim == 2,
            f"{stored.file}: {name} is FP8, but is no matrix with a {name}{fp8.SCALES[0]}.",
        )
        return fp8.scaled(tensor, self._load(scales[0]), self._scale_block, name)

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return np.asarray(self.read_stored(name, shape))

    def read_stored(self, name: str, shape: tuple[int, ...]) -> Stored:
        """A quantised matrix stays so."""
        require(name in self, f"{self._folder} lacks the tensor {name}, which its config needs.")
        stored = self._stored[name]
        require(
            stored.shape == shape,
            f"{stored.file}: {name} has shape {list(stored.shape)}, but its config implies "
            f"{list(shape)}.",
        )
        tensor, size = self._tensor(name), math.prod(shape)
        sample = tensor.take(np.arange(0, size, size // 4096 | 1))
        self._samples[name] = sample.astype(np.float32).tobytes()
        return tensor

    def pass_over(self, name: str) -> None:
        """Counts a tensor as used."""
        self._samples.setdefault(name, b"")

    def unread(self) -> list[str]:
        return [
            name
            for name in self.names
            if not (
                name in self._samples or _IDLE.search(name) or name.endswith(fp8.ACTIVATION_SCALES)
            )
        ]

    def require_all_read(self) -> None:
        unused = self.unread()
        require(
            not unused,
            f"{self._folder} has {len(unused)} tensors that its config gives no use for, such as "
            f"{', '.join(unused[:3])}.",
        )

    def fingerprint(self) -> str:
        """A digest of values from all over each tensor read, however sharded or widened."""
        samples = (sample for _, sample in sorted(self._samples.items()))
        return hashlib.sha256(b"".join(samples)).hexdigest()[:16]
