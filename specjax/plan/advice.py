"""From a study's results, an engine's timings or both, to a plan that a person can act on."""

from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath

import numpy as np

from specjax.formats.engines import ENGINES
from specjax.io.documents import Format, Json
from specjax.io.errors import UserError, did_you_mean, require
from specjax.perf.costs import OURS, PLAIN, CostModel, Timings, Work
from specjax.perf.timing_files import parse_timings
from specjax.plan import deployment
from specjax.plan.deployment import Offer
from specjax.plan.planner import Candidate, Planner, Range
from specjax.plan.settings import ALL, parse_temperatures

RESULTS, PLAN = Format("specjax-study", 1), Format("specjax-plan", 1)
_CLOSE = 0.03  # Speeds that the timings cannot tell apart.


def read_results(path: str) -> tuple[Json, Path]:
    """A study's results, from its folder or the file itself, and the folder."""
    given = Path(path).expanduser()
    file = given / "results.json" if given.is_dir() else given
    require(file.exists(), f"{file} does not exist. Give the --output of `specjax study`.")
    return RESULTS.read(file), file.parent


def studied(results: Json, temperatures: str, model: CostModel) -> list[Candidate]:
    """Plain decoding, then every budget of every drafter that has been both scored and timed."""
    works: dict[tuple[str, int], dict[str, Work]] = {(PLAIN, 1): {}}
    for row in results["acceptance"]:
        if row["temperatures"] == temperatures:
            prompt, tokens = row["prompt_tokens"], row["answer_tokens"]
            demands = {(row["drafter"], int(b)): demand for b, demand in row["demand"].items()}
            for key, demand in ({(PLAIN, 1): [tokens - 1, 1, 0]} | demands).items():
                if key[1] <= max(model.budgets(key[0]), default=0):
                    work = Work._make([prompt, tokens, *demand, row["context"]])
                    works.setdefault(key, {}).setdefault(row["task"], work)
    require(bool(works[PLAIN, 1]), f"The study has no results at temperatures {temperatures}.")
    return [Candidate(*key, work) for key, work in works.items()]


def _served(timings: Timings) -> list[Candidate]:
    """By the acceptance that the engine counted, as if answers were long."""
    candidates = []
    for drafter, budget in sorted(
        {(s.drafter, s.budget) for s in timings.steps}, key=lambda k: k[1]
    ):
        steps = [s for s in timings.steps if (s.drafter, s.budget) == (drafter, budget)]
        lengths = (
            [1.0] if budget == 1 else [s.acceptance_length for s in steps if s.acceptance_length]
        )
        require(bool(lengths), f"The timings give no acceptance_length for {drafter}. Add --study.")
        width = np.mean([s.tokens / s.concurrency if s.tokens else budget for s in steps])
        context, rounds = np.mean([step.context for step in steps]), 1e9
        work = Work(
            0, 1 + rounds * float(np.mean(lengths)), rounds, float(width), 0, float(context)
        )
        candidates.append(Candidate(drafter, budget, {ALL: work}))
    return candidates


def _offers(results: Json | None, folder: Path, timings: Timings) -> dict[str, Offer]:
    if results is None:
        engines = [timings.engine] if timings.engine in ENGINES else list(ENGINES)
        return {
            step.drafter: Offer(method, step.drafter, engines if method else [])
            for step in timings.steps
            for method in [step.method or deployment.guess_method(step.drafter)]
        }
    return {
        name: Offer(own["method"], path, own["engines"], own["branches"], own["exported"])
        for name, own in results["drafters"].items()
        for path in [str(folder / own["path"]) if own["in_study"] else own["path"]]
    }


def _loads(entry: Range) -> str:
    span = f"{entry.first} to {entry.last}" if entry.first < entry.last else entry.first
    return f"{span} request{'s' * (entry.last > 1)}"


def _recommend(planner: Planner, task: str, drafter: str) -> Iterator[str]:
    gains, most = planner.speedups(task, [drafter]), len(planner.loads)
    last = planner.pays_up_to(task, [drafter])
    if not last:
        yield "Decode plainly: no drafter is faster at any load."
        return
    ranges = [entry for entry in planner.schedule(task, [drafter]) if entry.budget > 1]
    first = ranges[0].first
    load = _loads(ranges[0]._replace(last=first))
    yield f"Use {drafter}: {gains[first - 1]:.2f}× plain decoding with {load} at a time."
    budgets = ", ".join(f"{entry.budget} for {_loads(entry)}" for entry in ranges)
    yield f"Set its budget to {budgets}."
    if last < most:
        yield f"From {last + 1} requests at a time, it stops paying: switch speculation off."
    else:
        yield f"It still pays at {most}, the highest load considered: {gains[-1]:.2f}×."
    ranked = planner.rank(task)
    close = [
        n for n, gain in ranked.items() if n != drafter and gain > ranked[drafter] / (1 + _CLOSE)
    ]
    if close:
        yield f"Within {_CLOSE:.0%} of it, which timings cannot resolve: {', '.join(close)}."


