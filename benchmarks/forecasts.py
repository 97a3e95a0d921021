"""Fits the constants of specjax/autotune/forecast.py, and tests `train`'s learning curve.

    python benchmarks/forecasts.py FOLDER WORK [ANSWERS [NEW_TOKENS]]

FOLDER is as for traffic.py, and WORK keeps the runs, which resume. For each workload, the default
recipe is trained for two epochs on ANSWERS answers and on four times as many. Both drafters are
then replayed on 32 other answers.
"""

import gzip
import json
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
TEST, HELD_OUT, EPOCHS, BATCH = 32, 8, 2, 4


def fit_entropy() -> None:
    """The bundled drafter's rounds for a token, on the study's tasks."""
    study = json.loads(gzip.decompress(STUDY.read_bytes()))
    rows = [
        (study["tasks"][row["task"]]["entropy"], 1 / row["acceptance_length"])
        for row in study["acceptance"]
        if (row["drafter"], row["budget"], row["temperatures"]) == ("bundled", 8, "0|0")
        if row["task"] != "all"
    ]
    line = scipy.stats.linregress(*np.transpose(rows))
    print(f"INTERCEPT {line.intercept:.2f}, PER_NAT {line.slope:.2f}, r {line.rvalue:.2f}")


def replayed(**keywords: object) -> list[float]:
    evaluation = specjax.evaluate(**keywords)
    assert isinstance(evaluation, ReplayedEvaluation)
    return [row.acceptance_length for row in evaluation.pooled]


def main(folder: Path, work: Path, answers: int = 48, new_tokens: int = 64) -> None:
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
    for workload in ("chat", "code"):
        log, home = conversations(folder, workload, TEST + 4 * answers), work / workload
        shared = {"target": target, "max_new_tokens": new_tokens}
        test = specjax.build_corpus(prompts=log[:TEST], output=home / "test", **shared)
        runs = []
        for size in (answers, 4 * answers):
            if not (home / f"{size}.json").exists():  # The corpus grows, so a run cannot be redone.
                corpus = specjax.build_corpus(
                    prompts=log[TEST:][:size], output=home / "corpus", **shared
                )
                trained = specjax.train_drafter(
                    target=target,
                    data=corpus,
                    output=home / str(size),
                    steps=EPOCHS * size // BATCH,
                    evaluate_every=EPOCHS * size // BATCH // (8 if size == answers else 2),
                    batch_size=BATCH,
                    held_out=HELD_OUT,
                )
                (home / f"{size}.json").write_text(json.dumps(trained.as_json()))
            runs.append(json.loads((home / f"{size}.json").read_text()))
        paths = [run["output"] for run in runs]
        networks = {path: StoredDrafter(path, target).build() for path in paths}
        small, large = replayed(target=target, data=test, drafters=networks, min_confidence=0)
        served_small, served_large = replayed(target=target, data=test, drafters=paths)
        outlook = runs[0]["learning_curve"]["four_times_the_data"]
        # The curve is of the run's own few held-out answers, so its ratio is what carries over.
        scale = small / runs[0]["acceptance_length"]
        predicted, low, high = scale * np.array(
            [outlook["acceptance_length"], *outlook["interval"]]
        )
        print_row(
            workload,
            str(answers),
            f"{small:.2f}",
            f"{large:.2f}",
            f"{predicted:.2f} ({low:.2f} to {high:.2f})",
            f"{predicted / large - 1:+.0%}",
            f"{np.log(served_large / served_small) / np.log(4):.2f}",
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:]))
