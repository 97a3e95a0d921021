"""Writes a trained drafter in a released layout, and proves the copy by reading it back."""

import dataclasses
import json
import math
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from specjax.decode.proposal import propose_after
from specjax.decode.settings import Model
from specjax.drafters.blueprint import Blueprint
from specjax.drafters.kinds import build, kind_of
from specjax.formats import gguf_file, hub, llama_cpp
from specjax.formats.drafter import is_trained, split_name
from specjax.formats.engines import ENGINES, GGUF
from specjax.formats.export_folder import (
    CONFIG,
    exported_files,
    names_file,
    replacing_export,
    require_free,
)
from specjax.formats.fitting import Fit, fit_layout, fit_tensors, settings_of, with_candidates
from specjax.formats.layouts import LAYOUTS, method
from specjax.formats.mtp import names_head, write_model
from specjax.formats.serving import (
    CALIBRATION,
    note_departures,
    notice,
    require_servable,
    serve_command,
)
from specjax.formats.settings import Exporting
from specjax.formats.stored import (
    EXPORTED_FOR,
    StoredDrafter,
    find_config,
    read_blueprint,
    read_config,
    target_of,
    write_tensors,
)
from specjax.formats.tensor_names import Tensors, as_released
from specjax.io.documents import Json
from specjax.io.errors import require
from specjax.io.files import local_path, replacing, spare_inputs, write_text
from specjax.io.keywords import as_keywords
from specjax.target.card import open_card
from specjax.target.decoder import Decoder
from specjax.target.loading import Target
from specjax.target.mtp import StoredHead

_LLAMA_CPP = "llama_cpp"


@dataclasses.dataclass(frozen=True)
class Export:
    """What was written. It is also a path, so it can be given wherever a drafter is named."""

    output: str
    layout: str  # zlab, deepspec, specforge, speculators, gguf; for MTP, qwen or deepseek.
    method: str  # The engines' name for it: eagle3, dflash, dspark or mtp.
    drafts: int  # In a round: vLLM's num_speculative_tokens.
    largest_difference: float  # Between the logits of the drafter and of its reloaded copy.
    command: list[str] | None  # The arguments that serve it, if it is for an engine.
    modelfile: str | None = None  # For `ollama create`, beside a GGUF file in a folder.
    pushed: str | None = None  # The address of its commit on the hub.

    def __fspath__(self) -> str:
        return self.output

    __str__ = __fspath__


def _fit(stored: StoredDrafter, target: Target, to: str) -> Fit:
    """Also says how the export will differ from the drafter."""
    if to in ENGINES:
        design = stored.training.design
        trained = {name: design[name] for name in ("loss", "weighting") if design.get(name)}
        fit = require_servable(to, stored.blueprint, target, stored.name, trained)
        assert fit
        note_departures(to, fit.blueprint, target)
    else:
        fit = fit_layout(stored.blueprint, target, to)
    _note_changes(stored.blueprint, fit.blueprint, to)
    return fit


def _note_changes(original: Blueprint, written: Blueprint, to: str) -> None:
    if original.ids is not None and written.ids is None:
        notice(
            f"{to} takes no reduced vocabulary for this drafter, so it will also draft tokens that "
            "it never learnt to rank. Train with --vocabulary=0 to be sure of its acceptance."
        )
    candidates = settings_of(written.network).get("head.candidates")
    if candidates != settings_of(original.network).get("head.candidates"):
        notice(
            f"The export's selector rescores the best {candidates} tokens, and the original's "
            "all. Evaluate the export to be sure of its acceptance."
        )
    if original.lookup or original.branches:
        notice("The export is the network alone, without lookup or trees.")


def _own_tensors(stored: StoredDrafter, target: Target) -> Tensors:
    """Those that the network reads, in their stored types."""
    tensors: Tensors = {}

    def record(name: str, shape: tuple[int, ...]) -> np.ndarray:
        return tensors.setdefault(name, stored.read(name, shape))

    build(stored.blueprint, record, target)
    stored.require_all_read()
    return tensors


