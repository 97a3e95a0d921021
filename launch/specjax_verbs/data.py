"""Has the target answer prompts, to train a drafter on. Run it again to resume or extend."""

import dataclasses
from pathlib import Path
from typing import Literal

from specjax.drafters.recipes import check_taps, recipe_taps
from specjax.io.options import option, required
from specjax.settings import Decoding, at_least

from .. import console
from .common import Common, PromptFlags


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    output: str = required("The folder of the corpus.")
    common: Common
    source: PromptFlags
    decoding: Decoding = dataclasses.field(
        metadata={"without": ("draft_temperature", "min_confidence")}  # Nothing is drafted.
    )
    concurrency: int | None = option(
        None, "Prompts at a time. Default: 24 on a CPU, else 128; fewer if they are long."
    )
    features: Literal["auto", "cached", "online"] = option(
        "auto",
        "Cache the target's taps as it answers, or leave them for training to compute. auto caches "
        "on a CPU, if they take under 32 GiB and half the free disk.",
    )
    taps: tuple[int, ...] | None = option(None, "The taps to cache. Default: every recipe's.")

    def __post_init__(self) -> None:
        at_least(1, self, "concurrency")


def run(options: Options) -> None:
    prompts = options.source.read()
    from specjax.data import features
    from specjax.data.answering import write_corpus
    from specjax.decode.generation import to_tokens

    target, decoding = options.common.load_target(), options.decoding
    folder = Path(options.output).expanduser()
    tokens = [to_tokens(p.messages, target, decoding.thinking, p.where) for p in prompts]
    taps = recipe_taps(target.config.layers) if options.taps is None else options.taps
    check_taps(taps, target.config.layers)
    most = sum(map(len, tokens)) + len(tokens) * decoding.max_new_tokens
    size = features.cache_bytes(most, taps, target)
    if caching := features.worth_caching(options.features, size, folder):
        console.note(f"Caching up to {size / 1e9:.2f} GB of features; --features=online does not.")
    with console.progress() as progress:
        corpus = write_corpus(
            target,
            tokens,
            folder,
            decoding,
            taps=taps if caching else (),
            concurrency=options.concurrency,
            progress=progress,
            announce=console.note,
        )
    answers, written = len(corpus.samples), sum(len(t) - n for t, n in corpus.samples)
    if options.common.json:
        console.print_json({"output": options.output, "answers": answers, "answer_tokens": written})
    else:
        print(f"{options.output} holds {answers} answers, of {written} tokens in all.")
