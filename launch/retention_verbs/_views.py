"""Results as sentences and tables of text, the same for the terminal and for the page."""

import itertools
import math
import shutil
import textwrap
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import TYPE_CHECKING

from retention.profile import Profile
from retention.quantities import GIB, SECOND, amount, duration

from ..console import Table

if TYPE_CHECKING:
    from retention.simulate.latency import Ttft
    from retention.simulate.outcome import Outcome
    from retention.solve.costs import Cost
    from retention.solve.pool_result import PoolResult
    from retention.solve.recipes import Recipe
    from retention.solve.result import Result
    from retention.solve.selection import Trial
    from retention.solve.tier_result import TierResult
    from retention.traces.trace import Trace

TTFT_COLUMNS = ["Mean TTFT", "P50", "P90", "P99"]


def scope(result: "Result | PoolResult | TierResult") -> str:
    if result.curve:
        return "These figures come from a replay. TTFT is predicted from your curve, not measured."
    return "These figures count blocks and storage time. They do not measure GPU latency."


def say(sentences: Iterable[str]) -> None:
    width = min(100, shutil.get_terminal_size((100, 0)).columns)
    for sentence in sentences:
        print(textwrap.fill(sentence, width, break_long_words=False, break_on_hyphens=False))
    print()


def _figure(utility: Fraction) -> str:
    return f"{float(utility):,.3f}"


def about(trace: "Trace", *, notes: bool = True) -> list[str]:
    """What was read, and what was inferred. A result's advice has the `notes` already."""
    source = trace.source
    counts = (
        f"{source.name}: {len(trace.times):,} requests over {duration(trace.horizon / SECOND)}, "
        f"with {trace.lookups:,} lookups of {len(trace.keys):,} blocks."
    )
    block = f"blocks of {source.block_size} tokens" if source.block_size else "block size unknown"
    block += f" ({amount(source.block_bytes / 2**20)} MiB)" if source.block_bytes else ""
    unit = "times as dates" if source.time_unit == "dates" else f"times in {source.time_unit}"
    read = f"Format {source.format}; {unit}, counted from {source.origin}; {block}."
    if source.format == "synthetic":
        read = f"Synthetic traffic, in {block}."
        read += " It is made up. Give --trace to read your own." if notes else ""
    skipped = [f"Bad lines skipped: {source.skipped_lines:,}."] if source.skipped_lines else []
    return [counts, " ".join([read, *source.notes, *skipped]) if notes else read]


def timeouts(profile: Profile) -> list[tuple[str, float]]:
    """Each group's timeout. A family's neighbouring depths share a row if they share a timeout."""
    if profile.grouping.kind != "group_depth":
        return profile.named
    rows = []
    for (family, timeout), run in itertools.groupby(
        profile.named, key=lambda row: (row[0].rpartition("depth ")[0], row[1])
    ):
        names = [name for name, _ in run]
        low = names[0].rpartition("depth ")[2].partition("–")[0]
        high = names[-1].rpartition("depth ")[2].rpartition("–")[2]
        span = f"{low} or more" if high.endswith("more") else f"{low}–{high}"
        rows.append((f"{family}depth {span}" if len(names) > 1 else names[0], timeout))
    return rows


def timeout_table(profile: Profile, title: str) -> Table:
    rows = [[name, duration(timeout)] for name, timeout in timeouts(profile)]
    return Table(title, ["Blocks", "Timeout (TTL)"], rows)


def heading(result: "Result") -> str:
    order = f", {result.recipe.policy}" if len(result.profile.grouping.edges) else ""
    return (
        f"Timeouts ({result.profile.grouping.title}{order}) at λ = {float(result.price):.6g}, "
        f"fitted on {' and '.join(result.fitted_on)}"
    )


def outcome_table(
    title: str, outcomes: Mapping[str, "Outcome"], price: Fraction, block_bytes: int | None
) -> Table:
    columns = ["", "Lookups", "Hit rate", "Mean blocks", "Peak blocks"]
    columns += ["Mean GiB", "Peak GiB"] if block_bytes else []
    rows = []
    for name, outcome in outcomes.items():
        memory = [outcome.mean_blocks, float(outcome.peak_blocks)]
        memory += [blocks * block_bytes / GIB for blocks in memory] if block_bytes else []
        utility = f"{outcome.utility_per_lookup(price):.4f}"
        rows.append(
            [name, f"{outcome.lookups:,}", f"{outcome.hit_rate:.2%}", *map(amount, memory), utility]
        )
    return Table(title, [*columns, "Utility per lookup"], rows)