def _compare(
    original: StoredDrafter, copy: StoredDrafter, target: Target, tolerance: float | None = None
) -> float:
    """The largest difference in the original's logits, up to the first draft that differs.

    `tolerance` is a share of the largest logit. By default it allows for the arithmetic alone.
    """
    tolerance = tolerance or (1e-4 if target.dtype == np.float32 else 0.03)
    drafters = [own.build(with_candidates(own.blueprint, 0)) for own in (original, copy)]
    largest, rng = 0.0, np.random.default_rng(0)
    for size in (3, min(60, target.config.context - 2)):
        tokens = rng.integers(target.config.vocabulary, size=size).tolist()
        states = None
        if not isinstance(target.ends, Decoder):  # Any will do, if both drafters get the same.
            shape = (size - 1, target.config.width)
            states = {tap: rng.standard_normal(shape) for tap in drafters[0].taps}
        budget = drafters[0].budget
        ours, theirs = (propose_after(target, d, tokens, budget, states) for d in drafters)
        for k, kept in enumerate(np.isfinite(ours.logits)):
            scale = np.abs(ours.logits[k, kept]).max()
            gap = np.abs(ours.logits[k, kept] - theirs.logits[k, kept]).max()
            if not gap <= scale * tolerance:
                raise RuntimeError(f"The export's logits differ by {gap}. Please report this.")
            largest = max(largest, float(gap))
            if ours.tokens[k] != theirs.tokens[k]:
                break
    return largest


def _released(stored: StoredDrafter, fit: Fit, target: Target) -> tuple[Json, Tensors]:
    tensors = fit_tensors(_own_tensors(stored, target), stored.blueprint, fit, target)
    config = fit.config | {
        "dtype": str(tensors["norm.weight"].dtype),
        EXPORTED_FOR: dataclasses.asdict(target.identity),
    }
    return config, as_released(tensors, LAYOUTS[fit.layout].renames)


def _write(stored: StoredDrafter, fit: Fit, target: Target, folder: Path) -> None:
    config, tensors = _released(stored, fit, target)
    write_tensors(folder, tensors)
    write_text(folder / CONFIG, json.dumps(config, indent=1) + "\n")
    if temperatures := settings_of(stored.blueprint.network).get("head.temperatures"):
        write_text(folder / CALIBRATION, json.dumps({"temperatures": temperatures}))
    elif (stored.folder / CALIBRATION).exists():  # The drafter is an export itself.
        shutil.copyfile(stored.folder / CALIBRATION, folder / CALIBRATION)


def _export_head(stored: StoredDrafter, target: Target, to: str, folder: Path) -> Export:
    """An MTP head is served from its model's own files, so the export is a copy of the model."""
    require(
        to in ("vllm", "sglang"),
        f"An MTP head has no {to} layout. Give --format=vllm or sglang, which write the whole "
        "model. For llama.cpp, convert that with its convert_hf_to_gguf.py.",
    )
    spare_inputs(folder / CONFIG, target=target.folder)
    blueprint, tensors = stored.blueprint, _own_tensors(stored, target)
    _note_changes(blueprint, blueprint, to)
    with replacing_export(folder) as scratch:
        write_model(tensors, target, scratch, {EXPORTED_FOR: dataclasses.asdict(target.identity)})
        copy = StoredHead(open_card(scratch))
        for name, tensor in tensors.items():
            written = copy.read(name, tensor.shape).astype(jnp.bfloat16)
            if not np.array_equal(written, tensor.astype(jnp.bfloat16)):
                raise RuntimeError(f"The export's {name} differs. Please report this.")
    command = serve_command(to, blueprint, target, folder)
    layout = str(target.architecture.mtp_layout)
    return Export(str(folder), layout, "mtp", blueprint.network.drafts, 0.0, command)


