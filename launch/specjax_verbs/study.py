"""Compares drafters under one protocol, from prompts to a plan and a page. Run it again to resume.

A contender is a recipe or a drafter, with any number of :FLAG=VALUE after it. Examples:
    --recipes=dcore,eagle3+tree,dflash:loss=kl:seeds=0/1/2,dflash:init=BASE:steps=200
    --drafters=ngram,z-lab/Qwen3-8B-DFlash-b16:recipe=dflash:budgets=16:label=released
"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from specjax.data.settings import PromptSource
from specjax.drafters.settings import Training
from specjax.io.errors import require
from specjax.io.options import at_least, option, required
from specjax.study.settings import Kind, Study
from specjax.train.settings import Bookkeeping

from .. import console
from . import report
from .common import Common
from .entries import parse_entries

if TYPE_CHECKING:
    from specjax.data.prompts import Prompt
    from specjax.study.experiment import Experiment


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    output: str = required("The study's folder. Jobs that share it share the work.")
    recipes: tuple[str, ...] = option((), "To train alike, on the same corpus.")
    drafters: tuple[str, ...] = option((), "To measure as they are: ngram, folders or hub ids.")
    common: Common
    source: PromptSource
    training: Training = dataclasses.field(
        metadata={"without": ("recipe", "budget", "seed", "init", "learning_rate")}
    )
    bookkeeping: Bookkeeping = dataclasses.field(metadata={"without": ("checkpoints",)})
    study: Study
    only: tuple[Kind, ...] = option((), f"Compute only these cells: {', '.join(get_args(Kind))}.")
    dry_run: bool = option(False, "Print the work that is left, its hours and its disk use.")
    teraflops: float = option(400.0, "What one accelerator sustains in training, for --dry_run.")
    on_cpu: bool | None = option(None, "Whether --dry_run assumes a CPU's sizes. Default: as here.")

    def __post_init__(self) -> None:
        at_least(1e-6, self, "teraflops")
        require(
            not self.common.devices.coordinator,
            "A study takes no --coordinator. Start it on each host with the same --output.",
        )


def _training_prompts(options: Options) -> list["Prompt"]:
    study = options.study
    require(bool(study.data or study.train_prompts), "--recipes needs --train_prompts or --data.")
    source = study.train_prompts
    if source and options.dry_run and study.train_limit and not Path(source).exists():
        console.note(
            f"Assuming {study.train_limit:,} training prompts, rather than fetch {source}."
        )
        return []
    return dataclasses.replace(options.source, prompts=source, limit=None).read() if source else []


def _dry_run(experiment: "Experiment", options: Options) -> None:
    from specjax.study.run import dry_run

    rows = dry_run(experiment, options.teraflops)
    total = {key: sum(row[key] for row in rows) for key in rows[0] if key != "kind"}
    if options.common.json:
        console.print_json({"work": rows, "total": total, "teraflops": options.teraflops})
        return
    console.print_table(
        ("Kind", "Cells", "Done", "Device-hours left", "GB to write"),
        (
            (
                r["kind"],
                str(r["cells"]),
                str(r["done"]),
                f"{r['hours']:,.1f}",
                f"{r['gigabytes']:,.1f}",
            )
            for r in (*rows, {"kind": "in all", **total})
        ),
        title=f"Estimates from shapes alone, at {options.teraflops:g} TFLOP/s",
    )


def run(options: Options) -> None:
    entries = parse_entries(options.recipes, options.drafters, options.study, options.training)
    tests = dataclasses.replace(options.source, limit=None).read()  # None may be trained on.
    from specjax.study import estimates, facts
    from specjax.study.run import run_study, set_up

    training = _training_prompts(options) if any(entry.training for entry in entries) else []
    folder = Path(options.output).expanduser()
    target = None if options.dry_run else options.common.load()
    study, entries = facts.restrict(options.study, entries, target, console.note)
    shape = (
        estimates.shape_of(target.config) if target else estimates.find_shape(options.common.target)
    )
    estimator = estimates.Estimator(shape, options.training, options.on_cpu)
    with console.progress() as progress:
        experiment = set_up(
            study,
            entries,
            folder,
            tests,
            options.source.limit,
            training,
            estimator,
            target,
            progress,
            options.bookkeeping,
        )
        if dropped := len(experiment.lab.overlapping):
            console.note(f"Dropped {dropped} training prompts that overlap a test prompt.")
        if options.dry_run:
            return _dry_run(experiment, options)
        results = run_study(experiment, folder, options.only or get_args(Kind), console.note)
    report.publish_study(results, folder, options.common.json)
    failed = [cell for cell in results["unfinished"] if cell["error"]]
    require(
        not failed,
        f"{len(failed)} cells failed; the others are stored. Run again to retry them. "
        + " ".join(f"{cell['kind']} of {cell['label']}: {cell['error']}" for cell in failed[:3]),
    )
