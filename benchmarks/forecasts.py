"""Tests `train`'s learning curve, and fits the constants of specjax/autotune/forecast.py.

    python benchmarks/forecasts.py FOLDER WORK [WORKLOADS [ANSWERS [NEW_TOKENS]]]

FOLDER is as for traffic.py, and WORK keeps the runs, which resume. For each workload, a drafter is
trained with the default settings on ANSWERS answers and on four times as many. Both drafters are
then replayed on 64 other answers: in chains as long as the curve is of, and in longer ones.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import scipy.optimize
from tables import print_header, print_row
from traffic import conversations

import specjax
from specjax.autotune.forecast import acceptance_length, novelty
from specjax.data.corpus import load_corpus
from specjax.formats.stored import StoredDrafter
from specjax.perf.replayed import ReplayedEvaluation
from specjax.settings import DEFAULT_TARGET
from specjax.train.run import TrainedDrafter

TEST, LONG_CHAIN = 64, 7


def fit_forecast(runs: list[tuple[float, int, float]]) -> None:
    """Each has its traffic's novelty, its corpus's tokens and its acceptance length."""

    def errors(constants: np.ndarray) -> list[float]:
        return [acceptance_length(v, n, 1, *constants) / length - 1 for v, n, length in runs]

    fit = scipy.optimize.least_squares(errors, [1, 1000], bounds=(1e-3, np.inf), x_scale="jac")
    print("\nGAIN {:.2f}, TOKENS {:.0f}; errors".format(*fit.x), *(f"{e:+.0%}" for e in fit.fun))


def replayed(**keywords: object) -> list[float]:
    evaluation = specjax.evaluate(**keywords)
    assert isinstance(evaluation, ReplayedEvaluation)
    return [row.acceptance_length for row in evaluation.pooled]


def main(
    folder: Path, work: Path, workloads: str, answers: int = 128, new_tokens: int = 96
) -> None:
    fitted = []
    target = specjax.load_target(DEFAULT_TARGET)
    measured = (f"On {answers} answers", f"Predicted for {4 * answers}", "Measured", "Error")
    print_header("Workload", "Drafts", *measured)
    for workload in workloads.split(","):
        log, home = conversations(folder, workload, TEST + 4 * answers), work / workload
        shared = {"target": target, "max_new_tokens": new_tokens}
        test = specjax.build_corpus(prompts=log[:TEST], output=home / "test", **shared)
        runs: list[TrainedDrafter] = []
        for size in (answers, 4 * answers):
            if runs and not (home / f"corpus_{size}").exists():  # It goes on from the smaller one.
                shutil.copytree(home / f"corpus_{answers}", home / f"corpus_{size}")
            corpus = specjax.build_corpus(
                prompts=log[TEST:][:size], output=home / f"corpus_{size}", **shared
            )
            runs.append(specjax.train_drafter(target=target, data=corpus, output=home / str(size)))
        paths = [run.output for run in runs]
        networks = {path: StoredDrafter(path, target).build() for path in paths}
        assert runs[0].learning_curve
        outlook = runs[0].learning_curve.four_times_the_data
        # The curve is of the run's own few held-out answers, so its ratios are what carries over.
        ratios = np.divide(
            [outlook.acceptance_length, *outlook.interval], runs[0].acceptance_length
        )
        for drafts in (networks[paths[0]].trained_drafts, LONG_CHAIN):
            small, large = replayed(target=target, data=test, drafters=networks, budgets=drafts + 1)
            predicted, low, high = small * ratios
            print_row(
                workload,
                str(drafts),
                f"{small:.2f}",
                f"{predicted:.2f} ({low:.2f} to {high:.2f})",
                f"{large:.2f}",
                f"{predicted / large - 1:+.1%}",
            )
        floor = target.backend.tuning.min_confidence
        served = replayed(target=target, data=test, drafters=paths, min_confidence=floor)
        novel = novelty(load_corpus(home / "test").samples)
        for run, length in zip(runs, served, strict=True):
            fitted.append((novel, run.settings.corpus_answer_tokens, length))
    fit_forecast(fitted)


if __name__ == "__main__":
    workloads = (sys.argv[3:] or ["chat,code"])[0]
    main(Path(sys.argv[1]), Path(sys.argv[2]), workloads, *map(int, sys.argv[4:]))
