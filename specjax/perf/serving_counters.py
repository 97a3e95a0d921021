"""What the Prometheus pages of vLLM, SGLang and llama.cpp say about speculation."""

import collections
import dataclasses
import math
import re
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from specjax.io.http import Server

_SERIES = re.compile(r"(vllm|sglang|llamacpp)[:_](\w+)")  # Some relays turn : into _.
_GAUGES = ("spec_accept_length", "spec_num_draft_tokens")  # Each rank repeats these.


class Acceptance(NamedTuple):
    budget: int | None  # With the anchor. None if the server does not tell.
    acceptance_length: float
    position_rates: list[float]  # The share of drafts that were accepted up to each position.


NO_DRAFTS = Acceptance(1, 1.0, [])


@dataclasses.dataclass(frozen=True)
class Counters:
    engine: str  # vllm, sglang, llamacpp or unknown.
    values: dict[str, float]  # Summed over labels, but for a position, which follows the name.

    def since(self, before: "Counters", name: str) -> float:
        return self.values.get(name, 0) - before.values.get(name, 0)

    def speculation(self, before: "Counters", decoded: int) -> Acceptance | None:
        """Between two readings in which requests got `decoded` tokens after their first.

        None if the server shows no counters, so that it may or may not be drafting.
        """
        if self.engine == "sglang":
            return self._sglang(before, decoded)
        drafts = self.values.get("spec_decode_num_drafts_total")
        # vLLM has that counter only if it drafts. llama.cpp has it always, or in old builds never.
        if (self.engine, drafts) in (("vllm", None), ("llamacpp", 0)):
            return NO_DRAFTS
        return None if drafts is None else self._by_position(before, decoded)

    def generated(self, before: "Counters") -> float:
        """The tokens that all the server's clients got between two readings."""
        name = "tokens_predicted_total" if self.engine == "llamacpp" else "generation_tokens_total"
        return self.since(before, name)

    def _by_position(self, before: "Counters", decoded: int) -> Acceptance:
        drafts, drafted, accepted = (
            self.since(before, f"spec_decode_num_{name}_total")
            for name in ("drafts", "draft_tokens", "accepted_tokens")
        )
        by_position = "spec_decode_num_accepted_tokens_per_pos_total"
        count = sum(name.startswith(by_position) for name in self.values)
        rates = [self.since(before, f"{by_position}/{n}") / max(drafts, 1) for n in range(count)]
        # Only the rounds that drafted are counted, and lookup drafts only where it finds a match.
        rounds = max(drafts, decoded - accepted, 1)
        budget = 1 + (count or math.ceil(drafted / max(drafts, 1)))
        return Acceptance(budget, 1 + accepted / rounds, rates)

    def _sglang(self, before: "Counters", decoded: int) -> Acceptance:
        rounds = self.since(before, "spec_verify_calls_total")
        # The gauge covers only the latest window, so the counter comes first.
        length = decoded / rounds if rounds > 0 else self.values.get("spec_accept_length", 0)
        budget = int(self.values.get("spec_num_draft_tokens", 0)) or None
        return Acceptance(budget, max(length, 1), []) if length > 0 else NO_DRAFTS


def parse_counters(page: str) -> Counters:
    """Raises ValueError if `page` is not in Prometheus's text format."""
    engine, values = "unknown", collections.defaultdict[str, float](float)
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            series = _SERIES.fullmatch(sample.name)
            if not series or not math.isfinite(sample.value):
                continue
            engine, name = series.groups()
            if "position" in sample.labels:
                name += f"/{sample.labels['position']}"
            if name in _GAUGES:
                values[name] = max(values[name], sample.value)
            else:
                values[name] += sample.value
    return Counters(engine, dict(values))


def read_counters(server: Server) -> Counters:
    try:
        return parse_counters(server.persist(lambda: server.text("/metrics"), retries=1))
    except (ValueError, IndexError):  # UserError too. A gateway has no such page, or another.
        return Counters("unknown", {})
