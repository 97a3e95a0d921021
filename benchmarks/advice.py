"""Holds what `advise` and `tune` say against what is then measured, on logs of 1,000 requests.

    python benchmarks/advice.py --folder=FOLDER --work=WORK --output=advice.json

For each workload, `eval` measures the free options that `advise` predicted, and `tune` runs for
the minutes that it forecast. With --served, the command that `tune` printed is timed over HTTP, on
prompts that are not in the log. WORK keeps each command's result, so a stopped run resumes.
"""

import dataclasses
import functools
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from processes import BIN, measure, serving
from reporting import Reported, report
from serving import Contender
from specjax_launch import cli
from traffic import WORKLOADS, Messages, conversations

from specjax.io.documents import Json, read_json
from specjax.io.options import option, required
from specjax.perf.timing import interleave, speedup
from specjax.settings import DEFAULT_TARGET

LOGGED = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Reported):
    folder: str = required("As for traffic.py.")
    work: str = required("A folder for this target's runs.")
    target: str = option(DEFAULT_TARGET, "The model.")
    workloads: tuple[str, ...] = option(WORKLOADS, "Of traffic.py.")
    max_new_tokens: int = option(96, "The longest answer.")
    prompts: int = option(40, "That `eval` is given.")
    minutes: float = option(6.0, "That `tune` is given.")
    served: int = option(0, "Prompts to send to the server.")


def _write_log(path: Path, log: Sequence[Messages]) -> Path:
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in log))
    return path


def _run(options: Options, kept: Path, verb: str, **flags: object) -> Json:
    """What the command prints, with the seconds from its start to its exit."""
    if not kept.exists():
        flags |= {"target": options.target, "max_new_tokens": options.max_new_tokens}
        cost = measure(BIN / "specjax", verb, "--json", *(f"--{n}={v}" for n, v in flags.items()))
        kept.write_text(json.dumps(cost.result | {"seconds": cost.seconds}))
    return read_json(kept)


def _served(options: Options, kept: Path, command: list[str], log: Sequence[Messages]) -> Json:
    """It takes turns with the same server without a drafter. The first request warms them up."""
    if not kept.exists():
        command = [str(BIN / command[0]), *command[1:]]
        with serving(command) as drafting, serving([*command, "--drafter=none"]) as plain:
            clients = [
                functools.partial(Contender(server, None).ask, limit=options.max_new_tokens)
                for server in (drafting, plain)
            ]
            laps = interleave(clients, log)
        ours, base = (
            np.array([(lap.result.tokens, lap.seconds) for lap in own[1:]]) for own in laps
        )
        gain, interval = speedup(ours, base)
        kept.write_text(json.dumps({"speedup": gain, "speedup_interval": interval}))
    return read_json(kept)


def _claim(what: str, said: float, row: Json) -> Json:
    measured, interval = row["speedup"], row["speedup_interval"]
    return {"what": what, "said": said, "measured": measured, "interval": interval}


def measure_workload(options: Options, workload: str) -> Json:
    home = Path(options.work) / workload
    home.mkdir(parents=True, exist_ok=True)
    traffic = conversations(Path(options.folder), workload, LOGGED + 1 + options.served)
    log = _write_log(home / "log.jsonl", traffic[:LOGGED])
    minutes = options.minutes
    tuned = _run(
        options, home / "tune.json", "tune", prompts=log, minutes=minutes, output=home / "tuned"
    )
    advice = _run(options, home / "advice.json", "advise", prompts=log, training_minutes=minutes)
    said = {option["drafter"]: option["predicted_speedup"] for option in advice["options"]}
    flags = {"prompts": log, "limit": options.prompts, "drafters": ",".join(sorted(said))}
    free = _run(options, home / "eval.json", "eval", **flags)["pooled"]
    claims = [_claim(row["drafter"], said[row["drafter"]], row) for row in free]
    held_out = {row["drafter"]: row for row in tuned["evaluation"]["pooled"]}
    forecast = advice["training"]["predicted_speedup"]
    claims.append(_claim("trained", forecast, held_out["the new drafter"]))
    if options.served:
        row = _served(options, home / "served.json", tuned["command"], traffic[LOGGED:])
        claims.append(_claim("served", tuned["speedup"], row))
    return {
        "workload": workload,
        "claims": claims,
        "advice": {key: advice[key] for key in ("seconds", "answered", "training", "hardware")},
        "tune": {key: tuned[key] for key in ("seconds", "is_new")}
        | {key: tuned["training"][key] for key in ("answers", "answer_tokens", "steps")}
        | {"held_out": {name: row["speedup"] for name, row in held_out.items()}},
    }


def main(options: Options) -> None:
    results = [measure_workload(options, workload) for workload in options.workloads]
    settings = ("target", "max_new_tokens", "prompts", "minutes", "served")
    result = {name: getattr(options, name) for name in settings} | {"results": results}
    report(options, "advice-benchmark", result)


if __name__ == "__main__":
    cli.script(Options, main)
