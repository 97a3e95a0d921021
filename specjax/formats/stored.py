"""A trained drafter on disk, ours or a released one, as a blueprint and its tensors."""

import contextlib
import dataclasses
import typing
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from specjax.drafters.blueprint import Blueprint
from specjax.drafters.kinds import KINDS, build, kind_of
from specjax.drafters.learned import Learned
from specjax.formats import gguf_file
from specjax.formats.mtp import names_head, open_head
from specjax.formats.released import parse_released
from specjax.formats.tensor_names import our_name, read_as_ours
from specjax.formats.weight_files import open_weights
from specjax.io.documents import Format, Json, as_json, read_json, validated
from specjax.io.errors import UserError, UserNotice, require
from specjax.io.files import local_path, replacing
from specjax.ops.mesh import to_host
from specjax.target.card import Identity
from specjax.target.checkpoint import Checkpoint, locate
from specjax.target.loading import Target
from specjax.target.mtp import StoredHead

FORMAT = Format("specjax-drafter", 1)
BUNDLED = Path(__file__).parent.parent / "bundled"
EXPORTED_FOR = "specjax_target"  # The key under which an export keeps its target's `Identity`.
_IDS = "draft_token_ids"
_USUAL_DEPTH = 36
# The rest of a blueprint stands at the top level of our config, whatever fields it gains.
_SWITCHES = {
    name: kind
    for name, kind in typing.get_type_hints(Blueprint).items()
    if name not in ("network", "ids")
}


@dataclasses.dataclass(frozen=True)
class TrainingNotes:
    """What we use of the record that training leaves in a drafter's config."""

    design: Json = dataclasses.field(default_factory=dict)
    engine: str | None = None
    longest_sequence: int | None = None


@dataclasses.dataclass(frozen=True)
class _OwnConfig:
    """Beside these stand `_SWITCHES`, and the network's config under the name of its kind."""

    target: Identity
    draft_vocabulary: int | None
    training: TrainingNotes = TrainingNotes()


@dataclasses.dataclass(frozen=True)
class _ReleasedConfig:
    specjax_target: Identity | None = None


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
        "target_norm": target.norm_digest,
        **{name: as_json(getattr(blueprint, name)) for name in _SWITCHES},
        "draft_vocabulary": None if blueprint.ids is None else len(blueprint.ids),
        kind_of(blueprint).name: dataclasses.asdict(blueprint.network),
        "training": training,
    }
    if jax.process_index() == 0:
        write_tensors(folder, tensors)
        FORMAT.write(folder / "config.json", document)


def _unknown_keys(stored: Json, read: Json) -> Iterator[str]:
    for key, value in stored.items():
        if key not in read:
            yield key
        elif isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in _unknown_keys(value, read[key]))


def _own_blueprint(document: Json, path: Path) -> Blueprint:
    kind = next((kind for name, kind in KINDS.items() if name in document), None)
    if kind is None:
        raise UserError(f"{path} lacks the key {' or '.join(KINDS)}.")
    switches = {name: own for name, own in _SWITCHES.items() if name in document}
    record = dataclasses.make_dataclass("Stored", [(kind.name, kind.config), *switches.items()])
    values = dict(vars(validated(record, document, path)))
    network = values.pop(kind.name)
    unknown = ", ".join(_unknown_keys(document[kind.name], as_json(network)))
    require(
        not unknown, f"{path}: {kind.name} has keys that are unknown: {unknown}. Upgrade specjax."
    )
    shape = network.decoder
    sizes = (network.drafts, shape.heads, shape.kv_heads, shape.head_dim, shape.layers)
    require(min(sizes) > 0, f"{path}: {kind.name} needs drafts, layers and heads.")
    return Blueprint(network, **values)


def find_config(name: str) -> Path:
    """A drafter's config.json, or its GGUF file. From the hub, weights come once that is judged."""
    if name.endswith(gguf_file.SUFFIX) and local_path(name).is_file():
        return local_path(name)
    folder = BUNDLED if name == "bundled" else locate(name, ("config.json",), "drafter")
    for path in (folder / "config.json", folder / gguf_file.IN_A_FOLDER):
        if path.exists():
            return path
    raise UserError(
        f"{name} is not a drafter: it has no config.json. Give the --output of `specjax train`."
    )


def read_config(path: Path) -> Json:
    return gguf_file.read_metadata(path) if path.suffix == gguf_file.SUFFIX else read_json(path)


def read_blueprint(name: str) -> Blueprint:
    """What a drafter's config alone says, with no target and no weights.

    A reduced vocabulary has the right size but not its tokens. Where a released drafter leaves its
    taps to the target's depth, they are those of a usual one.
    """
    path = find_config(name)
    document = read_config(path)
    if "format" in document:
        size = FORMAT.load(path, _OwnConfig).draft_vocabulary
        blueprint = _own_blueprint(document, path)
    else:
        made_for = validated(_ReleasedConfig, document, path).specjax_target
        released = parse_released(
            document, made_for.layers if made_for else _USUAL_DEPTH, str(path)
        )
        size, blueprint = released.draft_vocabulary, released.blueprint
    if not size or size == blueprint.network.decoder.vocabulary:
        return blueprint
    return dataclasses.replace(blueprint, ids=np.arange(size))


