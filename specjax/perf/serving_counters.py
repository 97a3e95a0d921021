"""What vLLM's and SGLang's Prometheus pages say about speculation."""

import collections
import contextlib
import dataclasses
import math
import re
from typing import NamedTuple

from specjax.io.errors import UserError
from specjax.io.http import Server

_SERIES = re.compile(r"^((?:vllm|sglang))[:_](\w+)(\{.*\})?[ \t]+(\S+)", re.MULTILINE)
_POSITION = re.compile(r'position="(\d+)"')
_GAUGES = ("spec_accept_length", "spec_num_draft_tokens")  # Each rank repeats these.


class Speculation(NamedTuple):
    budget: int | None  # With the anchor. None if the server does not tell.
    acceptance_length: float
    position_rates: list[float]  # The share of drafts that survived to each slot.


PLAIN = Speculation(1, 1.0, [])


@dataclasses.dataclass(frozen=True)
class Counters:
    engine: str  # vllm, sglang or unknown.
    values: dict[str, float]  # Summed over labels, but for a position, which follows the name.

    def since(self, before: "Counters", name: str) -> float:
        return self.values.get(name, 0) - before.values.get(name, 0)

    def speculation(self, before: "Counters", decoded: int) -> Speculation | None:
        """Between two readings in which requests got `decoded` tokens after their first.

        None if the server shows no counters, so that it may or may not be drafting.
        """
        if self.engine == "unknown":
            return None
        return (self._vllm if self.engine == "vllm" else self._sglang)(before, decoded)

    def _vllm(self, before: "Counters", decoded: int) -> Speculation:
        if "spec_decode_num_drafts_total" not in self.values:
            return PLAIN
        drafts, drafted, accepted = (
            self.since(before, f"spec_decode_num_{name}_total")
            for name in ("drafts", "draft_tokens", "accepted_tokens")
        )
        slots = "spec_decode_num_accepted_tokens_per_pos_total"
        count = sum(name.startswith(slots) for name in self.values)
        rates = [self.since(before, f"{slots}/{n}") / max(drafts, 1) for n in range(count)]
        # vLLM counts only the rounds that drafted, and lookup drafts only where it finds a match.
        rounds = max(drafts, decoded - accepted, 1)
        budget = 1 + (count or math.ceil(drafted / max(drafts, 1)))
        return Speculation(budget, 1 + accepted / rounds, rates)

    def _sglang(self, before: "Counters", decoded: int) -> Speculation:
        rounds = self.since(before, "spec_verify_calls_total")
        # The gauge covers only the latest window, so the counter comes first.
        length = decoded / rounds if rounds > 0 else self.values.get("spec_accept_length", 0)
        budget = int(self.values.get("spec_num_draft_tokens", 0)) or None
        return Speculation(budget, max(length, 1), []) if length > 0 else PLAIN


def read_counters(server: Server) -> Counters:
    page = ""
    with contextlib.suppress(UserError):  # Gateways have no such page; SGLang needs a flag.
        page = server.persist(lambda: server.text("/metrics"), retries=1)
    engine, values = "unknown", collections.defaultdict[str, float](float)
    for found, name, labels, text in _SERIES.findall(page):
        engine = found
        with contextlib.suppress(ValueError):
            if math.isfinite(value := float(text)):
                key = name + "".join(f"/{slot}" for slot in _POSITION.findall(labels))
                values[key] = max(values[key], value) if key in _GAUGES else values[key] + value
    return Counters(engine, dict(values))
