"""From prompts or a log to a corpus."""

import collections
import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from specjax.chat.tokenizer import has_tokenizer
from specjax.data.benchmarks import EXAMPLES
from specjax.data.corpus import Corpus, Sample, find_dating
from specjax.data.corpus_settings import CorpusOptions
from specjax.data.endpoint import Endpoint
from specjax.data.layout import LEDGER, WRITTEN
from specjax.data.rewriting import served
from specjax.data.turns import Renderer, Turn
from specjax.data.writing import LOGGED, is_writer, spare_users_files, write_turns
from specjax.io.errors import require
from specjax.io.files import local_path
from specjax.io.http import Server
from specjax.io.keywords import as_keywords
from specjax.io.ledger import RowCount, RowLedger
from specjax.io.progress import Announce, Progress, silent, unannounced
from specjax.io.spreadsheets import write_csv
from specjax.target.card import ModelCard

if TYPE_CHECKING:
    from specjax.data.extraction.source import FromEngine

# The names of shapes that would not explain themselves in a sentence.
_IN_WORDS = {
    "one column": "plain prompts",
    "bare": "bare texts or lists",
    "turns": "lists of turns",
    "completions": "completion requests, with no chat template",
}


@dataclasses.dataclass(frozen=True)
class CorpusSummary(os.PathLike[str]):
    """What a corpus holds. It also stands for its folder, wherever a path is taken."""

    output: str  # The folder.
    answers: int
    answer_tokens: int
    answers_cut: int  # Those with no end token.
    conversations: int
    shapes: dict[str, int]  # Rows read in each shape.
    tasks: dict[str, int]  # Answers under each label.
    dropped: list[RowCount]  # What was dropped or shortened, by reason.
    ignored_fields: dict[str, int]  # For each field that had no effect, the requests that have it.
    sample: str | None  # One as the model sees it, with the trained span in ⟦ ⟧.

    def __fspath__(self) -> str:
        return os.fspath(local_path(self.output))

    __str__ = __fspath__


def _answer_here(
    options: CorpusOptions,
    turns: Sequence[Turn],
    folder: Path,
    progress: Progress,
    announce: Announce,
) -> Corpus:
    from specjax.data import features
    from specjax.data.answering import write_corpus
    from specjax.drafters.kinds import recipe_taps
    from specjax.drafters.recipes import check_taps

    target, decoding = options.model.load(every_device=True), options.decoding
    taps = recipe_taps(target.config.layers) if options.taps is None else options.taps
    check_taps(taps, target.config.layers)
    most = sum(len(turn.prompt) + decoding.max_new_tokens for turn in turns)
    size = features.cache_bytes(most, taps, target)
    if caching := features.worth_caching(options.features, size, folder):
        announce(f"Caching up to {size / 1e9:.2f} GB of hidden states; --features=online does not.")
    return write_corpus(
        target,
        turns,
        folder,
        decoding,
        taps=taps if caching else (),
        concurrency=options.concurrency,
        progress=progress,
        announce=announce,
    )


def _open_engine(options: CorpusOptions) -> "FromEngine":
    from specjax.data.extraction.opening import connect
    from specjax.data.extraction.sglang import capturable
    from specjax.drafters.kinds import recipe_taps
    from specjax.drafters.recipes import check_taps

    target = options.model.load(layers=False)
    usual = recipe_taps(target.config.layers)
    if options.extraction.hidden_states == "sglang":
        usual = tuple(capturable(usual, target))
    taps = usual if options.taps is None else options.taps
    check_taps(taps, target.config.layers)
    engine = connect(options.extraction, target, taps)
    engine.choose(options.taps or engine.layers)
    return engine


def _answering_endpoint(
    options: CorpusOptions, card: ModelCard, engine: "FromEngine | None"
) -> Endpoint | None:
    """The engine that gives the hidden states also answers, unless --endpoint is another."""
    if options.answers == "logged":
        return None
    urls = [Server(url).url for url in options.server.endpoint]
    if engine and engine.server and urls in ([], [engine.server.url]):
        return Endpoint(engine.server, card, options.server.served_model)
    require(
        bool(urls) or not engine,
        "A folder of hidden states cannot answer prompts. Give --answers=logged.",
    )
    return next(iter(options.server.connect(card)), None)


