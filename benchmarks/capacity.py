"""What room for a long answer costs a short one, in whole calls of `generate` with plain XLA.

python benchmarks/capacity.py
"""

import functools
import statistics

from tables import print_header, print_row

import specjax
from specjax.perf.timing import interleave
from specjax.settings import DEFAULT_TARGET

PROMPTS = ("What is the capital of France?", "In one sentence, what is a bicycle?")

if __name__ == "__main__":
    target = specjax.load_target(DEFAULT_TARGET, kernels=False)
    limits = (128, 8000)
    calls = [functools.partial(specjax.generate, target, None, max_new_tokens=n) for n in limits]
    print_header("Tokens", *(f"Seconds, with room for {n}" for n in limits), "Ratio")
    for prompt in PROMPTS:
        laps = interleave(calls, [prompt] * 6)  # The first compiles.
        small, large = (statistics.median(lap.seconds for lap in own[1:]) for own in laps)
        tokens = len(laps[0][0].result.token_ids)
        print_row(str(tokens), f"{small:.2f}", f"{large:.2f}", f"{large / small:.2f}")
