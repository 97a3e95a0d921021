"""A plan: what to serve at which concurrency, why, and the engines' settings for it."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import pydantic

from specjax.io.documents import Format, Json
from specjax.io.files import spare_others, write_text

FORMAT = Format("specjax-plan", 1)
PLAN_FILE, ADAPTIVE_FILE = "plan.json", "sglang_adaptive.json"
FILES = (PLAN_FILE, "vllm.json", "sglang.flags", ADAPTIVE_FILE)


def spare_other_plans(folder: Path) -> None:
    """Refuses a folder in which a file of the user's has one of our names."""
    spare_others(folder, *FILES, ours=FORMAT.wrote(folder / PLAN_FILE))


@dataclasses.dataclass(frozen=True)
class LoadRange:
    """Concurrencies, both ends included, with one choice. Budget 1 is plain decoding."""

    first: int
    last: int
    drafter: str
    budget: int


@dataclasses.dataclass(frozen=True)
class BestChoice:
    task: str
    concurrency: int
    drafter: str
    budget: int
    acceptance_length: float
    tokens_per_second: float
    speedup: float
    speedup_interval: list[float]


@dataclasses.dataclass(frozen=True)
class BreakEven:
    """What a drafter must accept to pay for its rounds, and what comes of it."""

    drafter: str
    budget: int
    concurrency: int
    round_ms: float
    acceptance_length: float
    to_match_plain: float  # The acceptance length at which its rounds are as fast as plain ones.
    quickest: str  # The drafter with the shortest round at this budget...
    gain_needed: float  # ...the gain in acceptance that would match it...
    gain: float  # ...and the gain that there is.
    speedup: float
    speedup_interval: list[float]


@dataclasses.dataclass(frozen=True)
class EngineSettings:
    drafter: str  # The best that this engine serves.
    pays_up_to: int
    export: list[str] | None  # The command that puts the drafter in the engine's layout.


@dataclasses.dataclass(frozen=True)
class VllmSettings(EngineSettings):
    speculative_config: Json


@dataclasses.dataclass(frozen=True)
class SglangSettings(EngineSettings):
    flags: list[str]
    adaptive_config: Json | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """Which drafter and budget pay at each load, and the engines' settings for them."""

    target: str | None
    task: str
    temperatures: str
    timed_in: str | None
    end_to_end: bool  # Whether its speeds include prefill.
    measured: bool  # Whether, at the concurrencies timed, they are `eval`'s own.
    advice: list[str]
    notes: list[str]
    drafter: str  # One for `task`, since a server loads one...
    schedule: list[LoadRange]  # ...and its budgets.
    pays_up_to: dict[str, int]  # By task: the highest concurrency at which any drafter pays, or 0.
    choices: list[BestChoice] = dataclasses.field(repr=False)
    break_even: list[BreakEven] = dataclasses.field(repr=False)
    vllm: VllmSettings | None  # None if nothing that it serves pays, or another engine was asked.
    sglang: SglangSettings | None
    # The `Planner`, which has every candidate's speed at every concurrency. It is not stored.
    planner: Annotated[Any, pydantic.Field(exclude=True)] = dataclasses.field(
        repr=False, compare=False
    )

    def to_json(self) -> Json:
        return FORMAT.stamp(self)

    def write(self, folder: Path) -> None:
        """plan.json, and beside it the engines' settings as files that they take."""
        spare_other_plans(folder)
        FORMAT.write(folder / PLAN_FILE, self)
        vllm, sglang = self.vllm, self.sglang
        contents = (
            json.dumps(vllm.speculative_config) if vllm else "",
            "\n".join(sglang.flags) if sglang else "",
            json.dumps(sglang.adaptive_config) if sglang and sglang.adaptive_config else "",
        )
        for name, content in zip(FILES[1:], contents, strict=True):
            if content:
                write_text(folder / name, content + "\n")
            else:  # An earlier plan's would now mislead.
                (folder / name).unlink(missing_ok=True)
