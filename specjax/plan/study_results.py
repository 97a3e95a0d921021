"""What a study finds, and from which plans and pages are made. docs/study.md explains the keys."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from specjax.io.documents import Format, Json, validated
from specjax.io.errors import require
from specjax.io.files import local_path
from specjax.perf.results import EvaluationRow, Provenance
from specjax.perf.timing_files import StoredTimings
from specjax.plan.results import Plan
from specjax.plan.study_settings import Study

FORMAT = Format("specjax-study", 1)
RESULTS_FILE = "results.json"

Interval = Annotated[list[float], pydantic.Field(min_length=2, max_length=2)] | None  # 95%.
Stage = Literal["retrained", "released"]
_Unstored = pydantic.Field(exclude=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DrafterDescription:
    """Its size, its training, and which engines serve it."""

    taps: tuple[int, ...]  # The target's layers whose hidden states it reads.
    max_budget: int | None
    branches: int  # 1 for a chain, and 0 for a tree whose width follows its budget.
    parameters: int
    method: str  # vLLM's name for its kind.
    recipe: str
    engines: list[str]
    exported: bool = True  # If not, it is in our own layout.
    window: int = 0  # The positions that it attends to; 0 is all.
    training_flops: float | None = None
    learning_rate: float | None = None
    conditions: dict[str, int | float | str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudiedDrafter(DrafterDescription):
    entry: str  # The contender's name, which its weights for several budgets share.
    stage: Stage
    seeds: int
    path: str
    in_study: bool  # Whether `path` is within the study's folder.


@dataclasses.dataclass(frozen=True)
class AcceptanceRatio:
    """Of one drafter's acceptance length to another's."""

    ratio: float
    interval: Interval
    tie: bool
    differs: list[str]  # The conditions of their training.


@dataclasses.dataclass(frozen=True)
class OtherDefinitions:
    """The same rounds, by others' definitions of acceptance length."""

    with_prefill_token: float
    mean_of_answers: float | None
    at_every_anchor: float | None


@dataclasses.dataclass(frozen=True)
class ContextBin:
    up_to: int
    rounds: int
    acceptance_length: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Breakdown:
    """Where a drafter's acceptance comes from."""

    definitions: OtherDefinitions
    without_loops: float | None
    survival: list[float | None]  # The share of rounds that accept each draft.
    entropy_accepted: float | None
    entropy_ending: float | None
    by_context: list[ContextBin]


@dataclasses.dataclass(frozen=True, kw_only=True)
class AcceptanceRow(Breakdown):
    drafter: str
    budget: int
    temperatures: str
    task: str
    acceptance_length: float
    interval: Interval
    seed_noise: float | None
    best: str  # The drafter that accepts most at this budget.
    against: dict[str, AcceptanceRatio]
    prompts: int
    prompt_tokens: float
    answer_tokens: float
    context: float
    # By budget: rounds an answer, and the mean and deviation of the tokens that one verifies.
    demand: dict[int, tuple[float, float, float]]

    @property
    def against_best(self) -> AcceptanceRatio | None:
        """None for the best itself."""
        return self.against.get(self.best)


@dataclasses.dataclass(frozen=True)
class TaskSummary:
    prompts: int
    skipped: list[str]  # Why each prompt that is not among them was left out.
    entropy: float | None
    looping: int


@dataclasses.dataclass(frozen=True)
class CorpusCounts:
    answers: int
    skipped: int = 0  # Prompts that the target cannot take.
    overlapping: int = 0  # Prompts that were dropped for overlapping a test prompt.


@dataclasses.dataclass(frozen=True)
class ExampleAnswer:
    drafter: str
    budget: int
    task: str
    prompt: str
    pieces: list[tuple[str, bool]]  # Each token's text, and whether it is an accepted draft.


@dataclasses.dataclass(frozen=True)
class CellName:
    kind: str
    label: str


@dataclasses.dataclass(frozen=True)
class UnfinishedCell(CellName):
    error: str | None  # None if it was not tried.


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyResults(Provenance):
    settings: Study
    tasks: dict[str, TaskSummary]
    corpus: CorpusCounts | None
    drafters: dict[str, StudiedDrafter]
    acceptance: list[AcceptanceRow] = dataclasses.field(repr=False)
    timings: StoredTimings | None = dataclasses.field(repr=False)
    live: list[EvaluationRow] = dataclasses.field(repr=False)
    example: ExampleAnswer | None = dataclasses.field(repr=False)
    unfinished: list[UnfinishedCell]
    # Cells that were used although other code than the study's last run computed them.
    stale: list[CellName] = dataclasses.field(default_factory=list)
    folder: Annotated[Path, _Unstored] = dataclasses.field(default_factory=Path)
    plan: Annotated[Plan | None, _Unstored] = None  # None until rounds have been timed.

    def __post_init__(self) -> None:
        named = {name for row in self.acceptance for name in (row.drafter, row.best)}
        unknown = sorted(named - {*self.drafters})
        require(not unknown, f"acceptance has {', '.join(unknown)}, which drafters lacks.")

    def rows(self, task: str | None = None, temperatures: str | None = None) -> list[AcceptanceRow]:
        tasks = dict.fromkeys(row.task for row in self.acceptance)
        require(task in (None, *tasks), f"The study has no task {task}, but {', '.join(tasks)}.")
        rows = (row for row in self.acceptance if task in (None, row.task))
        return [row for row in rows if temperatures in (None, row.temperatures)]

    def to_json(self) -> Json:
        """What `specjax study --json` prints: results.json, with the plan."""
        plan = self.plan and self.plan.to_json()
        return FORMAT.stamp(self) | {"plan": plan}


def open_study(study: Any) -> StudyResults:
    """From a study's folder, its results.json, or what `run_study` returned."""
    if isinstance(study, StudyResults):
        return study
    require(isinstance(study, str), f"study is a {type(study).__name__}, not a path or a result.")
    given = local_path(study)
    file = given / RESULTS_FILE if given.is_dir() else given
    require(file.exists(), f"{file} does not exist. Give the --output of `specjax study`.")
    stored = {key: value for key, value in FORMAT.read(file).items() if key != "plan"}
    return dataclasses.replace(validated(StudyResults, stored, file), folder=file.parent)
