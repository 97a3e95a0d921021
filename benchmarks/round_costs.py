"""What verifying more tokens costs on this machine, and which confidence floor pays.

python benchmarks/round_costs.py --limit=3 --output=round_costs.json
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from reporting import Reported, report
from specjax_launch import cli
from specjax_launch.specjax_verbs.common import Common

import specjax
from specjax.data.settings import PromptSource
from specjax.decode.requests import Request, acceptance_length, to_tokens
from specjax.decode.scheduler import Scheduler
from specjax.io.documents import Json
from specjax.io.options import option
from specjax.ops.span import chain
from specjax.perf.timing import interleave
from specjax.settings import Decoding
from specjax.target.decoder import Decoder
from specjax.target.loading import Target

BUDGET, CONTEXT, STEPS, REPEATS = 8, 160, 8, 7


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Reported):
    common: Common
    source: PromptSource
    drafter: str = option("bundled", "The drafter whose floors are compared.")
    floors: tuple[float, ...] = option((0, 0.06, 0.12, 0.2, 0.3), "Values of --min_confidence.")


@jax.jit
def steps(decoder: Decoder, count: jax.Array) -> jax.Array:
    """STEPS passes of the target and its head, over `count` live tokens of a block."""
    span = chain(jnp.full(1, CONTEXT), count[None], BUDGET)

    def step(_: int, carry: tuple) -> tuple:
        decoded = decoder(carry[0], span, carry[1])
        return decoder.head(decoded.final, span.count)[..., 0].astype(int), decoded.states

    start = (jnp.ones((1, BUDGET), jnp.int32), decoder.new_states(1, 192))
    return jax.lax.fori_loop(0, STEPS, step, start)[0]


def step_milliseconds(target: Target) -> dict[int, float]:
    def run(count: int, _: int) -> None:
        steps(target.decoder, np.int32(count)).block_until_ready()

    counts = range(1, BUDGET + 1)
    laps = interleave([functools.partial(run, count) for count in counts], range(REPEATS))
    medians = (float(np.median([lap.seconds for lap in own])) for own in laps)
    return {count: 1e3 * seconds / STEPS for count, seconds in zip(counts, medians, strict=True)}


def compare_floors(target: Target, options: Options) -> list[Json]:
    prompts = [to_tokens(prompt.messages, target, False) for prompt in options.source.read()]
    entries = [("none", 0.0), *((options.drafter, floor) for floor in options.floors)]
    schedulers = []
    for name, floor in entries:
        drafter, decoding = specjax.load_drafter(name, target), Decoding(160, min_confidence=floor)
        schedulers.append(
            Scheduler(target, drafter, decoding, longest_prompt=max(map(len, prompts)))
        )
        schedulers[-1].warm_up()
    timed = interleave([e.answer for e in schedulers], [[Request(0, prompt)] for prompt in prompts])
    seconds = [sum(lap.seconds for lap in laps) for laps in timed]
    return [
        {
            "drafter": name,
            "min_confidence": floor,
            "acceptance_length": acceptance_length(
                [length for lap in laps for length in lap.result[0].round_lengths]
            ),
            "speedup": seconds[0] / own,
        }
        for (name, floor), laps, own in zip(entries, timed, seconds, strict=True)
    ]


def main(options: Options) -> None:
    target = options.common.load()
    result = {"step_ms": step_milliseconds(target), "floors": compare_floors(target, options)}
    report(options, "round-costs", result | target.provenance())


if __name__ == "__main__":
    cli.script(Options, main)
