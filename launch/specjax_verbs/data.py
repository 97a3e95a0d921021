"""Makes a corpus of prompts or logs, to train a drafter on. Run it again to resume or extend.

The target answers every assistant turn, here or at --endpoint, unless --answers=logged.
"""

import collections
import dataclasses
from typing import TYPE_CHECKING

from specjax.data.corpus_settings import CorpusOptions
from specjax.io.documents import as_json
from specjax.io.options import option

from .. import console

if TYPE_CHECKING:
    from specjax.data.building import CorpusSummary


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    corpus: CorpusOptions
    json: bool = option(False, "Print the result as one JSON document.")


def _show(summary: "CorpusSummary", answers: str) -> None:
    if summary.sample:
        print(f"One sample, with the trained span in ⟦ ⟧:\n\n{summary.sample}\n")
    print(
        f"{summary.output} holds {summary.answers} answers from {summary.conversations} "
        f"conversations, of {summary.answer_tokens} tokens in all."
    )
    if summary.answers_cut:
        limit = "in the log" if answers == "logged" else "at --max_new_tokens"
        print(f"{summary.answers_cut} were cut {limit} or at the end of the context.")
    if len(summary.tasks) > 1:
        largest = collections.Counter(summary.tasks).most_common(12)
        print("Tasks:", ", ".join(f"{task} {count}" for task, count in largest))


def run(options: Options) -> None:
    from specjax.data.building import build_corpus
    from specjax.data.writing import is_writer

    with console.progress() as progress:
        summary = build_corpus(options=options.corpus, progress=progress, announce=console.note)
    if is_writer() and options.json:
        console.print_json(as_json(summary))
    elif is_writer():
        _show(summary, options.corpus.answers)
