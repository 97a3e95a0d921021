"""`specjax.make_plan`: from a study's results, timings or both, to a plan."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

from specjax.formats.engines import ENGINES
from specjax.io.errors import UserError, did_you_mean, require
from specjax.io.files import local_path, spare_inputs
from specjax.io.keywords import as_keywords
from specjax.perf.costs import PLAIN, CostModel, Timings, join
from specjax.perf.settings import ADAPTIVE
from specjax.perf.timing_files import open_timings
from specjax.plan import advice, candidates, deployment
from specjax.plan.candidates import Candidate
from specjax.plan.deployment import Offer
from specjax.plan.forecast import UNTOLD
from specjax.plan.planner import Planner
from specjax.plan.results import FILES, Plan
from specjax.plan.settings import PLANNED, PlanOptions, Question, Temperatures, parse_temperatures
from specjax.plan.study_results import StudyResults, open_study


def _timings(question: Question, study: StudyResults | None) -> Timings:
    if study and not question.timings:
        if study.timings is None:
            raise UserError("The study has timed nothing yet. Finish it, or add --timings.")
        timed_at = str(study.settings.pairs[0])
        return dataclasses.replace(study.timings, temperatures=timed_at, adapter=study.adapter)
    timings = join([*map(open_timings, question.timings)])
    if study is None:
        return timings
    ours, theirs = study.target.name, timings.target
    require(
        theirs is None or PurePath(theirs).name.lower() == PurePath(ours).name.lower(),
        f"The timings are of {theirs}, but the study is of {ours}. If that is the same model "
        'under another name, delete "target" from the timings.',
    )
    return dataclasses.replace(timings, adapter=timings.adapter or study.adapter)


def _temperatures(question: Question, study: StudyResults | None, timings: Timings) -> Temperatures:
    """Those of the acceptance that is planned with."""
    asked = parse_temperatures(question.temperatures) if question.temperatures else None
    if study:
        return asked or study.settings.pairs[0]
    timed_at = parse_temperatures(timings.temperatures) if timings.temperatures else None
    require(
        not (asked and timed_at) or asked == timed_at,
        f"--temperatures is {asked}, but the timings were measured at {timed_at}. Add --study.",
    )
    return asked or timed_at or Temperatures(0, 0)


def _servable(
    found: Sequence[Candidate], engine: str, offers: Mapping[str, Offer], pair: Temperatures
) -> tuple[list[Candidate], list[str]]:
    """Those that the engine serves, and a note on the others."""
    serving = ENGINES[engine]
    require(serving.sampled_drafts or not pair.draft, f"{serving.title} does not sample drafts.")
    unserved = dict.fromkeys(
        c.drafter for c in found[1:] if engine not in offers[c.drafter].engines
    )
    reasons = {
        f"{serving.title} cannot serve them": [name for name in unserved if offers[name].method],
        "neither the timings' method nor a folder tells their kind": [
            name for name in unserved if not offers[name].method
        ],
    }
    notes = [f"Left out, as {why}: {', '.join(names)}." for why, names in reasons.items() if names]
    return [c for c in found if c.drafter not in unserved], notes


def _study_notes(study: StudyResults, model: CostModel, pair: Temperatures) -> Iterator[str]:
    timed_at = model.timings.temperatures
    if timed_at and timed_at != str(pair):
        yield f"Acceptance is at temperatures {pair}, but rounds were timed at {timed_at}."
    if untimed := [name for name in study.drafters if not model.budgets(name)]:
        yield f"Left out, for want of timings: {', '.join(untimed)}."
    if cut := study.settings.min_confidence:
        yield f"Drafts were cut below a probability of {cut:g}, which vLLM and SGLang do not do."
    if stale := dict.fromkeys(cell.kind for cell in study.stale):
        yield f"Cells of these kinds were computed by an earlier specjax: {', '.join(stale)}."


def _evaluation_notes(timings: Timings) -> Iterator[str]:
    drafting = [row for row in timings.measured if row.budget != 1]
    if any(row.budget == ADAPTIVE for row in drafting):
        yield "Left out: adaptive budgets, which no engine's settings express."
    if cut := dict.fromkeys(row.drafter for row in drafting if row.min_confidence):
        yield (
            f"Unlikely drafts of {', '.join(cut)} were cut, which vLLM and SGLang do not do. "
            "`specjax eval --min_confidence=0` verifies them all."
        )
    if any(not row.speedup_interval for row in drafting):
        yield f"Where a speed-up was measured without an interval, ±{UNTOLD:.0%} stands for one."


def _timing_notes(planner: Planner, engines: Sequence[str]) -> Iterator[str]:
    lowest, highest, timed_in = min(planner.timed), max(planner.timed), planner.model.timings.engine
    if lowest > 1:
        yield f"Loads below {lowest} were not timed, and are extrapolated."
    if len(planner.loads) > highest:
        yield f"Loads above {highest} were not timed, and are extrapolated."
    if timed_in and (others := [ENGINES[e].title for e in engines if e != timed_in]):
        yield (
            f"Rounds were timed in {timed_in}. Costs differ in {' and '.join(others)}: "
            "time yours with `specjax eval --endpoint`, and give --timings."
        )


def answer(question: Question) -> Plan:
    study, task = open_study(question.study) if question.study else None, question.task
    timings = _timings(question, study)
    model, pair = CostModel(timings), _temperatures(question, study, timings)
    if study:
        found, offers = candidates.from_study(study, str(pair), model), deployment.studied(study)
        notes = [*_study_notes(study, model, pair)]
    else:
        found, offers = candidates.from_timings(timings), deployment.timed(timings)
        notes = [*_evaluation_notes(timings)]
    engine = question.engine or (study.settings.engine if study else None)
    if engine:
        found, left_out = _servable(found, engine, offers, pair)
        notes += left_out
    if len(found) < 2:
        raise UserError(" ".join(["No drafter has both an acceptance length and timings.", *notes]))
    tasks = found[0].tasks
    require(
        task in tasks,
        f"--task={task} is unknown.{did_you_mean(task, tasks)} Choose among {', '.join(tasks)}.",
    )
    highest = max(step.concurrency for step in timings.steps)
    planner = Planner(found, model, question.max_concurrency or highest)
    measured = bool(tasks[task].measured)
    end_to_end = measured or bool(study and timings.prefills)
    drafter, engines = next(iter(planner.rank(task))), [engine] if engine else [*PLANNED]
    deployed = deployment.Deployment(planner, task, offers, sampled=pair.draft > 0)
    return Plan(
        target=study.target.name if study else timings.target,
        task=task,
        temperatures=str(pair),
        timed_in=timings.engine,
        end_to_end=end_to_end,
        measured=measured,
        advice=[*advice.recommend(planner, task, drafter, end_to_end)],
        notes=[*notes, *_timing_notes(planner, engines), *deployed.notes(engines)],
        drafter=drafter if planner.pays_up_to(task) else PLAIN,
        schedule=planner.schedule(task, drafter),
        pays_up_to={task: planner.pays_up_to(task) for task in tasks},
        choices=planner.choices(),
        break_even=planner.break_even(task),
        vllm=deployed.vllm() if "vllm" in engines else None,
        sglang=deployed.sglang() if "sglang" in engines else None,
        planner=planner,
    )


@as_keywords("options")
def make_plan(options: PlanOptions) -> Plan:
    """Picks the drafter and budget for each task and concurrency, with engines' settings for it.

    `study` may be what `run_study` returned, and `timings` what `evaluate` did.
    """
    question, folder = options.question, local_path(options.output or "")
    plan = answer(question)
    if options.output:
        spare_inputs(*(folder / name for name in FILES), timings=question.timings)
        plan.write(folder)
    return plan