def _settings(
    planner: Planner, task: str, engine: str, offers: Mapping[str, Offer], sampled: bool
) -> Json | None:
    """For the best drafter that the engine serves, if that ever pays."""
    name = next((name for name in planner.rank(task) if engine in offers[name].engines), PLAIN)
    if not (last := planner.pays_up_to(task, [name])):
        return None
    offer, schedule = offers[name], planner.schedule(task, [name])
    if engine == "vllm":
        body = {"speculative_config": deployment.vllm(offer, schedule, sampled)}
    else:
        body = deployment.sglang(offer, schedule, planner.fixed_budget(task, name, last), sampled)
    export = ["specjax", "export", f"--drafter={offer.path}", f"--format={engine}"]
    command = None if offer.exported else [*export, f"--output={offer.model(engine)}"]
    return {"drafter": name, "pays_up_to": last, "export": command, **body}


def _check_target(results: Json, timings: Timings) -> None:
    ours, theirs = results["target"]["name"], timings.target
    require(
        theirs is None or PurePath(theirs).name.lower() == PurePath(ours).name.lower(),
        f"The timings are of {theirs}, but the study is of {ours}. If that is the same model "
        'under another name, delete "target" from the timings.',
    )


def make_plan(
    results: Json | None,
    timings: Timings | None = None,  # Instead of the study's own.
    *,
    folder: Path = Path(),
    task: str = ALL,
    temperatures: str | None = None,
    engine: str | None = None,
    max_concurrency: int | None = None,
) -> tuple[Json, Planner]:
    notes, pair = [], parse_temperatures(temperatures or "0/0")
    if results and not timings:
        require(
            bool(results["timings"]),
            "The study has timed nothing yet. Finish it, or add --timings.",
        )
        timings = parse_timings(results["timings"], "The study")
    assert timings
    model, offers = CostModel(timings), _offers(results, folder, timings)
    if results:
        _check_target(results, timings)
        timed_at = parse_temperatures(results["settings"]["temperatures"][0])
        pair = pair if temperatures else timed_at
        if pair != timed_at and timings.engine == OURS:
            notes.append(
                f"Acceptance is at temperatures {pair}, but rounds were timed at {timed_at}."
            )
        candidates = studied(results, str(pair), model)
        if untimed := [name for name in offers if not model.budgets(name)]:
            notes.append(f"Left out, for want of timings: {', '.join(untimed)}.")
    else:
        candidates = _served(timings)
    if engine:
        title = ENGINES[engine].title
        require(
            ENGINES[engine].sampled_drafts or not pair.draft, f"{title} does not sample drafts."
        )
        unserved = {c.drafter: 0 for c in candidates[1:] if engine not in offers[c.drafter].engines}
        candidates = [c for c in candidates if c.drafter not in unserved]
        if unserved:
            notes.append(f"Left out, as {title} cannot serve them: {', '.join(unserved)}.")
    if len(candidates) < 2:
        raise UserError(" ".join(["No drafter has both an acceptance length and timings.", *notes]))
    tasks = candidates[0].work
    require(
        task in tasks,
        f"--task={task} is unknown.{did_you_mean(task, tasks)} Choose among {', '.join(tasks)}.",
    )
    highest = max(step.concurrency for step in timings.steps)
    planner = Planner(candidates, model, max_concurrency or highest)
    if len(planner.loads) > highest:
        notes.append(f"Loads above {highest} were not timed, and are extrapolated.")
    engines = [engine] if engine else list(ENGINES)
    if timings.engine and (others := [ENGINES[e].title for e in engines if e != timings.engine]):
        notes.append(
            f"Rounds were timed in {timings.engine}. Costs differ in {' and '.join(others)}: "
            "time yours with `specjax eval --endpoint`, and give --timings."
        )
    drafter = next(iter(planner.rank(task)))
    plan = {
        "target": results["target"]["name"] if results else timings.target,
        "task": task,
        "temperatures": str(pair),
        "timed_in": timings.engine,
        "advice": list(_recommend(planner, task, drafter)),
        "notes": notes,
        "drafter": drafter if planner.pays_up_to(task, [drafter]) else PLAIN,
        "schedule": [entry._asdict() for entry in planner.schedule(task, [drafter])],
        "pays_up_to": {task: planner.pays_up_to(task) for task in tasks},
        "choices": planner.choices(),
        "break_even": planner.break_even(task),
        **{e: _settings(planner, task, e, offers, pair.draft > 0) for e in engines},
    }
    return plan, planner
