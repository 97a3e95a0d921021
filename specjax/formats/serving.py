"""Whether an engine serves a drafter as it was trained, and the command that does."""

import dataclasses
import re
import warnings
from pathlib import Path

from specjax.drafters.blueprint import Blueprint
from specjax.drafters.kinds import kind_of, recipe_of
from specjax.formats.engines import ENGINES, GGUF, algorithm, launch_command, method_of
from specjax.formats.fitting import Fit, fit_layout, settings_of
from specjax.io.documents import Json, read_json
from specjax.io.errors import UserNotice, require
from specjax.target.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint, locate
from specjax.target.keys import text_part
from specjax.target.loading import Target

CALIBRATION = "confidence_temperatures.json"  # As SGLang reads it.


def notice(message: str) -> None:
    warnings.warn(message, UserNotice, stacklevel=3)


def require_servable(
    engine: str, blueprint: Blueprint, target: Target, what: str, trained: Json | None = None
) -> Fit | None:
    """`what` names the drafter. Its `trained` switches help to name the nearest that is served.

    An MTP head needs no layout of its own, and gets None.
    """
    serving, recipe = ENGINES[engine], recipe_of(blueprint)
    serving.require_served(dataclasses.replace(recipe, **trained or {}), what)
    support, settings = serving.support(recipe), settings_of(blueprint.network)
    if not support.layouts:
        return None
    family = str(text_part(read_json(target.folder / "config.json")).get("model_type"))
    require(
        family.removesuffix("_text") not in serving.untapped,
        f"{serving.title} gives a drafter no hidden states of a {family} model, and would abort. "
        "Serve this target with vLLM or SGLang, or there with lookup or a smaller model.",
    )
    for name, (value, key) in support.fixed.items():
        require(
            settings[name] == value,
            f"{serving.title} serves {algorithm(recipe)} only with {key}, unlike {what}. The "
            f"nearest that it can serve is --recipe={algorithm(recipe)}.",
        )
    taps, layers = blueprint.network.taps, target.config.layers
    first = support.first_tap
    last = layers - 1 if serving.last_layer else layers - 2
    shown = ", ".join("the final norm" if tap == layers else str(tap) for tap in taps)
    require(
        len(set(taps)) == len(taps) and all(first <= tap <= last for tap in taps),
        f"{serving.title} cannot serve {what}, which reads the hidden states after layers {shown}. "
        f"It captures those of layers {max(first, 0)} to {last} of this target, each once, and "
        "never the last layer's after the final norm. Train with other --taps.",
    )
    require(
        support.tap_count in (None, len(taps)),
        f"{serving.title} serves {algorithm(recipe)} only with the hidden states of "
        f"{support.tap_count} layers, and {what} reads {len(taps)}. Train with other --taps.",
    )
    fit = fit_layout(blueprint, target, engine)
    if fit.layout == GGUF:  # It returns each pair of candidates' score in a row of that width.
        count = settings_of(fit.blueprint.network).get("head.candidates", 0)
        require(
            count * (count + 1) <= target.config.width,
            f"{serving.title} rescores {count} candidates only for a target that is "
            f"{count * (count + 1)} wide or more. The nearest that it serves is --recipe=dspark.",
        )
    return fit


def note_departures(engine: str, blueprint: Blueprint, target: Target) -> None:
    """Says where the engine will draft otherwise than the files do here."""
    serving = ENGINES[engine]
    own_tables = serving.support(recipe_of(blueprint)).own_tables
    if blueprint.own_embedding and "embed_tokens" not in own_tables:
        notice(
            f"{serving.title} will use the target's embed_tokens, and the drafter has others, so "
            "fewer drafts may be accepted. Check --target."
        )
    is_scaled = target.architecture.conventions.embedding_scale != 1
    if is_scaled and serving.calls_embedding and not kind_of(blueprint).autoregressive:
        notice(
            f"{serving.title} may scale this target's embeddings for a block drafter, which learnt "
            "from the bare table, so fewer drafts may be accepted. EAGLE-3 is not affected."
        )
    if settings_of(blueprint.network).get("anchored_windows"):
        notice(
            f"{serving.title} moves the sliding window along the block, and the drafter learnt "
            "with one window for the whole block. Drafts may differ once the window is full."
        )


def _lora_modules(adapter: str) -> list[str]:
    """A drafter borrows the target's embedding, and vLLM 0.32 crashes if LoRA has wrapped that."""
    folder = locate(adapter, (ADAPTER_CONFIG, ADAPTER_WEIGHTS), "adapter")
    names = Checkpoint(folder, [folder / ADAPTER_WEIGHTS]).names
    if all(re.search(r"\.(self_attn|mlp)\.[a-z]+_proj\.", name) for name in names):
        return ["--lora-target-modules", "qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
    notice(
        "The adapter changes more than attention and MLPs, and vLLM may then fail to draft. Serve "
        "a merged copy of the model."
    )
    return []


def _for_vllm(command: list[str], target: Target, calibration: Path | None) -> list[str]:
    if not target.adapter:
        return command
    adapter = f"{target.identity.name}={target.adapter}"
    return [*command, "--enable-lora", "--lora-modules", adapter, *_lora_modules(target.adapter)]


def _for_sglang(command: list[str], target: Target, calibration: Path | None) -> list[str]:
    """It builds DSpark's confidence head only for ragged verification, which LoRA rules out."""
    if target.adapter:
        if calibration:
            notice(
                "With LoRA, SGLang verifies every draft, so the command leaves out the confidence "
                "head's calibration. To use it, serve a merged copy of the model."
            )
        adapter = f"{target.identity.name}={target.adapter}"
        return [*command, "--enable-lora", "--lora-paths", adapter]
    if not calibration:
        return command
    notice(
        "For the confidence head to shorten verification, add --speculative-dspark-sps-table-path "
        "with the step costs that `python -m sglang.benchmark.dspark_sps_profiler` measures."
    )
    flag = "--speculative-dspark-confidence-sts-path"
    return ["env", "SGLANG_RAGGED_VERIFY_MODE=compact", *command, flag, str(calibration)]


def _for_llama_cpp(command: list[str], target: Target, calibration: Path | None) -> list[str]:
    if target.adapter:
        notice("The target has an adapter. Serve a merged GGUF of it, or add its own with --lora.")
    return command


_FOR_ENGINE = {"vllm": _for_vllm, "sglang": _for_sglang, "llama_cpp": _for_llama_cpp}


def completed(
    engine: str, command: list[str], target: Target, calibration: Path | None = None
) -> list[str]:
    """With what the target's adapter and a confidence head's calibration add."""
    return _FOR_ENGINE[engine](command, target, calibration)


def serve_command(
    engine: str, blueprint: Blueprint, target: Target, folder: Path, model: str | None = None
) -> list[str]:
    """For the export of `blueprint` in `folder`. `model` is the target, if not by its own name."""
    recipe, network, folder = recipe_of(blueprint), blueprint.network, folder.resolve()
    drafts = network.drafts
    if algorithm(recipe) == "domino" and recipe.shifted:
        drafts -= 1  # SGLang runs the whole block, and drops its last draft.
    method, window = method_of(algorithm(recipe)), max(network.decoder.windows)
    model = str(folder) if method == "mtp" else (model or target.origin)
    command = launch_command(engine, method, model, str(folder), drafts, window)
    calibration = folder / CALIBRATION
    return completed(engine, command, target, calibration if calibration.exists() else None)
