"""Tests `train`'s learning curve, and fits the constants of specjax/autotune/forecast.py.

    python benchmarks/forecasts.py FOLDER WORK [WORKLOADS [ANSWERS [NEW_TOKENS]]]

FOLDER is as for traffic.py, and WORK keeps the runs, which resume. For each workload, a drafter is
trained with the default settings on ANSWERS answers and on four times as many. Both drafters are
then replayed on 64 other answers.
"""

import gzip
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import scipy.stats
from tables import print_header, print_row
from traffic import conversations

import specjax
from specjax.formats.stored import StoredDrafter
from specjax.perf.replayed import ReplayedEvaluation
from specjax.settings import DEFAULT_TARGET

STUDY = Path(__file__).with_name("results") / "study_135m.json.gz"
TEST = 64


def fit_entropy() -> None:
    """The bundled drafter's rounds for a token, on the study's tasks."""
    study = json.loads(gzip.decompress(STUDY.read_bytes()))
    rows = [
        (study["tasks"][row["task"]]["entropy"], 1 / row["acceptance_length"])
        for row in study["acceptance"]
        if (row["drafter"], row["budget"], row["temperatures"]) == ("bundled", 8, "0|0")
        if row["task"] in study["tasks"]
    ]
    line = scipy.stats.linregress(*np.transpose(rows))
    print(f"INTERCEPT {line.intercept:.2f}, PER_NAT {line.slope:.2f}, r {line.rvalue:.2f}")


def replayed(**keywords: object) -> list[float]:
    evaluation = specjax.evaluate(**keywords)
    assert isinstance(evaluation, ReplayedEvaluation)
    return [row.acceptance_length for row in evaluation.pooled]


def main(
    folder: Path, work: Path, workloads: str = "chat,code", answers: int = 128, new_tokens: int = 96
) -> None:
    fit_entropy()
    target = specjax.load_target(DEFAULT_TARGET)
    print_header(
        "Workload",
        "Answers",
        "Acceptance length",
        "At four times",
        "Predicted",
        "Error",
        "EXPONENT",
    )
    for workload in workloads.split(","):
        log, home = conversations(folder, workload, TEST + 4 * answers), work / workload
        shared = {"target": target, "max_new_tokens": new_tokens}
        test = specjax.build_corpus(prompts=log[:TEST], output=home / "test", **shared)
        runs = []
        for size in (answers, 4 * answers):
            if runs and not (home / f"corpus_{size}").exists():  # It goes on from the smaller one.
                shutil.copytree(home / f"corpus_{answers}", home / f"corpus_{size}")
            corpus = specjax.build_corpus(
                prompts=log[TEST:][:size], output=home / f"corpus_{size}", **shared
            )
            runs.append(specjax.train_drafter(target=target, data=corpus, output=home / str(size)))
        paths = [run.output for run in runs]
        networks = {path: StoredDrafter(path, target).build() for path in paths}
        small, large = replayed(target=target, data=test, drafters=networks, min_confidence=0)
        floor = target.backend.tuning.min_confidence
        served = replayed(target=target, data=test, drafters=paths, min_confidence=floor)
        assert runs[0].learning_curve
        outlook = runs[0].learning_curve.four_times_the_data
        # The curve is of the run's own few held-out answers, so its ratio is what carries over.
        scale = small / runs[0].acceptance_length
        predicted, low, high = scale * np.array([outlook.acceptance_length, *outlook.interval])
        print_row(
            workload,
            str(answers),
            f"{small:.2f}",
            f"{large:.2f}",
            f"{predicted:.2f} ({low:.2f} to {high:.2f})",
            f"{predicted / large - 1:+.1%}",
            f"{np.log(served[1] / served[0]) / np.log(4):.2f}",
        )
        print(f"With lookup and trees: {served[0]:.2f} and {served[1]:.2f}", file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:4], *map(int, sys.argv[4:]))
