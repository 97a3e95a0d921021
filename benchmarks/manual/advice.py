"""What `advise`, `tune`, `train` and `plan` predict, beside what is then measured."""

import functools
from collections.abc import Iterator

from manual.bench import Bench, Measurement
from manual.blocks import caption, stored, table, times
from specjax.io.documents import Json

_LARGER = "--target=HuggingFaceTB/SmolLM2-360M-Instruct"
_RUNS = {
    "advice_135m": ("--minutes=5",),
    "advice_360m": (_LARGER, "--workloads=chat,code", "--prompts=32", "--minutes=6"),
    "advice_360m_support": (
        *(_LARGER, "--workloads=support", "--max_new_tokens=256"),
        *("--prompts=32", "--minutes=15", "--served=40"),
    ),
}
_OPTIONS = ("ngram", "suffix", "bundled", "bundled+suffix")
_CLOSE = 0.1  # The error that `advise` aims to stay within.


def _advice(name: str, bench: Bench) -> Json:
    folders = f"--folder={bench.data('prompts')}", f"--work={bench.fresh(name)}"
    return bench.result("advice", *folders, *_RUNS[name])


def _forecasts(bench: Bench) -> Json:
    folders = f"--folder={bench.data('prompts')}", f"--work={bench.fresh('forecasts')}"
    return bench.result("forecasts", *folders)


MEASUREMENTS = {
    "predictions": Measurement(
        10, lambda bench: bench.result("predictions", f"--folder={bench.fresh('predictions')}")
    ),
    "forecasts": Measurement(15, _forecasts),
    **{
        name: Measurement(minutes, functools.partial(_advice, name))
        for name, minutes in zip(_RUNS, (30, 22, 27), strict=True)
    },
}


def _error(claim: Json) -> float:
    return claim["said"] / claim["measured"] - 1


def _claims(row: Json) -> dict[str, Json]:
    return {claim["what"]: claim for claim in row["claims"]}


def advice() -> Iterator[str]:
    runs = [(result, row) for result in map(stored, _RUNS) for row in result["results"]]

    def cell(claim: Json | None) -> str:
        return f"{claim['said']:.2f}, {claim['measured']:.2f}" if claim else ""

    yield table(
        ("Target", "Log", *(f"`{name}`" for name in _OPTIONS), "Trained", "Minutes of `tune`"),
        (
            (
                result["target"].split("-")[-2],
                row["workload"].capitalize(),
                *(cell(_claims(row).get(name)) for name in (*_OPTIONS, "trained")),
                f"{row['tune']['seconds'] / 60:.1f} of {result['minutes']:g}",
            )
            for result, row in runs
        ),
        labels=2,
    )
    claims = [claim for _, row in runs for claim in row["claims"]]
    free = [_error(claim) for claim in claims if claim["what"] in _OPTIONS]
    trained = [_error(claim) for claim in claims if claim["what"] == "trained"]
    yield (
        f"The free options are within {_CLOSE:.0%} in {sum(abs(e) <= _CLOSE for e in free)} cells "
        f"of {len(free)}, and the worst is off by {max(free, key=abs):+.0%}. The forecast for "
        f"training is off by {min(trained):+.0%} to {max(trained):+.0%}."
    )
    row = runs[-1][1]
    new, served = _claims(row)["trained"], _claims(row)["served"]
    yield (
        f"In the last row, `tune` trained on {row['tune']['answers']} answers and reported "
        f"{times(new['measured'], new['interval'])} on held-out prompts, where `ngram` gave "
        f"{times(row['tune']['held_out']['ngram'])}. The command that it printed then delivered "
        f"{times(served['measured'], served['interval'])} over HTTP, on other prompts."
    )
    yield caption(*_RUNS)


def tune_headline() -> Iterator[str]:
    long, short = stored("advice_360m_support"), stored("advice_360m")
    rows = {row["workload"]: row for own in (long, short) for row in own["results"]}
    best, worst = (_claims(rows[own])["trained"]["measured"] for own in ("support", "chat"))
    yield (
        f"In {long['minutes']:g} minutes on two cores, `tune` made SmolLM2-360M {times(best)} as "
        f"fast on support conversations. {short['minutes']:g} minutes on varied chat gave "
        f"{times(worst)}."
    )


def learning_curve() -> Iterator[str]:
    result = stored("forecasts")
    small, large = result["answers"], 4 * result["answers"]
    yield table(
        ("Log", "Drafts", f"On {small} answers", f"Predicted for {large}", "Measured", "Error"),
        (
            (
                row["workload"].capitalize(),
                row["drafts"],
                f"{row['small']:.2f}",
                "{:.2f} ({:.2f}–{:.2f})".format(row["predicted"], *row["interval"]),
                f"{row['large']:.2f}",
                f"{row['predicted'] / row['large'] - 1:+.1%}",
            )
            for row in result["results"]
        ),
    )
    yield caption("forecasts")


def cost_model() -> Iterator[str]:
    result = stored("predictions")
    evals, plans = (
        {key.removeprefix(kind): own for key, own in result.items() if key.startswith(kind)}
        for kind in ("eval at ", "plan at ")
    )
    yield table(
        ("Predicted over measured, by requests at a time", *evals),
        (
            (
                f"`{name}`",
                *(f"{own[name]['predicted_over_measured']:.2f}" for own in evals.values()),
            )
            for name in next(iter(evals.values()))
        ),
    )
    choices = ("`{}` at {}".format(*own["choice"]) for own in plans.values())
    shares = (f"{own['share_of_best']:.2f}" for own in plans.values())
    yield table(
        ("Requests at a time", *plans),
        [("The plan's choice and budget", *choices), ("Its share of the best speed", *shares)],
    )
    yield caption("predictions")


BLOCKS = (advice, tune_headline, learning_curve, cost_model)
PICTURES = ()
