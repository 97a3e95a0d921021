"""Reads timings: ours, those of `eval --endpoint`, or a user's own table of step times."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import pydantic

from specjax.data.rows import read_rows
from specjax.io.documents import Json, validated
from specjax.io.errors import require
from specjax.io.ledger import RowLedger
from specjax.io.rows import column_name, to_float
from specjax.perf.costs import FORMAT, PLAIN, MeasuredSpeed, Pass, Prefill, Step, Timings
from specjax.settings import Sampling

Row = TypeVar("Row", Step, Pass, Prefill)
_MAY_BE_ZERO = ("context", "draft_ms")
_SUMMARIES = ("total", "sum", "mean", "average")  # What a spreadsheet has under its rows.


def _number(name: str, given: Any, whole: bool, where: str) -> float:
    try:
        value = to_float(given)
    except (TypeError, ValueError, OverflowError):
        value = math.nan
    in_range = 0 < value < math.inf or (value == 0 and name in _MAY_BE_ZERO)
    kind = "whole number" if whole else "number, written like 12.5"
    require(
        in_range and (value.is_integer() or not whole),
        f"{where}: {name} is {given!r}, but must be a positive {kind}.",
    )
    return int(value) if whole else value


def _row(kind: type[Row], given: Any, where: str) -> Row:
    require(isinstance(given, dict), f"{where} should be a JSON object or a row of a CSV file.")
    cells = {column_name(key): value for key, value in given.items()}
    values: Json = {}
    for field in dataclasses.fields(kind):
        value = cells.get(field.name)
        if value is None or not str(value).strip():
            require(field.default is not dataclasses.MISSING, f"{where} has no {field.name}.")
        elif field.type in (str, str | None):
            values[field.name] = str(value).strip()
        else:
            values[field.name] = _number(field.name, value, field.type is int, where)
    return kind(**values)


def _step(given: Any, where: str) -> Step:
    step = _row(Step, given, where)
    if step.drafter.lower() == PLAIN:
        step = dataclasses.replace(step, drafter=PLAIN)
    require(
        (step.drafter == PLAIN) == (step.budget == 1),
        f"{where}: the budget counts the anchor, so it is 1 for {PLAIN} and more for a drafter.",
    )
    return step


def parse_timings(document: Any, where: str = "timings") -> Timings:
    require(
        isinstance(document, dict)
        and (document.get("format"), document.get("version")) == (FORMAT.name, FORMAT.version),
        f"{where} holds no {FORMAT.name} of version {FORMAT.version}. Give the --output of "
        "`specjax eval`, or a table with the columns drafter, budget, concurrency and round_ms.",
    )

    def rows(name: str) -> list[tuple[Any, str]]:
        given = document.get(name, [])
        require(isinstance(given, list | tuple), f"{where}: {name} should be a list.")
        return [(row, f"{where}, {name}[{index}]") for index, row in enumerate(given)]

    return Timings(
        tuple(_step(*row) for row in rows("steps")),
        tuple(_row(Pass, *row) for row in rows("passes")),
        tuple(_row(Prefill, *row) for row in rows("prefills")),
        document.get("engine"),
        document.get("target"),
        bool(document.get("padded")),
    )


# As a field of a stored record.
StoredTimings = Annotated[
    Timings, pydantic.PlainValidator(parse_timings), pydantic.PlainSerializer(Timings.to_json)
]


@dataclasses.dataclass(frozen=True)
class _Settings:
    sampling: Sampling | None = None


@dataclasses.dataclass(frozen=True)
class _Evaluated:
    """What stands beside the timings in a result of `eval`, with or without --endpoint."""

    results: tuple[MeasuredSpeed, ...] = ()
    pooled: tuple[MeasuredSpeed, ...] = ()
    as_logged: bool = False
    settings: _Settings = dataclasses.field(default_factory=_Settings)
    adapter: bool = False


def _with_speeds(timings: Timings, evaluation: Any) -> Timings:
    """`evaluation` is like `_Evaluated`, but a server's lacks `pooled` and `adapter`."""
    names = [field.name for field in dataclasses.fields(MeasuredSpeed)]
    require(
        not getattr(evaluation, "as_logged", False),
        "These timings are of `eval --as_logged`, whose batch was not kept full, so they say "
        "nothing of a given load. Run `specjax eval` without it.",
    )
    pooled: Sequence[Any] = getattr(evaluation, "pooled", ())
    # A lone prompt set is the pool over again, and the pool's name is not a set's to take.
    sets = {row.prompt_set for row in evaluation.results}
    repeated = {row.prompt_set for row in pooled} | (sets if pooled and len(sets) == 1 else set())
    rows = [*pooled, *(row for row in evaluation.results if row.prompt_set not in repeated)]
    sampling = evaluation.settings.sampling
    values = ({name: getattr(row, name) for name in names if hasattr(row, name)} for row in rows)
    return dataclasses.replace(
        timings,
        measured=tuple(MeasuredSpeed(**own) for own in values),
        temperatures=sampling and f"{sampling.temperature:g}|{sampling.draft_temperature:g}",
        adapter=getattr(evaluation, "adapter", False),
    )


def _is_summary(row: Any) -> bool:
    return isinstance(row, dict) and column_name(str(row.get("drafter"))) in _SUMMARIES


def read_timings(path: str) -> Timings:
    """A timings document, any result that has one under "timings", or a file of steps."""
    rows = list(read_rows(path, ("round_ms",), RowLedger()))
    require(bool(rows), f"{path} has no timings.")
    first = rows[0][1]
    if isinstance(first, dict) and "format" in first:
        timings = parse_timings(first.get("timings") or first, path)
        return _with_speeds(timings, validated(_Evaluated, first, path))
    return Timings(tuple(_step(row, where) for where, row in rows if not _is_summary(row)))


def open_timings(source: Any) -> Timings:
    """Of a file, or of what `evaluate` returned."""
    if isinstance(source, str):
        return read_timings(source)
    if isinstance(source, Timings):
        return source
    require(
        all(hasattr(source, name) for name in ("timings", "results", "settings")),
        f"timings has a {type(source).__name__}, but takes paths and results of `evaluate`.",
    )
    return _with_speeds(source.timings, source)
