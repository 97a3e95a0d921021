"""Tests `train`'s learning curve, and fits the constants of specjax/autotune/forecast.py.

    python benchmarks/forecasts.py FOLDER WORK [WORKLOADS [ANSWERS [NEW_TOKENS]]]

FOLDER is as for traffic.py, and WORK keeps the runs, which resume. For each workload, a drafter is
trained with the default settings on ANSWERS answers and on four times as many. Both drafters are
then replayed on 64 other answers: in chains as long as the curve is of, and in longer ones.
"""

import gzip
import itertools
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import scipy.stats
from tables import print_header, print_row
from traffic import Messages, conversations

import specjax
from specjax.decode.replay import record, replay
from specjax.decode.requests import Request
from specjax.formats.stored import StoredDrafter
from specjax.perf.replayed import ReplayedEvaluation
from specjax.settings import DEFAULT_TARGET, Decoding
from specjax.target.loading import Target

STUDY = Path(__file__).with_name("results") / "study_135m.json.gz"
TEST, LONG_CHAIN = 64, 7


def fit_entropy() -> tuple[float, float]:
    """The line of one drafter's rounds for a token, over the study's tasks."""
    study = json.loads(gzip.decompress(STUDY.read_bytes()))
    rows = [
        (study["tasks"][row["task"]]["entropy"], 1 / row["acceptance_length"])
        for row in study["acceptance"]
        if (row["drafter"], row["budget"], row["temperatures"]) == ("bundled", 8, "0|0")
        if row["task"] in study["tasks"]
    ]
    line = scipy.stats.linregress(*np.transpose(rows))
    print(f"INTERCEPT {line.intercept:.2f}, PER_NAT {line.slope:.2f}, r {line.rvalue:.2f}")
    return line.intercept, line.slope


def survey(target: Target, log: list[Messages], new_tokens: int) -> tuple[float, float]:
    """The entropy, and suffix lookup's acceptance length over prompt lookup's."""
    requests = [Request(n, target.chat.encode(messages)) for n, messages in enumerate(log)]
    decoding = Decoding(new_tokens)
    records = list(record(target, requests, decoding, ()))
    prompt, suffix = (
        sum(
            len(own.round_lengths())
            for some, others in itertools.permutations([records[::2], records[1::2]])
            for own in replay(
                target, specjax.load_drafter(name, target), some, decoding, earlier=others
            )
        )
        for name in ("ngram", "suffix")
    )
    return float(np.concatenate([own.entropy for own in records]).mean()), prompt / suffix


def replayed(**keywords: object) -> list[float]:
    evaluation = specjax.evaluate(**keywords)
    assert isinstance(evaluation, ReplayedEvaluation)
    return [row.acceptance_length for row in evaluation.pooled]


def main(
    folder: Path, work: Path, workloads: str = "chat,code", answers: int = 128, new_tokens: int = 96
) -> None:
    intercept, per_nat = fit_entropy()
    scaling = []  # Each run's tokens, and its acceptance length over the line's.
    target = specjax.load_target(DEFAULT_TARGET)
    measured = (f"On {answers} answers", f"Predicted for {4 * answers}", "Measured", "Error")
    print_header("Workload", "Drafts", *measured)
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
        entropy, resemblance = survey(target, log[:TEST], new_tokens)
        rounds = (intercept + per_nat * entropy) / resemblance
        tokens = (run.settings.corpus_answer_tokens for run in runs)
        scaling += zip(tokens, rounds * np.array(served), strict=True)
    line = scipy.stats.linregress(*np.log(scaling).T)
    print(f"\nTOKENS {np.exp(-line.intercept / line.slope):.2g}, EXPONENT {line.slope:.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:4], *map(int, sys.argv[4:]))
