"""Measures every figure of the manual, and writes its tables and pictures.

    make figures                    # Run it again to resume.
    make figures ONLY=speed,loads
    python benchmarks/figures.py --nomeasure    # Only writes, from benchmarks/results.

A result that is of this machine and this commit is kept. Run it on an idle machine.
"""

import dataclasses
import json
import os
import sys
from pathlib import Path

from manual import advice, caches, findings, limits, speeds
from manual.bench import Bench, origin
from manual.blocks import IMAGES, pages, result_path, rewritten, stored
from specjax_launch import cli, console

from specjax.io.errors import UserError, require
from specjax.io.figures import save
from specjax.io.options import option

TOPICS = (speeds, caches, limits, advice, findings)
MEASUREMENTS = {name: own for topic in TOPICS for name, own in topic.MEASUREMENTS.items()}
BLOCKS = {block.__name__: block for topic in TOPICS for block in topic.BLOCKS}
PICTURES = {picture.__name__: picture for topic in TOPICS for picture in topic.PICTURES}


@dataclasses.dataclass(frozen=True)
class Options:
    only: tuple[str, ...] = option((), f"Some of {', '.join(MEASUREMENTS)}.")
    measure: bool = option(True, "Whether to measure before writing.")
    work: str = option("runs/figures", "Keeps models, corpora and runs.")


def measure(names: list[str], work: Path) -> list[str]:
    """Returns why each one that failed did."""
    now, failures = origin(), []
    given = map(os.environ.get, ("REFERENCE_DATA", "LLAMA_SERVER", "VLLM"))
    bench = Bench(work, *(own and str(Path(own).absolute()) for own in given))
    work.mkdir(parents=True, exist_ok=True)
    left = [n for n in names if not result_path(n).exists() or stored(n)["measured"] != now]
    for number, name in enumerate(left):
        minutes = sum(MEASUREMENTS[own].minutes for own in left[number:])
        console.note(f"Measuring {name}. About {minutes} minutes are left.")
        try:
            result = MEASUREMENTS[name].run(bench) | {"measured": now}
            result_path(name).write_text(json.dumps(result, indent=1) + "\n", "utf-8")
        except UserError as error:
            failures.append(f"{name} was not measured. {error}")
    return failures


def write() -> None:
    for page in pages():
        text = page.read_text("utf-8")
        if (new := rewritten(text, BLOCKS)) != text:
            page.write_text(new, "utf-8")
    for name, draw in PICTURES.items():
        save(draw(), IMAGES / f"{name}.png")


def main(options: Options) -> None:
    unknown = [name for name in options.only if name not in MEASUREMENTS]
    require(not unknown, f"--only has {', '.join(unknown)}, not among {', '.join(MEASUREMENTS)}.")
    names = [*(options.only or MEASUREMENTS)] if options.measure else []
    failures = measure(names, Path(options.work).absolute()) if names else []
    write()
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    cli.script(Options, main)
