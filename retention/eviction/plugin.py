"""What the plug-ins for all engines share: settings, the log, the shadows, and failing safely.

    RETENTION_LOG          A folder for the lookup log. Unset, none is written.
    RETENTION_LOG_MIB      The most that the folder may hold. Unset, 1024.
    RETENTION_SHADOW       1 to count what the table would hit, and leave the engine on LRU.
    RETENTION_ANY_VERSION  1 to run in a version of the engine that this was not written for.

The table is in `policy.json`, which `export` puts beside this module.
"""

import dataclasses
import importlib.resources
import json
import logging
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .identity import CacheIdentity
from .leaves import Claim
from .lookup_log import LookupLog
from .ranking import Ending, Ranking
from .table import STOP, EvictionTable

POLICY_FILE = "policy.json"
VERSIONS = {"vllm": "0.32", "sglang": "1.0"}  # The hooks are not public, and move between these.

_MAX_BLOCKS = 10**6  # Whose past is remembered.
_REPORT_EVERY = 10**7  # Microseconds.


class Pool(NamedTuple):
    """An engine's KV cache."""

    block_size: int
    capacity: int
    models: Sequence[str]  # The names of its one model. The first goes in the log.
    obstacle: str = ""  # Why its order of eviction must be left alone, if it must.
    writes_log: bool = True  # False in a process that repeats another's scheduling.


class EndedRequest(NamedTuple):
    keys: Sequence[int]  # Chained hashes of the full blocks that it leaves in the pool.
    prompt_tokens: int
    cached_tokens: int  # Those of them that the engine found in its cache.
    output_tokens: int
    finish_reason: str


def _is_set(variable: str) -> bool:
    value = os.environ.get(variable) or "0"
    if value not in ("0", "1"):
        raise ValueError(f"{variable} should be 1 or 0; got {value!r}.")
    return value == "1"


def _log_bytes() -> int:
    value = os.environ.get("RETENTION_LOG_MIB") or "1024"
    if not value.isdecimal() or not int(value):
        raise ValueError(f"RETENTION_LOG_MIB should be a whole number above zero; got {value!r}.")
    return int(value) * 2**20


class Plugin:
    """An engine's adapter runs all its own code through `attempt`."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._logger = logging.getLogger(f"{engine}.retention")  # So that the engine prints it.
        self._epoch = time.time_ns() - time.monotonic_ns()
        self._log: LookupLog | None = None
        self._ranking: Ranking | None = None
        self._failed = False
        self.may_evict = False  # Whether the table applies to the real pool.
        self._requests = self._lookups = self._hits = self._reported = self._spent_ns = 0

    @property
    def evicts(self) -> bool:
        """Whether the pool should follow the table just now, and not LRU."""
        return self.may_evict and self._ranking is not None and not self._ranking.on_lru

    def now(self) -> int:
        """Unix time in microseconds, on a clock that is never set back."""
        return (self._epoch + time.monotonic_ns()) // 1000

    def attempt(self, step: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
        """Runs a step of ours. The first fault is logged, and after it no step runs."""
        if self._failed:
            return
        started = time.thread_time_ns()
        try:
            step(*arguments, **keywords)
        except Exception as error:
            self._failed, self.may_evict, self._ranking = True, False, None
            self._logger.exception("retention: stopped, and the engine is on LRU. %s", error)
        self._spent_ns += time.thread_time_ns() - started

    def before(self, owner: Any, method: str, step: Callable[..., None]) -> None:
        """Attempts `step`, with the same arguments, before each call of one object's method."""
        original = getattr(owner, method)

        def hooked(*arguments: Any, **keywords: Any) -> Any:
            self.attempt(step, *arguments, **keywords)
            return original(*arguments, **keywords)

        setattr(owner, method, hooked)

    def require_version(self, version: str) -> None:
        known = VERSIONS[self._engine]
        if not version.startswith(f"{known}.") and not _is_set("RETENTION_ANY_VERSION"):
            raise ValueError(
                f"The plug-in is for {self._engine} {known}, and this is {version}. Set "
                "RETENTION_ANY_VERSION=1 to try it all the same."
            )

    def start(self, pool: Pool) -> None:
        self._pool = pool
        in_shadow = _is_set("RETENTION_SHADOW")
        if (folder := os.environ.get("RETENTION_LOG")) and pool.writes_log:
            self._log = LookupLog(Path(folder).absolute(), _log_bytes(), self._logger)
        if table := self._table():
            self._ranking = Ranking(dataclasses.replace(table, capacity=pool.capacity), _MAX_BLOCKS)
            self.may_evict = not (in_shadow or pool.obstacle)
            if pool.obstacle and not in_shadow:
                self._logger.error("retention: the table runs in shadow alone. %s", pool.obstacle)
        self._logger.info(
            "retention: the pool has %d blocks of %d tokens (--capacity=%d), and evicts by %s. %s",
            pool.capacity,
            pool.block_size,
            pool.capacity,
            self._order(),
            f"Lookups are logged in {folder}." if self._log else "No log is written.",
        )

    def record(self, request: EndedRequest, now: int) -> list[Claim]:
        """Logs a request, and returns a claim for each of its blocks if there is a table."""
        size, claims = self._pool.block_size, []
        if self._log:
            row = {"ended_us": now, "model": self._pool.models[0], "block_size": size}
            facts = request._asdict()
            self._log.write(row | {"block_hashes": facts.pop("keys")} | facts)
        if self._ranking:
            labels = {STOP: request.finish_reason, "model": self._pool.models[0]}
            ending = Ending(request.prompt_tokens, request.output_tokens, labels)
            claims = self._ranking.claims(request.keys, now, ending)
        self._requests += 1
        self._lookups += len(request.keys)
        self._hits += request.cached_tokens // size
        if now - self._reported >= _REPORT_EVERY:
            self._reported = now
            self._report()
        return claims

    def close(self) -> None:
        if self._log:
            self._log.close()
        if self._requests:
            self._report()

    def _table(self) -> EvictionTable | None:
        file = importlib.resources.files(__package__) / POLICY_FILE
        if not file.is_file():
            return None
        policy, pool = json.loads(file.read_bytes()), self._pool
        here = CacheIdentity(pool.block_size, models=pool.models)
        if mismatch := CacheIdentity(**policy["made_for"]).mismatch(here):
            self._logger.error("retention: the profile is refused. %s", mismatch)
            return None
        table = EvictionTable(**policy["table"])
        if not 0.8 < table.capacity / pool.capacity < 1.25:
            message = "retention: the profile was chosen for a pool of %d blocks, not %d."
            self._logger.warning(message, table.capacity, pool.capacity)
        return None if table.kind == "lru" else table

    def _order(self) -> str:
        return "the table" if self.evicts else "LRU"

    def _report(self) -> None:
        def share(hits: int) -> str:
            return f"{hits / max(self._lookups, 1):.2%}"

        said = [
            f"evicting by {self._order()}",
            f"{self._requests} requests hit {share(self._hits)} of their blocks",
        ]
        if self._ranking:
            by_table, by_lru = self._ranking.by_table.hits, self._ranking.by_lru.hits
            said.append(f"in shadow the table hit {share(by_table)} and LRU {share(by_lru)}")
        if self._log and self._log.dropped:
            said.append(f"the log lacks {self._log.dropped} requests")
        said.append(f"the plug-in took {self._spent_ns // 1000 // self._requests} us a request")
        self._logger.info("retention: %s.", "; ".join(said))
