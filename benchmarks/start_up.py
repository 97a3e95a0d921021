"""What hiding a package saves at start-up, where that package is installed.

python benchmarks/start_up.py   # Needs PyTorch: `make oracle`.
"""

import statistics
import sys

from processes import measure

IMPORTS = {"torch": "from transformers import AutoTokenizer", "jax": "import cvxpy"}
PROGRAM = """
from specjax.io.imports import hidden
with hidden({package!r}):
    {statement}
print({{}})
"""
REPEATS = 3


def main() -> None:
    for package, statement in IMPORTS.items():
        for label, name in (("hidden", package), ("visible", "")):
            program = PROGRAM.format(package=name, statement=statement)
            costs = [measure(sys.executable, "-c", program) for _ in range(REPEATS)]
            seconds = statistics.median(cost.cpu_seconds for cost in costs)
            print(
                f"{statement}, {package} {label}: {seconds:.1f} CPU s, {costs[0].gigabytes:.2f} GB"
            )


if __name__ == "__main__":
    main()