def result_tables(result: "Result") -> list[Table]:
    units = result.price, result.trace.source.block_bytes
    windows = {
        name + (" (fitted)" if name in result.fitted_on else ""): outcome
        for name, outcome in result.windows.items()
    }
    ours = result.windows[result.judged_on]
    others = {
        "these timeouts": ours,
        "these timeouts, in a running cache": None if result.running is ours else result.running,
        "refitted as time passes": result.rolling,
        f"one timeout of {duration(result.single.timeouts[0])}": result.single_outcome,
        "these timeouts, with LRU at the capacity": result.capped,
    }
    for name, lru in reversed(result.lru.items()):
        others[f"LRU alone at {name.replace('_', ' ')}"] = lru.outcome
    start = "warm" if result.settings.warm else "cold"
    return [
        outcome_table(f"Replayed on each window, from a {start} start", windows, *units),
        outcome_table(
            f"Beside the alternatives, on the {result.judged_on} window",
            {name: outcome for name, outcome in others.items() if outcome},
            *units,
        ),
    ]


_COSTED = {
    "no_cache": "no cache",
    "timeouts": "these timeouts, billed by use",
    "running": "the same, in a running cache",
    "one_timeout": "one timeout, billed by use",
    "lru": "LRU alone at equal mean",
    "timeouts_in_pool": "these timeouts, in the pool",
    "lru_in_pool": "LRU alone, in the pool",
}


def operators_tables(result: "Result") -> list[Table]:
    """Money and time, as far as the flags give them."""
    title = f"Cost of an hour at your prices, on the {result.judged_on} window"
    tables = [cost_table(title, costs, _COSTED)] if (costs := result.costs()) else []
    return tables + ([ttft_table(ttft, _COSTED)] if (ttft := result.ttft()) else [])


def ttft_cells(ttft: "Ttft") -> list[str]:
    return [duration(seconds, 3) for seconds in ttft]


def ttft_table(times: Mapping[str, "Ttft"], names: Mapping[str, str]) -> Table:
    rows = [[names[name], *ttft_cells(ttft)] for name, ttft in times.items()]
    return Table("Time to first token, from your prefill curve", ["", *TTFT_COLUMNS], rows)


def cost_table(title: str, costs: Mapping[str, "Cost"], names: Mapping[str, str]) -> Table:
    rows = [
        [names[name], *map(amount, (cost.memory, cost.prefill, cost.total))]
        for name, cost in costs.items()
    ]
    return Table(title, ["", "Memory", "Prefill", "Total"], rows)


def trial_table(result: "Result") -> Table:
    def lead(trial: "Trial") -> str:
        return f"{trial.lead.mean:+.4f} ± {trial.lead.error:.4f} over {trial.against}"

    rows = [
        [
            trial.recipe.title,
            f"{trial.utility_per_lookup:.4f}",
            lead(trial) if index else "",
            "chosen" if trial.recipe is result.recipe else "",
        ]
        for index, trial in enumerate(result.trials)
    ]
    title = "Groupings tried before the test window, simplest first"
    in_pool = result.pool and not result.settings.is_stated
    measure = "Hit rate in the pool" if in_pool else "Utility per lookup"
    return Table(title, ["Grouping", measure, "Lead ± standard error", ""], rows)


def rivals(recipe: "Recipe") -> str:
    """The class of profiles within which an optimum is proved."""
    times = "any" if isinstance(recipe.grid, str) and recipe.grid == "exact" else "the grid's"
    return f"{recipe.policy} profile with these groups and {times} timeouts"


def proof(result: "Result") -> list[str]:
    certificate, answer, recipe = result.certificate, result.answer, result.recipe
    bounds = certificate.bounds
    utility = _figure(certificate.utility)
    earns = f"Certificate: replay on the fitted time confirms a utility of {utility}"
    if certificate.optimal:
        sentences = [f"{earns}, and no {rivals(recipe)} earns more."]
    else:
        causes = {"the constraints": answer.gap is not None, "the margin": recipe.margin}
        causes["shrinking thin groups"] = recipe.shrink and answer.gap is None
        cause = " and ".join(name for name, applies in causes.items() if applies)
        sentences = [
            f"{earns}. No {rivals(recipe)} earns more than {_figure(certificate.optimum)}; the "
            f"difference is due to {cause}."
        ]
    if result.profile.grouping.edges:
        sentences.append(
            f"Ordered {_figure(bounds.ordered)} ≤ unrestricted {_figure(bounds.unrestricted)} "
            f"≤ independent bound {_figure(bounds.independent)}, so ordering costs "
            f"{_figure(bounds.unrestricted - bounds.ordered)}."
        )
    if answer.mixture is not None:
        seconds = max(result.fitted_until, 1) / SECOND
        sentences.append(
            f"The best single profile for the goal earns {math.floor(answer.point.reward):,} hits "
            f"with {amount(answer.point.block_seconds / seconds)} mean blocks (integer gap "
            f"{answer.gap:.3g}). The bound, which takes a random choice between two profiles, is "
            f"{float(answer.mixture.reward):,.1f} hits with "
            f"{amount(answer.mixture.block_seconds / seconds)}."
        )
    return sentences
