"""Makes a corpus of prompts or logs, to train a drafter on. Run it again to resume or extend.

The target answers every assistant turn, here or at --endpoint, unless --answers=logged.
"""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from specjax.data.endpoint_settings import Endpoints
from specjax.data.settings import PromptSource
from specjax.drafters.recipes import check_taps, recipe_taps
from specjax.io.documents import Json
from specjax.io.errors import require
from specjax.io.options import at_least, option, required
from specjax.io.progress import Progress
from specjax.io.spreadsheets import write_csv
from specjax.settings import Decoding

from .. import console
from .common import Common

if TYPE_CHECKING:
    from specjax.data.corpus import Corpus, Sample
    from specjax.data.turns import Turn
    from specjax.io.ledger import RowLedger
    from specjax.target.card import ModelCard

_LEDGER = "dropped.csv"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    output: str = required("The folder of the corpus.")
    common: Common
    source: PromptSource
    answers: Literal["target", "logged"] = option(
        "target", "Have the target write each answer anew, or keep the answers in the log."
    )
    decoding: Decoding = dataclasses.field(
        # Nothing is drafted.
        metadata={"without": ("draft_temperature", "block_verification", "min_confidence")}
    )
    concurrency: int | None = option(
        None,
        "Prompts at a time. Default: 24 on a CPU, else 128, and fewer if they are long; 16 at an "
        "endpoint.",
    )
    server: Endpoints
    features: Literal["auto", "cached", "online"] = option(
        "auto",
        "Cache the target's taps as it answers, or leave them for training to compute. auto caches "
        "on a CPU, if they take under 32 GiB and half the free disk.",
    )
    taps: tuple[int, ...] | None = option(None, "The taps to cache. Default: every recipe's.")

    def __post_init__(self) -> None:
        at_least(1, self, "concurrency")
        require(len(self.server.endpoint) <= 1, "`specjax data` takes one --endpoint.")
        require(
            not (self.server.endpoint and self.answers == "logged"),
            "--answers=logged keeps the answers, and --endpoint rewrites them. Give only one.",
        )


def _answer_here(
    options: Options, turns: Sequence["Turn"], folder: Path, progress: Progress
) -> "Corpus":
    from specjax.data import features
    from specjax.data.answering import write_corpus

    target, decoding = options.common.load(every_device=True), options.decoding
    taps = recipe_taps(target.config.layers) if options.taps is None else options.taps
    check_taps(taps, target.config.layers)
    most = sum(len(turn.prompt) + decoding.max_new_tokens for turn in turns)
    size = features.cache_bytes(most, taps, target)
    if caching := features.worth_caching(options.features, size, folder):
        console.note(f"Caching up to {size / 1e9:.2f} GB of features; --features=online does not.")
    return write_corpus(
        target,
        turns,
        folder,
        decoding,
        taps=taps if caching else (),
        concurrency=options.concurrency,
        progress=progress,
        announce=console.note,
    )


def _marked(sample: "Sample", target: "ModelCard") -> str:
    """The sample as the model sees it, with the trained span in ⟦ ⟧, less its long middles."""
    parts = (sample.tokens[: sample.prompt_length], sample.tokens[sample.prompt_length :])
    texts = (target.chat.decode(part.tolist(), special=True) for part in parts)
    prompt, answer = (t if len(t) < 700 else f"{t[:300]} […] {t[-300:]}" for t in texts)
    return f"{prompt}⟦{answer}⟧"


def _report(options: Options, corpus: "Corpus", target: "ModelCard", ledger: "RowLedger") -> None:
    from specjax.chat.template import has_tokenizer

    samples, tasks = corpus.samples, collections.Counter(corpus.tasks)
    unended = sum(int(tokens[-1]) not in target.end_tokens for tokens, _ in samples)
    longest = max(samples[:32], key=lambda sample: sample.prompt_length)
    result: Json = {
        "output": options.output,
        "answers": len(samples),
        "answer_tokens": sum(len(tokens) - n for tokens, n in samples),
        "answers_cut": unended,
        "conversations": len(set(corpus.groups)),
        "shapes": ledger.shapes,
        "tasks": tasks,
        "dropped": ledger.counts(),
        "sample": _marked(longest, target) if has_tokenizer(target.tokenizer_folder) else None,
    }
    if options.common.json:
        return console.print_json(result)
    if result["sample"]:  # Control characters in a log must not reach the terminal.
        shown = (c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in result["sample"])
        print(f"One sample, with the trained span in ⟦ ⟧:\n\n{''.join(shown)}\n")
    print(
        f"{options.output} holds {len(samples)} answers from {result['conversations']} "
        f"conversations, of {result['answer_tokens']} tokens in all."
    )
    if unended and options.answers == "target":
        print(f"{unended} were cut at --max_new_tokens or at the end of the context.")
    if len(tasks) > 1:
        print("Tasks:", ", ".join(f"{task} {count}" for task, count in tasks.most_common(12)))


def run(options: Options) -> None:
    from specjax.io.ledger import RowLedger

    ledger = RowLedger(options.source.skip_bad_rows)
    conversations = options.source.conversations(ledger)
    console.note(
        f"Rows read: {', '.join(f'{n} as {shape}' for shape, n in ledger.shapes.items())}."
    )

    from specjax.data.rewriting import served
    from specjax.data.turns import Renderer
    from specjax.data.writing import LOGGED, is_writer, write_turns

    target, decoding = options.common.card(), options.decoding
    folder, keeps = Path(options.output).expanduser(), options.answers == "logged"
    endpoint = next(iter(options.server.connect(target)), None)
    context = endpoint.context if endpoint else target.config.context
    turns = Renderer(target, ledger, context, keeps, decoding.thinking).turns(conversations)
    for line in (told := ledger.lines()):
        console.note(line)
    with console.progress() as progress:
        if endpoint or keeps:
            answerer = (
                served(endpoint, decoding, options.concurrency or 16, ledger)
                if endpoint
                else LOGGED
            )
            corpus = write_turns(
                folder, turns, answerer, target.provenance(), progress, console.note
            )
        else:
            corpus = _answer_here(options, turns, folder, progress)
    for line in ledger.lines():
        if line not in told:
            console.note(line)
    if is_writer():
        (folder / _LEDGER).unlink(missing_ok=True)
        if ledger.entries:
            write_csv(folder / _LEDGER, [entry._asdict() for entry in ledger.entries])
            console.note(f"{folder / _LEDGER} lists each of them.")
        _report(options, corpus, target, ledger)
