"""Writes a trained drafter in a released layout, and proves the copy by reading it back."""

import dataclasses
import json
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from specjax.decode.generation import first_proposal
from specjax.drafters.block_network import BlockConfig
from specjax.drafters.heads import HeadConfig
from specjax.drafters.kinds import backbone_of, build, recipe_of
from specjax.drafters.learned import Blueprint, Learned
from specjax.formats.engines import ENGINES, ServingEngine, launch_command
from specjax.formats.layouts import LAYOUTS, Network, method
from specjax.formats.released import parse_released
from specjax.formats.stored import EXPORTED_FOR, StoredDrafter, write_tensors
from specjax.io.documents import Json, read_json
from specjax.io.errors import UserError, UserNotice, require
from specjax.io.files import exclusive, write_text
from specjax.target.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint, locate
from specjax.target.loading import Target

Tensors = dict[str, np.ndarray]
CALIBRATION = "confidence_temperatures.json"  # As SGLang reads it.
_BY_TOKEN = ("markov_head.markov_w2.weight", "embed_proj.2.weight")  # They have a row a logit.
_IDLE_RANK = 8


@dataclasses.dataclass(frozen=True)
class Export:
    layout: str
    method: str
    drafts: int
    largest_difference: float  # Between the logits of the drafter and of its reloaded copy.
    command: list[str] | None  # For an engine.


def _with_idle_head(network: BlockConfig, tensors: Tensors, size: int) -> BlockConfig:
    """Engines shift only DSpark's blocks. With a Markov head of zeros, shifted DFlash is one."""
    dtype = tensors["norm.weight"].dtype
    for name, rows in (("w1", network.decoder.vocabulary), ("w2", size)):
        tensors[f"markov_head.markov_{name}.weight"] = np.zeros((rows, _IDLE_RANK), dtype)
    head = HeadConfig("markov", _IDLE_RANK, confidence=network.head.confidence)
    return dataclasses.replace(network, head=head)


def _differences(ours: Json, read: Json) -> Iterator[str]:
    for key, value in ours.items():
        if isinstance(value, dict):
            yield from _differences(value, read[key])
        elif value != read[key] and key not in ("temperatures", "tied_head"):
            yield f"{key}={value}"


def _losses(blueprint: Blueprint, size: int, name: str, target: Target) -> list[str]:
    """What of the drafter would not come back from that layout."""
    layout, network = LAYOUTS[name], blueprint.network
    if not isinstance(network, layout.networks):
        return [f"the {backbone_of(blueprint)} backbone"]
    read = parse_released(layout.config(network, size, target), target.config.layers, name)
    lost = list(_differences(*map(dataclasses.asdict, (network, read.network))))
    own = {"lm_head": blueprint.own_head, "embed_tokens": blueprint.own_embedding}
    lost += [f"its own {table}" for table, has in own.items() if has and table not in layout.tables]
    return lost + ["a reduced vocabulary"] * (read.draft_vocabulary != size)


def _choose_layout(
    blueprint: Blueprint, names: tuple[str, ...], target: Target
) -> tuple[str, bool]:
    """The first layout that holds the drafter, and whether its vocabulary must be widened."""
    full = target.config.vocabulary
    size = full if blueprint.ids is None else len(blueprint.ids)
    for candidate in dict.fromkeys([size] if blueprint.own_head else [size, full]):
        for name in names:
            if not _losses(blueprint, candidate, name, target):
                return name, candidate != size
    losses = {name: _losses(blueprint, size, name, target) for name in LAYOUTS}
    closest = min(
        names,
        key=lambda name: (
            not isinstance(blueprint.network, LAYOUTS[name].networks),
            len(losses[name]),
        ),
    )
    others = " or ".join(f"--format={name}" for name, lost in losses.items() if not lost)
    raise UserError(
        f"The layout {closest} cannot hold this drafter: it has no place for "
        f"{', '.join(losses[closest])}. "
        + (f"Use {others}." if others else "No released layout has.")
    )


def _check_engine(engine: ServingEngine, stored: StoredDrafter) -> None:
    blueprint = stored.blueprint
    trained = (stored.document.get("training") or {}).get("design") or {}
    losses = {column: trained[column] for column in ("loss", "weighting") if trained.get(column)}
    engine.require_served(dataclasses.replace(recipe_of(blueprint), **losses), stored.name)
    if isinstance(blueprint.network, BlockConfig):
        head = blueprint.network.head
        require(
            head.kind != "gru" or (head.plain_drafts, head.normed_memory, head.gated) == (1, 0, 0),
            f"{engine.title} serves Domino only with pure_draft_prefix_len=1, and without "
            "use_bias_norm or use_bias_gate. The nearest that it can serve is --recipe=domino.",
        )
        require(
            engine.pruned_blocks or not (blueprint.own_head or blueprint.own_embedding),
            f"{engine.title} would use the target's embed_tokens and lm_head, but {stored.name} "
            "has others. Check --target, or use --format=vllm.",
        )


def _tables(
    tensors: Tensors, ids: np.ndarray | None, names: tuple[str, ...], target: Target
) -> Tensors:
    """The embedding and head, where the drafter borrows the target's, and the vocabulary map."""
    added = {}
    if "embed_tokens" in names:
        added["embed_tokens.weight"] = target.decoder.embedding.matrix()
    if "lm_head" in names:
        added["lm_head.weight"] = target.decoder.head.matrix()[slice(None) if ids is None else ids]
    if ids is not None:
        added["d2t"] = ids.astype(np.int64) - np.arange(len(ids))  # Offsets, not ids.
        added["t2d"] = np.isin(np.arange(target.config.vocabulary), ids)
    return added | tensors


