"""From a drafter's name to the drafter."""

import os
import re
from pathlib import Path

from specjax.drafters.interface import Drafter
from specjax.drafters.lookup import Lookup
from specjax.drafters.model import ModelDrafter
from specjax.drafters.stepwise import Stepwise
from specjax.drafters.tree import Tree
from specjax.formats.released import is_language_model
from specjax.formats.stored import BUNDLED, FORMAT, StoredDrafter, find_drafter
from specjax.io.documents import read_json
from specjax.io.errors import require
from specjax.io.files import PathLike
from specjax.ops.linear import quantized
from specjax.target.loading import Target, load_target

_MODIFIER = re.compile(r"\+(ngram|int8|chain|tree([1-9]\d*)?)$")


def split_name(name: str) -> tuple[str, list[str]]:
    """The drafter proper, and the modifiers that follow it. A folder may have any name."""
    modifiers: list[str] = []
    while (found := _MODIFIER.search(name)) and not Path(name).is_dir():
        name = name[: found.start()]
        modifiers.insert(0, found[1])
    return name, modifiers


def is_trained(name: str) -> bool:
    """Whether the drafter proper is one that `StoredDrafter` opens."""
    if name in ("none", "ngram"):
        return False
    return not is_language_model(read_json(find_drafter(name) / "config.json"))


def _tokens(folder: Path) -> object:
    path = folder / "tokenizer.json"
    return (read_json(path).get("model") or {}).get("vocab") if path.exists() else None


def _smaller_model(name: str, target: Target) -> ModelDrafter:
    mesh = (target.mesh.devices.size, 1) if target.mesh else (1, 1)  # Its heads may not divide.
    model = load_target(name, str(target.dtype), kernels=bool(target.kernels), mesh=mesh)
    ours, theirs = _tokens(target.folder), _tokens(model.folder)
    require(
        ours == theirs if ours and theirs else model.config.vocabulary == target.config.vocabulary,
        f"{name} cannot draft for {target.identity.name}: its tokenizer or vocab_size differs.",
    )
    return ModelDrafter(model.decoder, target.config.vocabulary)


def load_drafter(path: PathLike, target: Target) -> Drafter:
    """Loads "none", "ngram", "bundled", or the folder or hub id of a drafter or a smaller model.

    "+ngram" after the name adds prompt lookup. "+tree" or "+treeN" drafts a tree with N branches
    at each depth, and "+chain" does not. "+int8" rounds its weights for the CPU kernels.
    """
    name, modifiers = split_name(os.fspath(path))
    lookup, int8, branches, budget = "ngram" in modifiers, "int8" in modifiers, 0, None
    inner: Stepwise
    reach = None
    if name == "none":
        require(not modifiers, f"The drafter none takes no +{'+'.join(modifiers)}.")
        return Drafter()
    if name == "ngram":
        inner, lookup = Lookup(), False
    elif is_trained(name):
        stored = StoredDrafter(name, target)
        inner, branches = stored.build(), stored.blueprint.branches
        reach = stored.reach
        int8 |= stored.blueprint.int8
        if stored.blueprint.lookup:
            lookup, budget = True, stored.blueprint.budget
    else:
        inner = _smaller_model(name, target)
    inner = quantized(inner) if int8 else inner
    inner = Lookup(inner, budget) if lookup else inner
    shapes = (m for m in reversed(modifiers) if m.startswith(("tree", "chain")))
    shape = next(shapes, f"tree{branches}" if branches else "chain")
    require(
        shape == "chain" or inner.branches,
        f"{name} is a language model, which drafts chains only. Drop +{shape}.",
    )
    drafter = (
        inner if shape == "chain" else Tree(inner, int(shape.removeprefix("tree") or 0) or None)
    )
    drafter.reach = reach
    return drafter


def default_drafter(target: Target) -> str:
    """The name of the best drafter that needs no training for this target."""
    made_for = FORMAT.read(BUNDLED / "config.json")["target"]
    return "bundled" if made_for["fingerprint"] == target.identity.fingerprint else "ngram"
