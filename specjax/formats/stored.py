"""A trained drafter on disk, ours or a released one, as a blueprint and its tensors."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from specjax.drafters.eagle import EagleConfig
from specjax.drafters.heads import HeadConfig
from specjax.drafters.kinds import BACKBONES, backbone_of, build
from specjax.drafters.learned import Blueprint, Learned
from specjax.formats.released import ALIASES, parse_released
from specjax.io.documents import Format, Json, read_json, understanding
from specjax.io.errors import UserNotice, require
from specjax.io.files import replacing
from specjax.ops.mesh import to_host
from specjax.ops.rotary import Rotary
from specjax.target.checkpoint import WEIGHT_FILES, Checkpoint, locate
from specjax.target.config import DecoderConfig
from specjax.target.loading import Identity, Target

FORMAT = Format("specjax-drafter", 1)
BUNDLED = Path(__file__).parent.parent / "bundled"
EXPORTED_FOR = "specjax_target"  # The key under which an export keeps its target's `Identity`.
_IDS = "draft_token_ids"
_SWITCHES = ("budget", "lookup", "branches", "own_head", "own_embedding", "int8")


def write_tensors(folder: Path, tensors: dict[str, np.ndarray]) -> None:
    with replacing(folder / "model.safetensors") as scratch:
        whole = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        scratch.write_bytes(safetensors.numpy.save(whole, metadata={"format": "pt"}))


def save_drafter(
    folder: Path, blueprint: Blueprint, drafter: Learned, target: Target, training: Json
) -> None:
    """Writes config.json, and model.safetensors with the released drafters' tensor names."""
    tensors = {name: to_host(x).astype(jnp.bfloat16) for name, x in drafter.tensors().items()}
    if blueprint.own_embedding:
        tensors["embed_tokens.weight"] = drafter.embedding.matrix()
    if blueprint.ids is not None:
        tensors[_IDS] = blueprint.ids.astype(np.int32)
    document = {
        "target": dataclasses.asdict(target.identity),
        "target_origin": target.adapter or target.origin,
        **{name: getattr(blueprint, name) for name in _SWITCHES},
        "draft_vocabulary": None if blueprint.ids is None else len(blueprint.ids),
        backbone_of(blueprint): dataclasses.asdict(blueprint.network),
        "training": training,
    }
    if jax.process_index() == 0:
        write_tensors(folder, tensors)
        FORMAT.write(folder / "config.json", document)


def _revived(kind: type, stored: Json) -> Any:
    nested = {"decoder": DecoderConfig, "rotary": Rotary, "head": HeadConfig}
    values = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
    return kind(**values | {k: _revived(nested[k], stored[k]) for k in nested.keys() & stored})


def _ours(document: Json) -> tuple[Blueprint, int | None]:
    name = next((name for name in BACKBONES if name in document), "block")
    switches = {key: document[key] for key in _SWITCHES if key in document}
    network = _revived(BACKBONES[name][0], document[name])
    return Blueprint(network, **switches), document["draft_vocabulary"]


def find_drafter(name: str) -> Path:
    files = ("config.json", *WEIGHT_FILES)
    folder = BUNDLED if name == "bundled" else locate(name, files, "drafter")
    require(
        (folder / "config.json").exists(),
        f"{name} is not a drafter: it has no config.json. Give the --output of `specjax train`.",
    )
    return folder


def target_of(name: str) -> str | None:
    """The hub id or folder of the target that a drafter says it is for."""
    document = read_json(find_drafter(name) / "config.json")
    verifier = (document.get("speculators_config") or {}).get("verifier") or {}
    return (
        document.get("target_origin")
        or (document.get("target") or document.get(EXPORTED_FOR) or {}).get("name")
        or document.get("target_model_name_or_path")
        or verifier.get("name_or_path")
    )


