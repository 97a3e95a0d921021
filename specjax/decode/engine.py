"""TEMPORARY: the old names, until their callers have moved to the scheduler."""

import dataclasses
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from specjax.decode import requests
from specjax.decode.requests import Request, check_prompt  # noqa: F401
from specjax.decode.runner import choose_budget  # noqa: F401
from specjax.decode.scheduler import Scheduler
from specjax.ops.pieces import bucket  # noqa: F401


@dataclasses.dataclass(frozen=True)
class Answer(requests.Answer):
    first_token_seconds: float = 0
    seconds: float = 0


class Visit(NamedTuple):
    so_far: list[tuple[Request, list[int]]]
    finished: list[Answer]


class Engine(Scheduler):
    def __init__(self, *given: Any, **named: Any) -> None:
        super().__init__(*given, **named)

    def visits(self, given: Iterable[Request], rounds: int) -> Iterator[Visit]:
        clock, began, first = 0.0, {}, {}  # type: ignore[var-annotated]
        since = time.perf_counter()
        for updates in self.steps(given, rounds):
            before, clock = clock, clock + time.perf_counter() - since
            visit = Visit([], [])
            for request, new, answer in updates:
                began.setdefault(request, before)
                first.setdefault(request, clock)
                visit.so_far.append((request, new))
                if answer:
                    times: Any = (first[request] - began[request], clock - began[request])
                    visit.finished.append(Answer(*vars(answer).values(), *times))
            yield visit
            since = time.perf_counter()