def _cache(
    engine: "FromEngine", corpus: Corpus, mode: str, progress: Progress, announce: Announce
) -> None:
    from specjax.data import features

    if features.cached(engine, corpus, engine.target, mode, progress, announce) is engine:
        announce("No hidden states were cached (see --features), so training will ask for them.")


def _marked(sample: Sample, card: ModelCard) -> str:
    """Less the middle of a long prompt or answer."""
    parts = (sample.tokens[: sample.prompt_length], sample.tokens[sample.prompt_length :])
    texts = (card.chat.decode(part.tolist(), special=True) for part in parts)
    prompt, answer = (t if len(t) < 700 else f"{t[:300]} […] {t[-300:]}" for t in texts)
    return f"{prompt}⟦{answer}⟧"


def _summary(output: str, corpus: Corpus, card: ModelCard, ledger: RowLedger) -> CorpusSummary:
    samples = corpus.samples
    longest = max(samples[:32], key=lambda sample: sample.prompt_length)
    return CorpusSummary(
        output=output,
        answers=len(samples),
        answer_tokens=sum(len(tokens) - length for tokens, length in samples),
        answers_cut=sum(int(tokens[-1]) not in card.end_tokens for tokens, _ in samples),
        conversations=len(set(corpus.groups)),
        shapes=dict(ledger.shapes),
        tasks=dict(collections.Counter(corpus.tasks)),
        dropped=ledger.counts(),
        ignored_fields=dict(ledger.ignored),
        sample=_marked(longest, card) if has_tokenizer(card.tokenizer_folder) else None,
    )


def _is_our_ledger(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline(100).rstrip() == b"action,reason,where"


@as_keywords("options")
def build_corpus(
    options: CorpusOptions,
    *,
    progress: Progress = silent,
    announce: Announce = unannounced,
) -> CorpusSummary:
    """Makes a corpus of prompts or logs, to train a drafter on. Call it again to resume or extend.

    The target answers every assistant turn, here or at `endpoint`, unless `answers="logged"`.
    Only answering here needs the layers. With `hidden_states`, that engine answers, and its hidden
    states are cached. `announce` is told what was read and left out.
    """
    folder, keeps = local_path(options.output), options.answers == "logged"
    require("://" not in options.output, f"{options.output} is a URL. Mount it, or write locally.")
    spare_users_files(folder)
    require(
        not (folder / LEDGER).is_file() or _is_our_ledger(folder / LEDGER),
        f"{folder / LEDGER} was not made by this command, which would overwrite it. Move it.",
    )
    ledger = RowLedger(options.source.skip_bad_rows)
    if options.write_prompts and options.source.sources == [EXAMPLES]:
        conversations = []
        announce(f"The built-in {EXAMPLES} are left out, so that `eval` can still measure on them.")
    else:
        conversations = options.source.conversations(ledger, keep_answers=keeps)
        counts = (f"{n} as {_IN_WORDS.get(shape, shape)}" for shape, n in ledger.shapes.items())
        announce(f"Rows read: {'; '.join(counts)}.")

    card, decoding = options.model.card(), options.decoding
    if options.write_prompts:
        from specjax.data.inventing import with_written_prompts

        options, conversations = with_written_prompts(options, conversations, ledger, progress)
        announce(f"The target's own prompts are in {folder / WRITTEN}.")
    engine = None if options.extraction.needs_layers else _open_engine(options)
    with contextlib.closing(engine) if engine else contextlib.nullcontext():
        endpoint = _answering_endpoint(options, card, engine)
        context = endpoint.context if endpoint else card.context
        renderer = Renderer(card, ledger, context, keeps, decoding.thinking, find_dating(folder))
        turns = renderer.turns(conversations)
        for line in (told := ledger.lines()):
            announce(line)
        if endpoint or keeps:
            concurrency = options.concurrency or 16
            answerer = served(endpoint, decoding, concurrency, ledger) if endpoint else LOGGED
            corpus = write_turns(folder, turns, answerer, card.provenance(), progress, announce)
        else:
            corpus = _answer_here(options, turns, folder, progress, announce)
        for line in ledger.lines():
            if line not in told:
                announce(line)
        if is_writer():
            (folder / LEDGER).unlink(missing_ok=True)
            if ledger.entries:
                write_csv(folder / LEDGER, [entry._asdict() for entry in ledger.entries])
                announce(f"{folder / LEDGER} lists each of them.")
        if engine:
            _cache(engine, corpus, options.features, progress, announce)
    return _summary(options.output, corpus, card, ledger)
