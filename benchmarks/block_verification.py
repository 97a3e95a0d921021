"""What block verification adds to a sampled chain's acceptance, by replay on the same answers.

python benchmarks/block_verification.py --prompts=headline.jsonl --limit=3
"""

import dataclasses

import numpy as np
from reporting import Reported, report
from specjax_launch import cli
from specjax_launch.specjax_verbs.common import Common

import specjax
from specjax.data.settings import PromptSource
from specjax.decode import replay
from specjax.decode.requests import Request, to_tokens
from specjax.io.options import option
from specjax.settings import Decoding, Sampling
from specjax.study.statistics import Bootstrap, RoundsTaken

RULES = {
    "greedy drafts": Sampling(1.0),
    "sampled drafts": Sampling(1.0, draft_temperature=1.0),
    "block verification": Sampling(1.0, draft_temperature=1.0, block_verification=True),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Reported):
    common: Common
    source: PromptSource
    max_new_tokens: int = option(160, "The longest answer.")
    drafter: str = option("bundled+chain", "One that can sample its drafts.")


def rounds(accepted: np.ndarray) -> int:
    """To finish an answer, from the drafts that stand at each anchor."""
    anchor = count = 0
    while anchor < len(accepted):
        anchor, count = anchor + accepted[anchor] + 1, count + 1
    return count


def main(options: Options) -> None:
    prompts, target = options.source.read(), options.common.load()
    drafter = specjax.load_drafter(options.drafter, target)
    decodings = {
        name: Decoding(options.max_new_tokens, rule, min_confidence=0)
        for name, rule in RULES.items()
    }
    requests = [Request(n, to_tokens(p.messages, target, False)) for n, p in enumerate(prompts)]
    records = list(replay.record(target, requests, decodings["greedy drafts"], drafter.taps))
    samples = {
        name: RoundsTaken(np.array([[rounds(own.accepted) for own in replays]]), retrained=False)
        for name, decoding in decodings.items()
        for replays in [replay.replay(target, drafter, records, decoding)]
    }
    tokens = np.array([len(record.answer) - 1 for record in records])
    bootstrap = Bootstrap(tokens, np.array([prompts[r.number].task for r in records]), samples)
    result = {
        "acceptance_length": {name: bootstrap.acceptance(name) for name in RULES},
        "block_over": {name: bootstrap.ratio("block verification", name) for name in [*RULES][:2]},
    }
    report(options, "block-verification", result | target.provenance())


if __name__ == "__main__":
    cli.script(Options, main)
