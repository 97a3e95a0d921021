"""`specjax serve` beside llama-server as the load rises. headline.py writes the prompts.

    python benchmarks/loads.py --prompts=headline.jsonl --limit=4 --llama_server=PATH --gguf=FILE

Each server is started once, with room for the highest load, and gets the same prompts at every
load. No request reuses anything of another's.
"""

import contextlib
import dataclasses
import functools
import itertools
import statistics
import uuid

import numpy as np
from reporting import report
from serving import Contender, Servers, Timed, start
from specjax_launch import cli

from specjax.data.settings import PromptSource
from specjax.io.documents import Json
from specjax.io.http import concurrently
from specjax.io.options import option
from specjax.perf.timing import interleave, speedup
from specjax.study.protocol import by_task

PLAIN = "specjax, none"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Servers):
    source: PromptSource
    drafters: tuple[str, ...] = option(("none", "bundled"), "Ours, each in a server of its own.")
    users: tuple[int, ...] = option((1, 2, 4, 8, 16), "The loads.")
    max_tokens: int = option(160, "The longest answer.")


def answer_all(contender: Contender, users: int, limit: int, prompts: list) -> list[Timed]:
    """Each user sends the next prompt as soon as it has an answer."""

    def ask(messages: list[Json]) -> Timed:
        alone = {"cache_prompt": False} if contender.card else {"cache_salt": uuid.uuid4().hex}
        return contender.ask(messages, limit, alone)

    return list(concurrently(ask, prompts, users))


def race(contenders: dict[str, Contender], prompts: list, users: int, limit: int) -> list[Json]:
    """The servers take turns on groups of at least two prompts for each user."""
    count = max(1, len(prompts) // (2 * users))
    groups = [
        prompts[n * len(prompts) // count : (n + 1) * len(prompts) // count] for n in range(count)
    ]
    turns = [functools.partial(answer_all, own, users, limit) for own in contenders.values()]
    laps = dict(zip(contenders, interleave(turns, groups), strict=True))
    costs = {
        name: np.array([(sum(a.tokens for a in lap.result), lap.seconds) for lap in own])
        for name, own in laps.items()
    }
    return [
        {
            "users": users,
            "server": name,
            "tokens_per_second": np.divide(*costs[name].sum(0)),
            "over_plain": speedup(costs[name], costs[PLAIN]),
            "median_ttft": statistics.median(a.ttft for lap in own for a in lap.result),
        }
        for name, own in laps.items()
    ]


def main(options: Options) -> None:
    tasks = by_task(options.source.read(), None).values()
    prompts = [p.messages for p in itertools.chain(*itertools.zip_longest(*tasks)) if p]
    with contextlib.ExitStack() as stack:
        contenders = start(options, stack)
        for contender in contenders.values():
            answer_all(contender, 2, 24, [[{"role": "user", "content": "Count to 20."}]] * 2)
        rows = [r for n in options.users for r in race(contenders, prompts, n, options.max_tokens)]
    report(options, "loads", {"results": rows, "prompts": len(prompts)})


if __name__ == "__main__":
    cli.script(Options, main)
