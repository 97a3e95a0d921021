"""Checks and times specjax on this machine's accelerator. It needs no network and no install.

    make accelerator-check
    make accelerator-check FLAGS='--model=tiny --interpret'    # on a CPU

Each part runs in a process of its own, so that it has the card's memory and its failure loses no
other. The checks run side by side, and the timings one at a time. Results are saved as they come.
"""

import argparse
import concurrent.futures
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from shapes import SHAPES

from specjax.drafters.recipes import RECIPES

CHECKS = ["kernels", "exactness", *(f"overfit:{name}" for name in RECIPES)]
TIMINGS = ["limits", "decoding", "training", "transformers"]


def run_part(part: str, options: argparse.Namespace, shares_the_card: bool) -> dict:
    script = "accelerator_checks.py" if part in CHECKS else "accelerator_timings.py"
    command = [sys.executable, str(Path(__file__).with_name(script)), part, options.model]
    variables = {"HF_HUB_OFFLINE": "1", "SPECJAX_INTERPRET": "1" * options.interpret}
    variables |= (
        {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        if shares_the_card or part == "transformers"
        else {}
    )
    variables |= {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.94"}
    began = time.monotonic()
    print(f"Running {part}.", file=sys.stderr)
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        result = {"passed": False, "error": done.stderr[-2000:]}
    else:
        result = json.loads(done.stdout.splitlines()[-1])
    return {"part": part, "seconds": round(time.monotonic() - began), **result}


def device_kind() -> str:
    """From a process of its own, so that this one holds none of the card's memory."""
    command = [sys.executable, "-c", "import jax; print(jax.devices()[0].device_kind)"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="qwen3_8b", choices=SHAPES, help="Default: qwen3_8b.")
    parser.add_argument(
        "--parts",
        type=lambda text: text.split(","),
        default=CHECKS + TIMINGS,
        help=f"By default all of {', '.join(CHECKS + TIMINGS)}.",
    )
    parser.add_argument("--interpret", action="store_true", help="Run the GPU's kernels in XLA.")
    parser.add_argument(
        "--output",
        type=Path,
        default="accelerator_check.jsonl",
        help="Is appended to. Default: %(default)s.",
    )
    options, failed = parser.parse_args(), []
    if unknown := set(options.parts) - {*CHECKS, *TIMINGS}:
        parser.error(
            f"--parts has {', '.join(unknown)}. Choose among {', '.join(CHECKS + TIMINGS)}."
        )
    if (kind := device_kind()) == "cpu" and not options.interpret:
        parser.error(
            f"The JAX of {sys.executable} finds no accelerator. Install the one for your card, or "
            "give --model=tiny --interpret to run on the CPU."
        )
    print(f"Device: {kind}.", file=sys.stderr)
    # One process at a time can open a TPU.
    side_by_side = 1 if Path("/dev/accel0").exists() or Path("/dev/vfio/0").exists() else 8
    with options.output.open("a", buffering=1) as output:
        for parts, workers in ((CHECKS, min(side_by_side, os.cpu_count() or 1)), (TIMINGS, 1)):
            with concurrent.futures.ThreadPoolExecutor(workers) as pool:
                chosen = (part for part in parts if part in options.parts)
                started = [pool.submit(run_part, part, options, workers > 1) for part in chosen]
                for finished in concurrent.futures.as_completed(started):
                    result = finished.result()
                    print(line := json.dumps(result), flush=True)
                    output.write(line + "\n")
                    failed += [] if result.get("passed", True) else [result["part"]]
    print(f"Failed: {', '.join(failed)}." if failed else "All passed.", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
