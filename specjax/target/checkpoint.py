"""Finds a model's files, in a folder or on the hub, and reads its safetensors strictly."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes  # noqa: F401  Teaches NumPy, and so safetensors, about bf16.
import numpy as np
import safetensors

from specjax.io.documents import read_json
from specjax.io.errors import UserError, require

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
WEIGHT_FILES = ("model*.safetensors", _INDEX)


def _is_whole(folder: Path, patterns: Sequence[str]) -> bool:
    if _INDEX not in patterns:
        return (folder / "config.json").exists()
    try:
        return all(file.exists() for file in _weight_files(folder))
    except UserError:
        return False


def _from_hub(name: str, patterns: Sequence[str]) -> Path:
    """A whole cached copy, else a download, else whatever is cached if it has the weights."""
    import huggingface_hub

    fetch = functools.partial(huggingface_hub.snapshot_download, name, allow_patterns=[*patterns])
    with contextlib.suppress(OSError):
        if _is_whole(folder := Path(fetch(local_files_only=True)), patterns):
            return folder
    try:
        return Path(fetch())
    except OSError:
        config = huggingface_hub.try_to_load_from_cache(name, "config.json")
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
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"{unknown} ({reason}). Check the name and the network; for a gated model, run "
            "`hf auth login`."
        ) from None


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    require(
        (folder / _INDEX).exists(),
        f"{folder} has no {_SINGLE} or {_INDEX}. Weights are read from safetensors only.",
    )
    shards = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise UserError(f"{folder / _INDEX} has no weight_map. Download the model again.")
    for shard in shards.values():
        require(
            Path(str(shard)).name == shard, f"{folder / _INDEX} points outside its folder: {shard}"
        )
    return [folder / shard for shard in sorted(set(shards.values()))]


class Checkpoint:
    """A folder's tensors. A missing, misshapen or unused one is an error, never a default."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._homes: dict[str, Path] = {}
        self._samples: dict[str, bytes] = {}
        for file in _weight_files(folder):
            require(file.exists(), f"The weight file {file} is missing. Download or copy it again.")
            try:
                with safetensors.safe_open(file, "np") as opened:
                    self._homes.update(dict.fromkeys(opened.keys(), file))
            except (safetensors.SafetensorError, OSError) as error:
                raise UserError(
                    f"The weight file {file} is truncated or damaged ({error}). Download or copy "
                    "it again."
                ) from None

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    @property
    def names(self) -> list[str]:
        return sorted(self._homes)

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        require(name in self, f"{self._folder} lacks the tensor {name}, which its config needs.")
        # Opened for each tensor, so that the pages read so far do not stay in our memory.
        with safetensors.safe_open(self._homes[name], "np") as opened:
            stored = opened.get_slice(name)
            require(
                tuple(stored.get_shape()) == shape,
                f"{self._homes[name]}: {name} has shape {stored.get_shape()}, but its config "
                f"implies {list(shape)}.",
            )
            require(
                stored.get_dtype() in ("BF16", "F16", "F32", "F64", "I32", "I64", "BOOL"),
                f"{self._homes[name]}: {name} is quantised ({stored.get_dtype()}). Use the "
                "model's unquantised weights.",
            )
            tensor = opened.get_tensor(name)
        flat = tensor.reshape(-1)
        self._samples[name] = flat[:: flat.size // 4096 | 1].astype(np.float32).tobytes()
        return tensor

    def require_all_read(self) -> None:
        # Old Llama files store the rotary frequencies, which follow from the config.
        unused = [n for n in self._homes if n not in self._samples and not n.endswith("inv_freq")]
        require(
            not unused,
            f"{self._folder} has {len(unused)} tensors that its config gives no use for, such as "
            f"{', '.join(sorted(unused)[:3])}.",
        )

    def fingerprint(self) -> str:
        """A digest of values from all over each tensor read, however sharded or widened."""
        samples = (sample for _, sample in sorted(self._samples.items()))
        return hashlib.sha256(b"".join(samples)).hexdigest()[:16]
