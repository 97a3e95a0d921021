"""Users' logs and prompt files, as conversations to train on or as prompts to measure on."""

import collections
import datetime
import itertools
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeVar

from specjax.chat.batches import batch_part
from specjax.chat.reading import SEPARATE_PROMPTS, read_conversations
from specjax.chat.records import Conversation, Dialogue, RequestSettings
from specjax.chat.shapes import SHAPES
from specjax.data import benchmarks
from specjax.data.benchmarks import EXAMPLES
from specjax.data.layout import FORMAT, JOURNAL, LEDGER, MANIFEST, WRITTEN
from specjax.data.rows import read_rows
from specjax.data.sources import find_files
from specjax.io.errors import UserError, UserNotice
from specjax.io.ledger import RowLedger, Unusable

_WRAPPING_COLUMNS = ("request", "proxy_server_request", "obj", "custom_id")
_NAMED = 40  # Fields in one notice.


class Prompt(NamedTuple):
    messages: Dialogue | list[int]  # Up to where the assistant speaks; token ids if logged so.
    task: str  # Its label, or the file's name if it has none.
    where: str  # The file and line, for messages.
    settings: RequestSettings = RequestSettings()
    arrival: datetime.datetime | float | None = None  # As in `Conversation`.


class _PlacedRow(NamedTuple):
    row: Any
    where: str
    source: str


Labelled = TypeVar("Labelled", Prompt, Conversation)


def _files(source: str, benchmark_folder: str | None) -> list[str]:
    if not Path(source).is_file():
        if source == EXAMPLES:
            return [str(Path(__file__).with_name("examples.jsonl"))]
        if source in benchmarks.BENCHMARKS:
            return [str(benchmarks.fetch(source, benchmark_folder))]
    return [file for file in find_files(source) if file == source or not _is_of_a_corpus(file)]


def _is_of_a_corpus(file: str) -> bool:
    """A corpus may be written into the folder of its own log."""
    path = Path(file)
    is_ours = path.name in (MANIFEST, JOURNAL, LEDGER) and FORMAT.wrote(path.with_name(MANIFEST))
    return is_ours or path.name == WRITTEN


def _rows_of(source: str, ledger: RowLedger, benchmark_folder: str | None) -> Iterator[_PlacedRow]:
    """Of a file, a folder, a hub data set, a benchmark by its name, or the embedded examples."""
    is_empty = True
    for file in _files(source, benchmark_folder):
        for where, row in read_rows(file, (*SHAPES, *_WRAPPING_COLUMNS), ledger):
            is_empty = False
            yield _PlacedRow(row, where, source)
    if is_empty:
        raise _no_prompts(source, ledger)


def _no_prompts(source: str, ledger: RowLedger) -> UserError:
    advice = ledger.lines() or ['Write one a line, as {"prompt": "..."}.']
    return UserError(" ".join([f"{source} has no prompts.", *advice]))


def _with_batch_results(rows: Iterable[_PlacedRow], ledger: RowLedger) -> Iterator[_PlacedRow]:
    """A batch has a file of requests and one of results, in any order, joined by `custom_id`."""
    requests: list[_PlacedRow] = []
    results: dict[str, collections.deque[_PlacedRow]] = collections.defaultdict(collections.deque)
    for placed in rows:
        if not (part := batch_part(placed.row)):
            yield placed
        elif part == "request":
            requests.append(placed)
        else:
            results[str(placed.row["custom_id"])].append(placed)
    for request in requests:
        own = results[str(request.row["custom_id"])]
        yield request._replace(row=own.popleft().row | request.row) if own else request
    for result in (result for left in results.values() for result in left):
        ledger.drop(result.where, "it is a batch's result, and --prompts lacks its request")


