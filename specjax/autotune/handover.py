"""The command that serves `tune`'s choice, and the check beforehand that there can be one."""

from collections.abc import Iterable
from pathlib import Path

from specjax.autotune.pace import usual_outline
from specjax.autotune.settings import TuneOptions, Workload
from specjax.drafters.interface import Drafter
from specjax.drafters.settings import Training
from specjax.formats import serving
from specjax.formats.drafter import is_trained, load_drafter, split_name
from specjax.formats.engines import ENGINES
from specjax.formats.export import export
from specjax.formats.llama_cpp import served_target
from specjax.formats.stored import StoredDrafter
from specjax.io.errors import require
from specjax.perf.verdict import Verdict
from specjax.plan.deployment import free_command
from specjax.target.loading import Target


def require_servable(target: Target, training: Training, names: Iterable[str]) -> None:
    """Refuses, before any time is spent, a drafter that the engine could not be handed."""
    if not (engine := training.engine):
        return
    new = usual_outline(training, target)
    serving.require_servable(engine, new.blueprint, target, f"--recipe={training.recipe_name}")
    for name in set(names) - {"ngram"}:
        proper, modifiers = split_name(name)
        require(
            is_trained(proper) and not modifiers,
            f"With --engine, each of --drafters must be a trained drafter as it is, unlike {name}. "
            f"Time that in {ENGINES[engine].title} with `specjax eval --endpoint`.",
        )
        serving.require_servable(engine, StoredDrafter(name, target).blueprint, target, name)


def load_as_served(folder: Path, target: Target, engine: str | None) -> Drafter:
    """Our server shows earlier answers to a drafter that has lookup."""
    drafter = load_drafter(folder, target)
    drafter.remembers = drafter.looks_up and not engine
    return drafter


def our_command(
    target: Target, name: str, measured: Drafter | None, workload: Workload
) -> list[str]:
    flags = {"target": target.origin, "adapter": target.adapter}
    flags |= {"tokenizer": target.tokenizer_origin, "drafter": name}
    flags |= {"concurrency": str(workload.concurrency)} if workload.concurrency > 1 else {}
    command = ["specjax", "serve", *(f"--{flag}={own}" for flag, own in flags.items() if own)]
    forgets = measured and measured.looks_up and not measured.remembers
    return [*command, "--nosuffix"] if forgets else command


def engine_command(
    target: Target, drafter: str, verdict: Verdict, options: TuneOptions, export_folder: Path
) -> list[str]:
    """A trained drafter is exported first."""
    engine, workload = options.engine, options.workload
    assert engine
    if drafter not in ("none", "ngram", "mtp"):
        exported = export(drafter, target, engine, export_folder, gguf_target=options.gguf_target)
        return exported.command or []
    assert isinstance(verdict.budget, int)
    model = served_target(options.gguf_target, target) if engine == "llama_cpp" else target.origin
    sampled = not workload.decoding.sampling.for_drafts().greedy
    return serving.completed(
        engine, free_command(engine, model, drafter, verdict.budget, sampled), target
    )
