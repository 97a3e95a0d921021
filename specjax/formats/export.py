"""Writes a trained drafter in a released layout, and proves the copy by reading it back."""

import contextlib
import dataclasses
import json
import shutil
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from specjax.decode.proposal import propose_after
from specjax.decode.settings import Model
from specjax.drafters.blueprint import Blueprint
from specjax.drafters.kinds import build, kind_of
from specjax.formats.drafter import is_trained, split_name
from specjax.formats.engines import ENGINES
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
    find_drafter,
    is_export,
    read_blueprint,
    target_of,
    write_tensors,
)
from specjax.formats.tensor_names import Tensors, as_released
from specjax.formats.weight_files import PICKLES
from specjax.io.documents import read_json
from specjax.io.errors import UserError, require
from specjax.io.files import exclusive, local_path, spare_inputs, spare_others, write_text
from specjax.io.keywords import as_keywords
from specjax.target.card import open_card
from specjax.target.checkpoint import INDEX, weight_files
from specjax.target.decoder import Decoder
from specjax.target.loading import Target
from specjax.target.mtp import StoredHead

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"


@dataclasses.dataclass(frozen=True)
class Export:
    """What was written. It is also a path, so it can be given wherever a drafter is named."""

    output: str
    layout: str  # zlab, deepspec, specforge or speculators; or an MTP head's, qwen or deepseek.
    method: str  # The engines' name for it: eagle3, dflash, dspark or mtp.
    drafts: int  # In a round: vLLM's num_speculative_tokens.
    largest_difference: float  # Between the logits of the drafter and of its reloaded copy.
    command: list[str] | None  # The arguments that serve it, if it is for an engine.

    def __fspath__(self) -> str:
        return self.output

    __str__ = __fspath__


def _require_free(folder: Path, name: str) -> None:
    """Weights under any name count: an engine would load them beside ours."""
    require(not folder.is_file(), f"--output={folder} is a file. Give a folder.")
    home = name.partition(":")[2] or None if names_head(name) else find_drafter(name)
    spare_inputs(folder / _CONFIG, drafter=home)
    spare_others(folder, _CONFIG, CALIBRATION, "*.safetensors", PICKLES, ours=is_export(folder))


def _fit(stored: StoredDrafter, target: Target, to: str) -> Fit:
    if to not in ENGINES:
        return fit_layout(stored.blueprint, target, to)
    design = stored.training.design
    trained = {name: design[name] for name in ("loss", "weighting") if design.get(name)}
    fit = require_servable(to, stored.blueprint, target, stored.name, trained)
    assert fit
    note_departures(to, fit.blueprint)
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


def _compare(original: StoredDrafter, copy: StoredDrafter, target: Target) -> float:
    """The largest difference in the original's logits, up to the first draft that differs."""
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
            if not gap <= scale * (1e-4 if target.dtype == np.float32 else 0.03):
                raise RuntimeError(f"The export's logits differ by {gap}. Please report this.")
            largest = max(largest, float(gap))
            if ours.tokens[k] != theirs.tokens[k]:
                break
    return largest


def _write(stored: StoredDrafter, fit: Fit, target: Target, folder: Path) -> None:
    tensors = fit_tensors(_own_tensors(stored, target), stored.blueprint, fit, target)
    config = fit.config | {
        "dtype": str(tensors["norm.weight"].dtype),
        EXPORTED_FOR: dataclasses.asdict(target.identity),
    }
    write_tensors(folder, as_released(tensors, LAYOUTS[fit.layout].renames))
    write_text(folder / _CONFIG, json.dumps(config, indent=1) + "\n")
    if temperatures := settings_of(stored.blueprint.network).get("head.temperatures"):
        write_text(folder / CALIBRATION, json.dumps({"temperatures": temperatures}))
    elif (stored.folder / CALIBRATION).exists():  # The drafter is an export itself.
        shutil.copyfile(stored.folder / CALIBRATION, folder / CALIBRATION)


