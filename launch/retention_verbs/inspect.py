"""Describes a log: what was inferred, reuse ages, depths, and the most that any cache could hit."""

import dataclasses

from retention.quantities import GIB, duration
from specjax.io.documents import Format, provenance
from specjax.io.options import option

from .. import console
from . import _views
from ._logs import Log

_FORMAT = Format("retention description", 1)


@dataclasses.dataclass(frozen=True)
class Options:
    log: Log
    json: bool = option(False, "Prints the description as JSON.")


def run(options: Options) -> None:
    from retention.description import describe

    trace = options.log.read()
    found = describe(trace)
    if options.json:
        console.print_json(_FORMAT.stamp(found | provenance()))
        return
    _views.say(_views.about(trace))
    size = trace.source.block_bytes
    whole = f" ({_views.amount(len(trace.keys) * size / GIB)} GiB)" if size else ""
    sentences = [
        f"No cache can hit more than {found['most_hit_rate']:.2%} of these lookups. One that keeps "
        f"all {len(trace.keys):,} blocks{whole} does."
    ]
    if quantiles := found["age_quantiles"].items():
        waits = ", ".join(f"{float(share):.0%} within {duration(age)}" for share, age in quantiles)
        sentences.append(f"Reuses come {waits}.")
    _views.say(sentences)
    console.print_table(
        ["Age, up to", "Reuses", "Hit rate with this timeout"],
        [
            [duration(a["up_to"]), f"{a['reuses']:,}", f"{a['hit_rate']:.2%}"]
            for a in found["ages"]
            if a["reuses"]
        ],
    )
    console.print_table(
        ["Blocks", "Lookups", "Reused"],
        [
            [d["depth"], f"{d['lookups']:,}", f"{d['reuses'] / d['lookups']:.1%}"]
            for d in found["depths"]
        ],
    )
    for label, counts in found["labels"].items():
        console.print_table([label, "Requests"], [[name, f"{n:,}"] for name, n in counts.items()])
