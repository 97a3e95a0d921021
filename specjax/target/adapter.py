"""A PEFT LoRA adapter, merged into its base's weights as they are read.

W + s·BA, where s is α/r (arXiv 2106.09685) or α/√r (rsLoRA, arXiv 2312.03732). DoRA (arXiv
2402.09353) then gives each row a learned length. The sum is float32: rounding it to the base's
bf16 would lose much of a small update.
"""

import functools
import hashlib
import json
import re
from pathlib import Path
from typing import Protocol

import numpy as np

from specjax.io.documents import read_json
from specjax.io.errors import UserError, require
from specjax.ops.quantized import Stored
from specjax.target.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint, origin

_PREFIX = "base_model.model."
_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj")
# Keys that, when set, make an adapter something other than a sum with its base's weights.
_UNMERGEABLE = (
    *("alora_invocation_tokens", "layer_replication", "trainable_token_indices", "use_qalora"),
    *("use_bdlora", "arrow_config", "kasa_config", "fan_in_fan_out"),
)


class Base(Protocol):
    """The tensors that an adapter is merged into."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray: ...

    def read_stored(self, name: str, shape: tuple[int, ...]) -> Stored: ...

    def pass_over(self, name: str) -> None: ...


class Adapter:
    def __init__(self, folder: Path, name: str) -> None:
        self.name, self.folder, self.origin = name, folder, origin(name)
        path = folder / ADAPTER_CONFIG
        require(path.exists(), f"{name} is not a PEFT adapter: it has no {ADAPTER_CONFIG}.")
        self._config = config = read_json(path)
        self.base = str(config.get("base_model_name_or_path") or "")
        kind = str(config.get("peft_type", "LORA"))
        require(kind.upper() == "LORA", f"{path}: peft_type is {kind}, and we merge only LORA.")
        for key in _UNMERGEABLE:
            require(not config.get(key), f"{path}: an adapter with {key} cannot be merged.")
        start = str(config.get("init_lora_weights"))
        require(
            not start.lower().startswith(("pissa", "olora", "corda", "loftq", "lora_ga", "astra")),
            f"{path}: init_lora_weights is {start}, which changed the base's weights too. Save it "
            "with PEFT's path_initial_model_for_weight_conversion, or merge it there.",
        )
        require(
            isinstance(config.get("lora_alpha"), int | float), f"{path}: lora_alpha is no number."
        )

    @functools.cached_property
    def _tensors(self) -> Checkpoint:
        file = self.folder / ADAPTER_WEIGHTS
        require(file.exists(), f"{self.name} has no {file.name}. We read safetensors only.")
        return Checkpoint(self.folder, files=[file])

    def _shape(self, name: str) -> tuple[int, ...]:
        """Empty if the adapter has no such tensor."""
        stored = _PREFIX + name
        return self._tensors.shape(stored) if stored in self._tensors else ()

    def _read(self, name: str, *shape: int) -> np.ndarray:
        if self._shape(name) not in (shape, ()):
            raise self._other_base(f"{name} has shape {list(self._shape(name))}, not {list(shape)}")
        return self._tensors.read(_PREFIX + name, shape)

    def _other_base(self, symptom: str) -> UserError:
        return UserError(
            f"The adapter {self.name} is for another base ({self.base or 'unnamed'}): {symptom}. "
            "Give its own base as --target."
        )

    @property
    def unties(self) -> bool:
        """Whether the head and the embedding may differ, although the base shares one matrix."""
        return any(
            n.startswith((_PREFIX + _HEAD, _PREFIX + _EMBEDDING)) for n in self._tensors.names
        )

    @property
    def vocabulary(self) -> int | None:
        """The size of its own embedding, which may have tokens that the base lacks."""
        shapes = (self._shape(f"{_EMBEDDING}{part}.weight") for part in ("", ".base_layer"))
        return next((shape[0] for shape in shapes if shape), None)

    def _scale(self, module: str, rank: int) -> np.float32:
        patterns = (self._config.get("alpha_pattern") or {}).items()
        matches = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(matches, self._config["lora_alpha"])
        return np.float32(alpha / (rank**0.5 if self._config.get("use_rslora") else rank))

    def _factors(self, a: str, b: str, outputs: int, inputs: int) -> tuple[np.ndarray, np.ndarray]:
        rank = self._shape(a)[0]
        down, up = self._read(a, rank, inputs), self._read(b, outputs, rank)
        return down.astype(np.float32), up.astype(np.float32)

    def _expert_update(
        self, module: str, outputs: int, inputs: int, count: int
    ) -> np.ndarray | None:
        """transformers 5 stacks a layer's experts, with gate and up fused, and PEFT adapts that."""
        if not (match := _EXPERT.fullmatch(module)):
            return None
        home, index, part = match[1], int(match[2]), match[3]
        fused, rows = ("down_proj", outputs) if part == "down" else ("gate_up_proj", 2 * outputs)
        for wrapper in (home, f"{home}.base_layer"):  # Which is which shows only in the shapes.
            a, b = (f"{wrapper}.lora_{side}.weight" for side in "AB")
            if self._shape(a)[1:] == (inputs,) and self._shape(b)[:1] == (rows,):
                downs, ups = self._factors(a, b, rows, inputs)
                down = downs.reshape(count, -1, inputs)[index]
                up = ups[outputs:] if part == "up" else ups[:outputs]
                return self._scale(f"{home}.{fused}", len(down)) * up[:, index::count] @ down
        return None

    def _update(self, module: str, outputs: int, inputs: int, experts: int) -> np.ndarray | None:
        if self._shape(a := f"{module}.lora_embedding_A"):
            down, up = self._factors(a, f"{module}.lora_embedding_B", inputs, outputs)
            return (self._scale(module, len(down)) * up @ down).T
        if self._shape(a := f"{module}.lora_A.weight"):
            down, up = self._factors(a, f"{module}.lora_B.weight", outputs, inputs)
            return self._scale(module, len(down)) * up @ down
        return self._expert_update(module, outputs, inputs, experts)

    def read(
        self, base: Base, tied: bool, experts: int, name: str, shape: tuple[int, ...]
    ) -> np.ndarray:
        """The merged tensor. If the base is `tied`, its embedding is its head."""
        module, _, leaf = name.rpartition(".")
        in_base = _EMBEDDING if tied and module == _HEAD else module
        copies = (name, f"{module}.base_layer.{leaf}", f"{in_base}.base_layer.{leaf}")
        if copy := next(filter(self._shape, copies), None):  # The adapter trained all of it.
            tensor = self._read(copy, *shape)
            base.pass_over(f"{in_base}.{leaf}")
        else:
            tensor = base.read(f"{in_base}.{leaf}", shape)
        if len(shape) != 2 or (update := self._update(module, *shape, experts)) is None:
            return tensor
        merged = np.float32(tensor) + update
        if self._shape(lengths := f"{module}.lora_magnitude_vector"):
            rows = merged.T if module == _EMBEDDING else merged
            stretch = np.float32(self._read(lengths, len(rows))) / np.linalg.norm(rows, axis=1)
            rows *= stretch[:, None]  # In place, and so in `merged`.
        return merged

    def require_all_read(self) -> None:
        if unused := self._tensors.unread():
            raise self._other_base(f"{len(unused)} tensors have no place, such as {unused[0]}")

    def fingerprint(self, base: str) -> str:
        scales = [self._config.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
        parts = json.dumps([base, self._tensors.fingerprint(), scales], sort_keys=True)
        return hashlib.sha256(parts.encode()).hexdigest()[:16]
