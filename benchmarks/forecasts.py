"""Tests `train`'s learning curve, and fits the constants of specjax/autotune/forecast.py.

    python benchmarks/forecasts.py --folder=FOLDER --work=WORK

For each workload, a drafter is trained with the default settings on --answers answers and on four
times as many. Both are then replayed on 64 other answers: in chains as long as the curve is of, and
in longer ones.
"""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import scipy.optimize
from reporting import Reported, report
from specjax_launch import cli
from traffic import conversations

import specjax
from specjax.autotune.forecast import acceptance_length, novelty
from specjax.data.corpus import load_corpus
from specjax.formats.stored import StoredDrafter
from specjax.io.documents import Json
from specjax.io.options import option, required
from specjax.perf.replayed import ReplayedEvaluation
from specjax.settings import DEFAULT_TARGET
from specjax.train.run import TrainedDrafter

TEST, LONG_CHAIN = 64, 7


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Reported):
    folder: str = required("As for traffic.py.")
    work: str = required("Keeps the runs, which resume.")
    workloads: tuple[str, ...] = option(("chat", "code"), "Of traffic.py.")
    answers: int = option(128, "In the smaller corpus.")
    max_new_tokens: int = option(96, "The longest answer.")


def fit_forecast(runs: list[tuple[float, int, float]]) -> Json:
    """Each has its traffic's novelty, its corpus's tokens and its acceptance length."""

    def errors(constants: np.ndarray) -> list[float]:
        return [acceptance_length(v, n, 1, *constants) / length - 1 for v, n, length in runs]

    fit = scipy.optimize.least_squares(errors, [1, 1000], bounds=(1e-3, np.inf), x_scale="jac")
    return {"gain": fit.x[0], "tokens": fit.x[1], "errors": fit.fun.tolist()}


def replayed(**keywords: object) -> list[float]:
    evaluation = specjax.evaluate(**keywords)
    assert isinstance(evaluation, ReplayedEvaluation)
    return [row.acceptance_length for row in evaluation.pooled]


def main(options: Options) -> None:
    folder, work, answers = Path(options.folder), Path(options.work), options.answers
    fitted, rows = [], []
    target = specjax.load_target(DEFAULT_TARGET)
    for workload in options.workloads:
        log, home = conversations(folder, workload, TEST + 4 * answers), work / workload
        shared = {"target": target, "max_new_tokens": options.max_new_tokens}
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
            predicted, *interval = (small * ratios).tolist()
            lengths = {"small": small, "large": large, "predicted": predicted, "interval": interval}
            rows.append({"workload": workload, "drafts": drafts, **lengths})
        floor = target.backend.tuning.min_confidence
        served = replayed(target=target, data=test, drafters=paths, min_confidence=floor)
        novel = novelty(load_corpus(home / "test").samples)
        for run, length in zip(runs, served, strict=True):
            fitted.append((novel, run.settings.corpus_answer_tokens, length))
    result = {"results": rows, "answers": answers, "constants": fit_forecast(fitted)}
    report(options, "forecasts", result)


if __name__ == "__main__":
    cli.script(Options, main)
