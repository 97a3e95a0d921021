"""The adaptive budget beside every fixed one and plain decoding, at several loads.

python benchmarks/loads.py --flagfile=benchmarks/protocol.flags --limit=16 --output=loads.json
"""

import dataclasses
import json

from specjax_launch import cli
from specjax_launch.specjax_verbs.common import Common

import specjax
from specjax.data.settings import PromptSource
from specjax.decode.requests import to_tokens
from specjax.io.documents import Format
from specjax.io.options import option
from specjax.perf.comparison import compare_drafters
from specjax.perf.settings import ADAPTIVE
from specjax.settings import Decoding
from specjax.study import protocol


@dataclasses.dataclass(frozen=True)
class Options:
    common: Common
    source: PromptSource
    max_new_tokens: int = option(160, "The longest answer.")
    drafter: str = option("bundled", "The drafter whose budgets are compared.")
    budgets: tuple[int, ...] = option((2, 4, 8), "The fixed ones.")
    concurrency: tuple[int, ...] = option((1, 4, 16), "The loads.")
    output: str | None = option(None, "Also write the result to this JSON file.")


def main(options: Options) -> None:
    target = options.common.load()
    mix = protocol.specmix(protocol.by_task(options.source.read(), options.source.limit))
    prompts = [to_tokens(prompt.messages, target, thinking=False) for prompt in mix]
    drafters = {name: specjax.load_drafter(name, target) for name in ("none", options.drafter)}
    rows = []
    for load in options.concurrency:
        some = {"mix": prompts[: 8 + 2 * load]}
        budgets: list[int | str] = [*options.budgets, ADAPTIVE]
        decoding = Decoding(options.max_new_tokens)
        found = compare_drafters(
            target, drafters, some, decoding, budgets=budgets, concurrencies=[load]
        )
        best = max(row.speedup for row in found.results if row.budget != ADAPTIVE)
        rows += [
            dataclasses.asdict(r) | {"over_best_fixed": r.speedup / best} for r in found.results
        ]
    print(json.dumps(rows, indent=1))
    if options.output:
        result = {"results": rows, "max_new_tokens": options.max_new_tokens}
        Format("specjax-loads", 1).write(options.output, result | target.provenance())


if __name__ == "__main__":
    cli.script(Options, main)