def _export_gguf(
    stored: StoredDrafter, target: Target, output: Path, served: str, int8: bool
) -> Export:
    """`served` is the target's own GGUF file."""
    fit = _fit(stored, target, _LLAMA_CPP)
    network, (config, tensors) = fit.blueprint.network, _released(stored, fit, target)
    is_file, kind = names_file(output), method(network)
    with replacing(output) if is_file else replacing_export(output) as scratch:
        file = scratch if is_file else scratch / gguf_file.IN_A_FOLDER
        gguf_file.write(file, config, tensors)
        difference = _compare(stored, StoredDrafter(str(file), target), target)
        if int8:  # Only now, since rounding could hide a small fault.
            gguf_file.write(file, config, tensors, int8=True)
            difference = _compare(stored, StoredDrafter(str(file), target), target, math.inf)
        if not is_file:
            llama_cpp.write_modelfile(scratch, served, network.drafts)
    written = output if is_file else output / gguf_file.IN_A_FOLDER
    command = serve_command(_LLAMA_CPP, fit.blueprint, target, written, served)
    modelfile = None if is_file else str(output / llama_cpp.MODELFILE)
    return Export(str(output), GGUF, kind, network.drafts, difference, command, modelfile)


def _export_layout(stored: StoredDrafter, target: Target, to: str, output: Path) -> Export:
    fit = _fit(stored, target, to)
    with replacing_export(output) as scratch:
        _write(stored, fit, target, scratch)
        difference = _compare(stored, StoredDrafter(str(scratch), target), target)
    network = fit.blueprint.network
    command = serve_command(to, fit.blueprint, target, output) if to in ENGINES else None
    return Export(str(output), fit.layout, method(network), network.drafts, difference, command)


def export(
    name: str,
    target: Target,
    to: str,  # An engine or a layout.
    output: Path,
    *,
    gguf_target: str | None = None,
    int8: bool = False,  # As the drafter's own switch does, it gives a GGUF file 8-bit weights.
    repository: str | None = None,  # Of the hub, to push it to.
    public: bool = False,
) -> Export:
    is_gguf = to in (GGUF, _LLAMA_CPP)
    require_free(output, name, is_gguf)
    stored = StoredDrafter(name, target)
    if kind_of(stored.blueprint).name == "mtp":
        require(not repository, "An MTP head's export is a whole model. Push it with `hf upload`.")
        done = _export_head(stored, target, to, output)
    elif is_gguf:
        served = llama_cpp.served_target(gguf_target, target)
        done = _export_gguf(stored, target, output, served, int8 or stored.blueprint.int8)
    else:
        done = _export_layout(stored, target, to, output)
    card = hub.card_text(stored, target, done.method, done.layout, done.drafts)
    hub.write_card(output, card)
    if not repository:
        return done
    files = [own for own in exported_files(output) if own.exists()] if output.is_dir() else [output]
    files = [own for own in files if own.name != llama_cpp.MODELFILE]  # It has a local path.
    return dataclasses.replace(done, pushed=hub.push(repository, files, card, public))


def _needs_layers(name: str, model: Model) -> bool:
    """They give a fingerprint to hold against the drafter's, which has none if an engine's did."""
    document = read_config(find_config(name))
    made_for = document.get("target") or document.get(EXPORTED_FOR) or {}
    return made_for.get("fingerprint") != "" and not model.card().refusal


@as_keywords("options")
def export_drafter(options: Exporting) -> Export:
    """Writes a drafter in a layout that an engine loads, and gives the command that serves it.

    Nothing is left in `output` unless the copy, read back, drafts as the original does. Only an
    earlier export is ever overwritten.
    """
    (name, modifiers), output = split_name(options.drafter), options.output
    require(
        is_trained(name), f"{name} needs no export: engines take lookup and models as they are."
    )
    require("://" not in output, f"{output} is a URL. Export to a local folder, and copy it.")
    require_free(local_path(output), name, options.is_gguf)  # Before the target takes time to load.
    origin = options.target or target_of(name)
    require(bool(origin), f"{name} does not say which target it is for. Give --target.")
    is_head = names_head(name) or kind_of(read_blueprint(name)).name == "mtp"
    model = dataclasses.replace(options.model, target=origin)
    target = model.load(layers=not is_head and _needs_layers(name, model))
    result = export(
        name,
        target,
        options.format,
        local_path(output),
        gguf_target=options.gguf_target,
        int8="int8" in modifiers,
        repository=options.push_to_hub,
        public=options.public,
    )
    return dataclasses.replace(result, output=output)