def _conversations(
    rows: Iterable[_PlacedRow], ledger: RowLedger, label: str
) -> Iterator[Conversation]:
    """Raises an error about `label` if no row has a conversation."""
    before = ledger.shapes.total()
    for row, where, source in _with_batch_results(rows, ledger):
        task = PurePath(source).name.partition(".")[0].strip("*") or "prompts"
        try:
            conversations = read_conversations(row, where, task)
        except Unusable as reason:
            ledger.drop(where, reason)
        except (ValueError, RecursionError) as problem:
            ledger.malformed(where, problem)
        else:
            ledger.shapes[conversations[0].shape] += 1
            yield from conversations
    if ledger.shapes.total() == before:
        raise _no_prompts(label, ledger)


def _name_ignored_fields(
    conversations: Sequence[Conversation],
    ledger: RowLedger,
    keep_answers: bool,
    applied: Collection[str],
) -> None:
    """A kept answer has its request's settings in it. A new one follows the flags instead."""
    requests = [conversation for conversation in conversations if conversation.choice == 0]
    unread = collections.Counter(name for request in requests for name in request.unread)
    unapplied = collections.Counter(
        name
        for request in requests
        if not keep_answers
        for name in request.settings.of_the_answer
        if name not in applied
    )
    ledger.ignored.update(unread | unapplied)

    def listing(counts: collections.Counter[str]) -> str:
        shown = [f"{name:.60} ({count})" for name, count in counts.most_common(_NAMED)]
        rest = len(counts) - len(shown)
        return ", ".join(shown) + (f" and {rest} more" if rest else "")

    notices = []
    if unapplied:
        notices.append(
            f"Requests' own settings are not applied, as answers follow the flags: "
            f"{listing(unapplied)} of {len(requests)} requests."
        )
    if unread:
        notices.append(
            f"Fields are not read: {listing(unread)} of {len(requests)} requests. If one changes "
            "the prompt or the answer, these are not what the model saw and said."
        )
    models = sorted({request.settings.model for request in requests if request.settings.model})
    if keep_answers and len(models) > 1:
        notices.append(
            f"The log has answers of {len(models)} models ({', '.join(models):.200}), and a "
            "drafter learns to predict whoever wrote its corpus. Keep only the target's rows."
        )
    if where := next((c.where for c in requests if c.shape == SEPARATE_PROMPTS), None):
        notices.append(
            f"{where}: a list of texts is read as separate prompts. If they are the turns of one "
            'conversation, put them under "turns".'
        )
    for notice in notices:
        warnings.warn(notice, UserNotice, stacklevel=2)


def last_request(conversation: Conversation) -> Prompt:
    request = conversation.last_request()
    return Prompt(
        request, conversation.task, conversation.where, conversation.settings, conversation.arrival
    )


def read_log(
    sources: Sequence[str],
    given_rows: Sequence[Any],
    ledger: RowLedger,
    benchmark_folder: str | None = None,
    limit: int | None = None,
    keep_answers: bool = False,
    applied: Collection[str] = (),  # The requests' own settings that the caller honours.
) -> list[Conversation]:
    """Every verb reads prompts through this, which names each field that will have no effect."""
    rows = itertools.chain(
        (row for source in sources for row in _rows_of(source, ledger, benchmark_folder)),
        (_PlacedRow(row, f"prompts[{index}]", "prompts") for index, row in enumerate(given_rows)),
    )
    every = _conversations(rows, ledger, ",".join(sources) or "The list")
    wanted = (each for each in every if keep_answers or each.choice == 0)
    conversations = first_of_each_task(wanted, limit) if limit else list(wanted)
    _name_ignored_fields(conversations, ledger, keep_answers, applied)
    return conversations


def read_prompts(source: str, benchmark_folder: str | None = None) -> list[Prompt]:
    """The last request of each conversation."""
    ledger = RowLedger()
    prompts = list(map(last_request, read_log([source], (), ledger, benchmark_folder)))
    ledger.warn()
    return prompts


def first_of_each_task(prompts: Iterable[Labelled], limit: int) -> list[Labelled]:
    seen: collections.Counter[str] = collections.Counter()
    kept = []
    for prompt in prompts:
        seen[prompt.task] += 1
        if seen[prompt.task] <= limit:
            kept.append(prompt)
    return kept