def _move_in(scratch: Path, folder: Path) -> None:
    """In place of an earlier export, whose weights and calibration go."""
    files, earlier = list(scratch.iterdir()), is_export(folder)
    spare_others(folder, *(file.name for file in files), ours=earlier)
    with contextlib.suppress(UserError):
        for file in (
            [*weight_files(folder), folder / INDEX, folder / CALIBRATION] if earlier else []
        ):
            file.unlink(missing_ok=True)
    for file in sorted(files, key=lambda file: file.name != _CONFIG):  # It marks them as ours.
        file.replace(folder / file.name)


def _export_head(stored: StoredDrafter, target: Target, to: str, folder: Path) -> Export:
    """An MTP head is served from its model's own files, so the export is a copy of the model."""
    require(to in ENGINES, f"An MTP head has no {to} layout. Give --format={' or '.join(ENGINES)}.")
    spare_inputs(folder / _CONFIG, target=target.folder)
    blueprint, tensors = stored.blueprint, _own_tensors(stored, target)
    _note_changes(blueprint, blueprint, to)
    with exclusive(folder), tempfile.TemporaryDirectory(dir=folder) as scratch:
        write_model(
            tensors, target, Path(scratch), {EXPORTED_FOR: dataclasses.asdict(target.identity)}
        )
        copy = StoredHead(open_card(scratch))
        for name, tensor in tensors.items():
            written = copy.read(name, tensor.shape).astype(jnp.bfloat16)
            if not np.array_equal(written, tensor.astype(jnp.bfloat16)):
                raise RuntimeError(f"The export's {name} differs. Please report this.")
        _move_in(Path(scratch), folder)
    command = serve_command(to, blueprint, target, folder)
    layout = str(target.architecture.mtp_layout)
    return Export(str(folder), layout, "mtp", blueprint.network.drafts, 0.0, command)


def export(name: str, target: Target, to: str, folder: Path) -> Export:
    """`to` is an engine or a layout."""
    _require_free(folder, name)
    stored = StoredDrafter(name, target)
    if kind_of(stored.blueprint).name == "mtp":
        return _export_head(stored, target, to, folder)
    fit = _fit(stored, target, to)
    _note_changes(stored.blueprint, fit.blueprint, to)
    with exclusive(folder), tempfile.TemporaryDirectory(dir=folder) as scratch:
        _write(stored, fit, target, Path(scratch))
        difference = _compare(stored, StoredDrafter(scratch, target), target)
        _move_in(Path(scratch), folder)
    network = fit.blueprint.network
    command = serve_command(to, fit.blueprint, target, folder) if to in ENGINES else None
    return Export(str(folder), fit.layout, method(network), network.drafts, difference, command)


def _needs_layers(name: str, model: Model) -> bool:
    """They give a fingerprint to hold against the drafter's, which has none if an engine's did."""
    document = read_json(find_drafter(name) / _CONFIG)
    made_for = document.get("target") or document.get(EXPORTED_FOR) or {}
    return made_for.get("fingerprint") != "" and not model.card().refusal


@as_keywords("options")
def export_drafter(options: Exporting) -> Export:
    """Writes a drafter in a layout that an engine loads, and gives the command that serves it.

    Nothing is left in `output` unless the copy, read back, drafts as the original does. Only an
    earlier export is ever overwritten.
    """
    (name, _), output = split_name(options.drafter), options.output
    require(
        is_trained(name), f"{name} needs no export: engines take lookup and models as they are."
    )
    require("://" not in output, f"{output} is a URL. Export to a local folder, and copy it.")
    _require_free(local_path(output), name)  # Before the target takes its time to load.
    origin = options.target or target_of(name)
    require(bool(origin), f"{name} does not say which target it is for. Give --target.")
    is_head = names_head(name) or kind_of(read_blueprint(name)).name == "mtp"
    model = dataclasses.replace(options.model, target=origin)
    target = model.load(layers=not is_head and _needs_layers(name, model))
    result = export(name, target, options.format, local_path(output))
    return dataclasses.replace(result, output=output)
