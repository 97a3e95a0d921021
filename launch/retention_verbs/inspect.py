"""Describes a log: what was inferred, reuse ages, depths, and the most that any cache could hit."""

import dataclasses

from retention.quantities import GIB, amount, duration
from specjax.io.options import option

from .. import console
from . import _views
from ._logs import Log


@dataclasses.dataclass(frozen=True)
class Options:
    log: Log
    json: bool = option(False, "Prints the description as JSON.")


def run(options: Options) -> None:
    from retention.description import describe

    trace = options.log.read()
    found = describe(trace)
    if options.json:
        console.print_json(found.to_json())
        return
    _views.say(_views.about(trace))
    size = trace.source.block_bytes
    whole = f" ({amount(len(trace.keys) * size / GIB)} GiB)" if size else ""
    sentences = [
        f"No cache can hit more than {found.most_hit_rate:.2%} of these lookups. One that keeps "
        f"all {len(trace.keys):,} blocks{whole} does."
    ]
    if quantiles := found.age_quantiles.items():
        waits = ", ".join(f"{share:.0%} within {duration(age)}" for share, age in quantiles)
        sentences.append(f"Reuses come {waits}.")
    _views.say(sentences)
    console.print_table(
        ["Age, up to", "Reuses", "Hit rate with this timeout (TTL)"],
        [
            [duration(age.up_to), f"{age.reuses:,}", f"{age.hit_rate:.2%}"]
            for age in found.ages
            if age.reuses
        ],
    )
    console.print_table(
        ["Blocks", "Lookups", "Reused"],
        [
            [band.depth, f"{band.lookups:,}", f"{band.reuses / band.lookups:.1%}"]
            for band in found.depths
        ],
    )
    for label, counts in found.labels.items():
        console.print_table([label, "Requests"], [[name, f"{n:,}"] for name, n in counts.items()])