def _compare(original: Learned, copy: Learned, target: Target) -> float:
    """The largest difference in the logits that both have, up to the first draft that differs."""
    largest, rng = 0.0, np.random.default_rng(0)
    for size in (3, min(60, target.config.context - 2)):
        tokens = rng.integers(target.config.vocabulary, size=size).tolist()
        ours, theirs = (
            first_proposal(target, d, tokens, original.budget) for d in (original, copy)
        )
        for k, kept in enumerate(np.isfinite(ours.logits)):
            scale = np.abs(ours.logits[k, kept]).max()
            gap = np.abs(ours.logits[k, kept] - theirs.logits[k, kept]).max()
            if not gap <= scale * (1e-4 if target.dtype == np.float32 else 0.03):
                raise RuntimeError(f"The export's logits differ by {gap}. Please report this.")
            largest = max(largest, float(gap))
            if ours.tokens[k] != theirs.tokens[k]:
                break
    return largest


def _require_free(folder: Path, stored: StoredDrafter) -> None:
    config = folder / "config.json"
    is_export = config.exists() and EXPORTED_FOR in read_json(config)
    require(
        folder.resolve() != stored.folder.resolve()
        and (is_export or not (config.exists() or any(folder.glob("*.safetensors")))),
        f"{folder} holds a model that the export would overwrite. Choose another --output.",
    )


def _lora_modules(adapter: str) -> list[str]:
    """A drafter borrows the target's embedding, and vLLM 0.32 crashes if LoRA has wrapped that."""
    folder = locate(adapter, (ADAPTER_CONFIG, ADAPTER_WEIGHTS), "adapter")
    names = Checkpoint(folder, [folder / ADAPTER_WEIGHTS]).names
    if all(re.search(r"\.(self_attn|mlp)\.[a-z]+_proj\.", name) for name in names):
        return ["--lora-target-modules", "qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
    message = "The adapter changes more than attention and MLPs, and vLLM may then fail to draft."
    warnings.warn(f"{message} Serve a merged copy of the model.", UserNotice, stacklevel=2)
    return []


def _command(engine: str, network: Network, folder: Path, target: Target) -> list[str]:
    # SGLang runs all of a shifted Domino's slots, and drops the last draft.
    drafts = network.drafts - (method(network) == "dflash" and getattr(network, "shifted", False))
    command = launch_command(engine, method(network), target.origin, str(folder.resolve()), drafts)
    if target.adapter:
        flag = "--lora-modules" if engine == "vllm" else "--lora-paths"
        command += ["--enable-lora", flag, f"{target.identity.name}={target.adapter}"]
        if engine == "vllm":
            command += _lora_modules(target.adapter)
    if engine == "sglang" and (folder / CALIBRATION).exists():
        command += ["--speculative-dspark-confidence-sts-path", str(folder.resolve() / CALIBRATION)]
    return command


def export(name: str, target: Target, to: str, folder: Path) -> Export:
    """`to` is an engine or a layout. Nothing is left in `folder` unless the copy proves right."""
    stored, engine = StoredDrafter(name, target), ENGINES.get(to)
    if engine:
        _check_engine(engine, stored)
    _require_free(folder, stored)
    blueprint, vocabulary = stored.blueprint, target.config.vocabulary
    tensors: Tensors = {}

    def record(tensor: str, shape: tuple[int, ...]) -> np.ndarray:
        return tensors.setdefault(tensor, stored.read(tensor, shape))

    original, network, ids = build(blueprint, record, target), blueprint.network, blueprint.ids
    stored.require_all_read()
    if (
        engine
        and isinstance(network, BlockConfig)
        and network.shifted
        and network.head.kind == "none"
    ):
        network = _with_idle_head(network, tensors, vocabulary if ids is None else len(ids))
    choices = engine.layouts if engine else (to,)
    chosen, widen = _choose_layout(dataclasses.replace(blueprint, network=network), choices, target)
    if widen:
        message = (
            f"{to} takes no reduced vocabulary for this drafter, so it will also draft tokens that "
            "it never learnt to rank. Train with --vocabulary=0 to be sure of its acceptance."
        )
        warnings.warn(message, UserNotice, stacklevel=2)
        for key in tensors.keys() & _BY_TOKEN:
            narrow, tensors[key] = (
                tensors[key],
                np.zeros_like(tensors[key], shape=(vocabulary, tensors[key].shape[1])),
            )
            tensors[key][ids] = narrow
        ids = None
    if blueprint.lookup or blueprint.branches:
        warnings.warn("The export is the network alone, without lookup or trees.", UserNotice, 2)

    layout = LAYOUTS[chosen]
    tensors = _tables(tensors, ids, layout.tables, target)
    config = layout.config(network, vocabulary if ids is None else len(ids), target)
    config |= {
        "dtype": str(tensors["norm.weight"].dtype),
        EXPORTED_FOR: dataclasses.asdict(target.identity),
    }
    for ours, theirs in layout.renames:
        tensors = {key.replace(ours, theirs): tensor for key, tensor in tensors.items()}
    with exclusive(folder), tempfile.TemporaryDirectory(dir=folder) as scratch:
        write_tensors(Path(scratch), tensors)
        write_text(Path(scratch, "config.json"), json.dumps(config, indent=1) + "\n")
        difference = _compare(original, StoredDrafter(scratch, target).build(), target)
        (folder / CALIBRATION).unlink(missing_ok=True)
        if isinstance(network, BlockConfig) and network.head.temperatures:
            write_text(
                folder / CALIBRATION, json.dumps({"temperatures": network.head.temperatures})
            )
        for file in ("config.json", "model.safetensors"):
            shutil.move(Path(scratch, file), folder / file)
    command = _command(to, network, folder, target) if engine else None
    return Export(chosen, method(network), network.drafts, difference, command)