class StoredDrafter:
    """Opens a drafter and checks that it suits the target.

    With `strict=False` a broken vocabulary map is kept, and noted in `fault`, for diagnosis.
    """

    def __init__(self, name: str, target: Target, strict: bool = True) -> None:
        self.name, self.folder, self._target = name, find_drafter(name), target
        self.fault: str | None = None
        self.marked_ids: np.ndarray | None = None  # The vocabulary according to t2d.
        path = self.folder / "config.json"
        self.document = read_json(path)
        with understanding(path):
            self.blueprint = self._own(path) if "format" in self.document else self._released(path)
        require(
            not (strict and self.fault), f"{self.fault} `specjax check` looks for the right one."
        )

    def _own(self, path: Path) -> Blueprint:
        blueprint, size = _ours(FORMAT.read(path))
        self._check_target(blueprint, self.document["target"]["layers"], self.document["target"])
        self._open()
        ids = self.read(_IDS, (size,)) if size else None
        return dataclasses.replace(blueprint, ids=self._checked(ids, _IDS))

    def _released(self, path: Path) -> Blueprint:
        released = parse_released(self.document, self._target.config.layers, str(path))
        blueprint = Blueprint(released.network, budget=released.network.drafts + 1)
        self._check_target(blueprint, released.target_layers, self.document.get(EXPORTED_FOR))
        self._open()
        ids = self._checked(self._mapped_ids(released.draft_vocabulary), "i + d2t[i]")
        return self._with_tables(dataclasses.replace(blueprint, ids=ids), released.stores)

    def _open(self) -> None:
        self._checkpoint, self._stored_as = Checkpoint(self.folder), {}
        for stored in self._checkpoint.names:
            prefix = next((prefix for prefix in ALIASES if stored.startswith(prefix)), "")
            self._stored_as[ALIASES.get(prefix, "") + stored.removeprefix(prefix)] = stored

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return self._checkpoint.read(self._stored_as.get(name, name), shape)

    def build(self, blueprint: Blueprint | None = None, trainable: bool = False) -> Learned:
        with understanding(self.folder / "config.json"):
            drafter = build(blueprint or self.blueprint, self.read, self._target, trainable)
        self.require_all_read()
        return drafter

    @property
    def reach(self) -> int | None:
        """The longest sequence that it was trained on, unless a shorter window makes that moot."""
        longest = (self.document.get("training") or {}).get("longest_sequence")
        windows = self.blueprint.network.decoder.windows
        return None if longest and all(0 < window <= longest for window in windows) else longest

    def require_all_read(self) -> None:
        self._checkpoint.require_all_read()

    def _check_target(
        self, blueprint: Blueprint, layers: int | None, made_for: Json | None
    ) -> None:
        shape, here = blueprint.network.decoder, self._target.identity
        sizes = {
            "hidden_size": (shape.width, here.width),
            "vocab_size": (shape.vocabulary, here.vocabulary),
            "num_target_layers": (layers or here.layers, here.layers),
        }
        differences = [f"{key} is {a}, not {b}" for key, (a, b) in sizes.items() if a != b]
        other = made_for["name"] if made_for else "another target"
        require(
            not differences,
            f"The drafter {self.name} was made for {other}, not {here.name}: its "
            f"{'; its '.join(differences)}. Use the drafter ngram, or `specjax train` one.",
        )
        taps = blueprint.network.taps
        require(
            all(isinstance(tap, int) and -1 <= tap <= here.layers for tap in taps) and bool(taps),
            f"The drafter {self.name} reads the outputs of blocks {list(taps)} (target_layer_ids, "
            f"or aux_hidden_state_layer_ids less 1), but {here.name} has {here.layers}.",
        )
        if made_for and Identity(**made_for).fingerprint != here.fingerprint:
            warnings.warn(
                f"The drafter {self.name} was trained for other weights ({made_for['name']}, "
                f"{made_for['fingerprint']}) than these ({here.name}, {here.fingerprint}). The "
                "output is still exact, but fewer drafts may be accepted.",
                UserNotice,
                stacklevel=4,
            )

    def _mapped_ids(self, size: int) -> np.ndarray | None:
        vocabulary = self._target.config.vocabulary
        if "t2d" in self._stored_as:
            self.marked_ids = np.flatnonzero(self.read("t2d", (vocabulary,)))
        if size == vocabulary and "d2t" not in self._stored_as:
            return None
        ids = np.arange(size) + self.read("d2t", (size,))
        return None if np.array_equal(ids, np.arange(vocabulary)) else ids

    def _checked(self, ids: np.ndarray | None, origin: str) -> np.ndarray | None:
        if ids is None:
            return None
        broken = f"The vocabulary map of {self.name} is wrong: {origin} must"
        if ids.min() < 0 or ids.max() >= self._target.config.vocabulary or len(set(ids)) < len(ids):
            self.fault = f"{broken} be distinct tokens of the target."
        elif self.marked_ids is not None and not np.array_equal(np.sort(ids), self.marked_ids):
            self.fault = f"{broken} list the true entries of t2d."
        return ids

    def _with_tables(self, blueprint: Blueprint, stores: tuple[str, ...]) -> Blueprint:
        """Stored copies of the target's embedding and head are not kept twice in memory."""
        decoder = self._target.decoder

        def is_own(name: str, table: Any, ids: np.ndarray | None = None) -> bool:
            if name not in stores and f"{name}.weight" not in self._stored_as:
                return False
            theirs = table.matrix() if ids is None else np.take(table.matrix(), ids, 0, mode="clip")
            return not np.array_equal(self.read(f"{name}.weight", theirs.shape), theirs)

        is_eagle = isinstance(blueprint.network, EagleConfig)
        return dataclasses.replace(
            blueprint,
            own_head=is_eagle or is_own("lm_head", decoder.head, blueprint.ids),
            own_embedding=is_own("embed_tokens", decoder.embedding),
        )