def is_export(config: Path) -> bool:
    with contextlib.suppress(UserError):
        return EXPORTED_FOR in read_config(config)
    return False


def target_of(name: str) -> str | None:
    """The hub id or folder of the target that a drafter says it is for."""
    if names_head(name):
        return None
    document = read_config(find_config(name))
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
        self.name, self._target = name, target
        self.fault: str | None = None
        self.marked_ids: np.ndarray | None = None  # The vocabulary according to t2d.
        self.training = TrainingNotes()
        self._checkpoint: Checkpoint | StoredHead
        self._stored_as: dict[str, str] = {}
        if names_head(name):
            self.folder, self.document, self.is_released = target.folder, Json(), True
            self.blueprint, self._checkpoint = open_head(name, target)
            return
        path = find_config(name)
        self.folder, self.document = path.parent, read_config(path)
        self.is_released = "format" not in self.document  # It is in a layout that engines load.
        self.blueprint = self._released(path) if self.is_released else self._own(path)
        require(
            not (strict and self.fault), f"{self.fault} `specjax check` looks for the right one."
        )

    def _own(self, path: Path) -> Blueprint:
        config, blueprint = FORMAT.load(path, _OwnConfig), _own_blueprint(self.document, path)
        self.training = config.training
        self._check_target(blueprint, config.target.layers, config.target)
        self._open(path)
        ids = self.read(_IDS, (config.draft_vocabulary,)) if config.draft_vocabulary else None
        return dataclasses.replace(blueprint, ids=self._checked(ids, _IDS))

    def _released(self, path: Path) -> Blueprint:
        released = parse_released(self.document, self._target.config.layers, str(path))
        blueprint = released.blueprint
        made_for = validated(_ReleasedConfig, self.document, path).specjax_target
        self._check_target(blueprint, released.target_layers, made_for)
        if (taps := list(released.network.taps)) != sorted(taps):
            warnings.warn(
                f"{path} lists its layers out of order. We follow that order, but engines sort "
                "them: serve the copy that `specjax export` writes.",
                UserNotice,
                stacklevel=3,
            )
        self._open(path)
        ids = self._checked(self._mapped_ids(released.draft_vocabulary), "i + d2t[i]")
        return self._with_tables(dataclasses.replace(blueprint, ids=ids), released.stores)

    def _open(self, config: Path) -> None:
        self._checkpoint = checkpoint = open_weights(self.name, config)
        self._stored_as = {our_name(stored): stored for stored in checkpoint.names}

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return read_as_ours(self._checkpoint, self._stored_as.get(name, name), shape)

    def build(self, blueprint: Blueprint | None = None, trainable: bool = False) -> Learned:
        drafter = build(blueprint or self.blueprint, self.read, self._target, trainable)
        self.require_all_read()
        return drafter

    @property
    def reach(self) -> int | None:
        """The longest sequence that it was trained on, unless a shorter window makes that moot."""
        longest, windows = self.training.longest_sequence, self.blueprint.network.decoder.windows
        return None if longest and all(0 < window <= longest for window in windows) else longest

    def require_all_read(self) -> None:
        self._checkpoint.require_all_read()

    def _check_target(
        self, blueprint: Blueprint, layers: int | None, made_for: Identity | None
    ) -> None:
        shape, here = blueprint.network.decoder, self._target.identity
        sizes = {
            "hidden_size": (shape.width, here.width),
            "vocab_size": (shape.vocabulary, here.vocabulary),
            "num_target_layers": (layers or here.layers, here.layers),
        }
        differences = [f"{key} is {a}, not {b}" for key, (a, b) in sizes.items() if a != b]
        other = made_for.name if made_for else "another target"
        require(
            not differences,
            f"The drafter {self.name} was made for {other}, not {here.name}: its "
            f"{'; its '.join(differences)}. Use the drafter ngram, or `specjax train` one.",
        )
        taps = blueprint.network.taps
        require(
            all(-1 <= tap <= here.layers for tap in taps) and bool(taps),
            f"The drafter {self.name} reads the hidden states after layers {list(taps)} "
            f"(target_layer_ids, or aux_hidden_state_layer_ids less 1), but {here.name} has "
            f"{here.layers}.",
        )
        if not (made_for and made_for.fingerprint and here.fingerprint):
            return
        if not self._target.is_model_of(made_for.fingerprint, self.document.get("target_norm")):
            warnings.warn(
                f"The drafter {self.name} was trained for other weights ({made_for.name}, "
                f"{made_for.fingerprint}) than these ({here.name}, {here.fingerprint}). The "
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
        ends = self._target.ends

        def is_own(name: str, table: Any, ids: np.ndarray | None = None) -> bool:
            if name not in stores and f"{name}.weight" not in self._stored_as:
                return False
            theirs = table.matrix() if ids is None else np.take(table.matrix(), ids, 0, mode="clip")
            return not np.array_equal(self.read(f"{name}.weight", theirs.shape), theirs)

        # Where a kind trains its head, a stored one is its own even if it equals the target's.
        is_trained = kind_of(blueprint).own_head and "lm_head.weight" in self._stored_as
        return dataclasses.replace(
            blueprint,
            own_head=is_trained or is_own("lm_head", ends.head, blueprint.ids),
            own_embedding=is_own("embed_tokens", ends.embedding),
        )
