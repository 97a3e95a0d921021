"""Our drafter files: config.json, and model.safetensors with DFlash's tensor names."""

import dataclasses
import os
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from specjax.drafters.backbone import Backbone, BlockConfig
from specjax.drafters.block import BlockDrafter
from specjax.drafters.interface import Drafter
from specjax.drafters.lookup import Lookup
from specjax.formats.released import parse_released
from specjax.io.documents import Format, Json, read_json
from specjax.io.errors import UserError, UserNotice, require
from specjax.io.files import PathLike, replacing
from specjax.ops import weights
from specjax.ops.rotary import Rotary
from specjax.target.checkpoint import WEIGHT_FILES, Checkpoint, locate
from specjax.target.config import DecoderConfig
from specjax.target.loading import Identity, Target

FORMAT = Format("specjax-drafter", 1)
BUNDLED = Path(__file__).parent.parent / "bundled"
_WITH_LOOKUP = "+ngram"
_IDS = "draft_token_ids"


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """All that a drafter is, but for its trained weights."""

    block: BlockConfig
    ids: np.ndarray | None  # [W], ascending: the tokens of a pruned head.
    budget: int
    lookup: bool


def save_drafter(
    folder: Path, blueprint: Blueprint, backbone: Backbone, target: Identity, training: Json
) -> None:
    tensors = {name: x.astype(jnp.bfloat16) for name, x in weights.tensors(backbone).items()}
    if blueprint.ids is not None:
        tensors[_IDS] = blueprint.ids.astype(np.int32)
    with replacing(folder / "model.safetensors") as scratch:
        scratch.write_bytes(safetensors.numpy.save(tensors))
    document = {
        "target": dataclasses.asdict(target),
        "budget": blueprint.budget,
        "lookup": blueprint.lookup,
        "draft_vocabulary": None if blueprint.ids is None else len(blueprint.ids),
        "block": dataclasses.asdict(blueprint.block),
        "training": training,
    }
    FORMAT.write(folder / "config.json", document)


def _block_config(stored: Json) -> BlockConfig:
    shape = stored["decoder"]
    shape = shape | {"windows": tuple(shape["windows"]), "rotary": Rotary(**shape["rotary"])}
    typed: Json = {"decoder": DecoderConfig(**shape), "taps": tuple(stored["taps"])}
    return BlockConfig(**stored | typed)


def _describe(path: Path) -> tuple[Blueprint, Identity, int | None]:
    """The blueprint less its ids, the target that it is for, and the size of a pruned head."""
    document = read_json(path)
    if "format" not in document:
        block, depth = parse_released(document, str(path))
        shape = block.decoder
        made_for = Identity("another target", "", shape.vocabulary, shape.width, depth)
        return Blueprint(block, None, block.drafts + 1, lookup=False), made_for, None
    document = FORMAT.read(path)
    block = _block_config(document["block"])
    blueprint = Blueprint(block, None, document["budget"], document["lookup"])
    return blueprint, Identity(**document["target"]), document["draft_vocabulary"]


def open_drafter(name: str, target: Target) -> tuple[Blueprint, Checkpoint]:
    """Finds a trained drafter, ours or a released one, and checks that it suits the target."""
    files = ("config.json", *WEIGHT_FILES)
    folder = BUNDLED if name == "bundled" else locate(name, files, "drafter")
    path = folder / "config.json"
    require(
        path.exists(),
        f"{name} is not a drafter: it has no config.json. Give the --output of `specjax train`.",
    )
    try:
        blueprint, made_for, size = _describe(path)
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{path} has a key that is missing, unknown or mistyped: {error}."
        ) from None
    here = target.identity
    require(
        made_for.shape == here.shape,
        f"The drafter {name} was made for {made_for.name}, with {made_for.shape}, but {here.name} "
        f"has {here.shape}. Use the drafter ngram, or make one with `specjax train`.",
    )
    if made_for.fingerprint not in ("", here.fingerprint):  # Released drafters record none.
        warnings.warn(
            f"The drafter {name} was trained for other weights ({made_for.name}, "
            f"{made_for.fingerprint}) than these ({here.name}, {here.fingerprint}). The output is "
            "still exact, but fewer drafts may be accepted.",
            UserNotice,
            stacklevel=3,
        )
    checkpoint = Checkpoint(folder)
    ids = checkpoint.read(_IDS, (size,)) if size else None
    require(
        ids is None or (ids[0] >= 0 and ids[-1] < here.vocabulary and all(np.diff(ids) > 0)),
        f"{folder}: {_IDS} must be ascending tokens of the target.",
    )
    return dataclasses.replace(blueprint, ids=ids), checkpoint


def load_drafter(path: PathLike, target: Target) -> Drafter:
    """Loads "none", "ngram", "bundled", a folder or a hub id. "NAME+ngram" adds prompt lookup."""
    name = os.fspath(path)
    if name in ("none", "ngram"):
        return Drafter() if name == "none" else Lookup()
    if name.endswith(_WITH_LOOKUP) and not Path(name).is_dir():
        inner = load_drafter(name.removesuffix(_WITH_LOOKUP), target)
        return inner if isinstance(inner, Lookup) else Lookup(inner)
    blueprint, checkpoint = open_drafter(name, target)
    backbone = Backbone(target.source(checkpoint.read), blueprint.block)
    checkpoint.require_all_read()
    drafter = BlockDrafter(backbone, target, blueprint.ids)
    return Lookup(drafter, blueprint.budget) if blueprint.lookup else drafter


def default_drafter(target: Target) -> str:
    """The name of the best drafter that needs no training for this target."""
    made_for = FORMAT.read(BUNDLED / "config.json")["target"]
    return "bundled" if made_for["fingerprint"] == target.identity.fingerprint else "ngram"
