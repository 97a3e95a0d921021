"""From a drafter's name to the drafter."""

import re
from pathlib import Path

from specjax.drafters.interface import Drafter
from specjax.drafters.lookup import Lookup, Mixing
from specjax.drafters.model import ModelDrafter
from specjax.drafters.stepwise import Stepwise
from specjax.drafters.tree import Tree
from specjax.formats.mtp import names_head
from specjax.formats.released import is_language_model
from specjax.formats.stored import BUNDLED, FORMAT, StoredDrafter, find_config, read_config
from specjax.io.documents import read_json
from specjax.io.errors import require
from specjax.io.files import PathLike
from specjax.io.keywords import convert, spelled
from specjax.ops.linear import quantized
from specjax.target.loading import Target, load_target

_MODIFIER = re.compile(r"\+(ngram|suffix|int8|chain|tree([1-9]\d*)?)$")


def split_name(name: str) -> tuple[str, list[str]]:
    """The drafter proper, and the modifiers that follow it. A folder may have any name."""
    modifiers: list[str] = []
    while (found := _MODIFIER.search(name)) and not Path(name).is_dir():
        name = name[: found.start()]
        modifiers.insert(0, found[1])
    return name, modifiers


def is_trained(name: str) -> bool:
    """Whether the drafter proper is one that `StoredDrafter` opens."""
    if name in ("none", "ngram", "suffix"):
        return False
    return names_head(name) or not is_language_model(read_config(find_config(name)))


def _tokens(folder: Path) -> object:
    """Without the added ones, which a fine-tune may rename."""
    path = folder / "tokenizer.json"
    document = read_json(path) if path.exists() else {}
    vocabulary = (document.get("model") or {}).get("vocab")
    if not isinstance(vocabulary, dict):
        return vocabulary
    added = {token["id"] for token in document.get("added_tokens") or ()}
    return {token: number for token, number in vocabulary.items() if number not in added}


def _smaller_model(name: str, target: Target) -> ModelDrafter:
    mesh = (target.mesh.devices.size, 1) if target.mesh else (1, 1)  # Its heads may not divide.
    model = load_target(name, str(target.dtype), kernels=bool(target.kernels), mesh=mesh)
    ours, theirs = _tokens(target.tokenizer_folder), _tokens(model.tokenizer_folder)
    require(
        ours == theirs if ours and theirs else model.config.vocabulary == target.config.vocabulary,
        f"{name} cannot draft for {target.identity.name}: its tokenizer or vocab_size differs.",
    )
    return ModelDrafter(model.decoder, target.config.vocabulary)


def _branches(modifiers: list[str], trained: int) -> int | None:
    """How many a tree has at each depth: 0 for a chain, and None to follow the budget."""
    shapes = [modifier for modifier in modifiers if modifier.startswith(("tree", "chain"))]
    if not shapes:
        return trained
    if shapes[-1] == "chain":
        return 0
    width = shapes[-1].removeprefix("tree")
    return int(width) if width else None


@spelled
def load_drafter(path: PathLike | Drafter, target: Target) -> Drafter:
    """Loads "none", "ngram", "bundled", or the folder or hub id of a drafter or a smaller model.

    "mtp" is the target's own MTP head, and "mtp:MODEL" that of the model it was tuned from.
    "+ngram" after the name adds prompt lookup. "suffix" and "+suffix" are lookup that also draws on
    earlier answers. "+tree" or "+treeN" drafts a tree with N branches at each depth, and "+chain"
    does not. "+int8" rounds its weights for the CPU kernels.
    A drafter that is loaded already is given back as it is.
    """
    require(
        isinstance(target, Target),
        f"target is a {type(target).__name__}, but must be what `load_target` returns.",
    )
    if isinstance(path, Drafter):
        return path
    name, modifiers = split_name(convert("drafter", path, str))
    if name == "none":
        require(not modifiers, f"The drafter none takes no +{'+'.join(modifiers)}.")
        return Drafter()

    remembers = "suffix" in (name, *modifiers)
    lookup = remembers or "ngram" in modifiers
    int8 = "int8" in modifiers
    # Only a trained drafter has its own of these.
    trained_branches, for_engine, mixing = 0, False, Mixing()
    budget, reach = None, None
    inner: Stepwise
    if name in ("ngram", "suffix"):
        inner, lookup = Lookup(), False
    elif is_trained(name):
        stored = StoredDrafter(name, target)
        inner, reach, blueprint = stored.build(), stored.reach, stored.blueprint
        trained_branches, int8 = blueprint.branches, int8 or blueprint.int8
        for_engine = stored.is_released or bool(stored.training.engine)
        mixing = blueprint.mixing
        if blueprint.lookup:
            lookup, budget = True, blueprint.budget
    else:
        inner = _smaller_model(name, target)
    inner = quantized(inner) if int8 else inner
    inner = Lookup(inner, budget, mixing) if lookup else inner
    branches = _branches(modifiers, trained_branches)
    require(
        branches == 0 or inner.branches,
        f"{name} is a language model, which drafts chains only. Drop +tree.",
    )
    drafter = inner if branches == 0 else Tree(inner, branches)
    drafter.reach, drafter.for_engine = reach, for_engine and not lookup
    drafter.remembers = remembers
    return drafter


def default_drafter(target: Target) -> str:
    """The name of the best drafter that needs no training for this target."""
    stored = FORMAT.read(BUNDLED / "config.json")
    is_its = target.is_model_of(stored["target"]["fingerprint"], stored["target_norm"])
    return "bundled" if is_its else "ngram"
