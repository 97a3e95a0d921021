"""Has the target write prompts, by going on from the start of a user's turn (arXiv 2406.08464).

The paper leaves the turn empty. We give it a few words, since a small model otherwise begins most
prompts alike. The built-in openings are model-written.
"""

import dataclasses
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from specjax.chat.records import Conversation, Dialogue
from specjax.data.corpus_settings import CorpusOptions
from specjax.data.layout import WRITTEN
from specjax.data.prompts import read_log
from specjax.data.rows import read_rows
from specjax.data.writing import is_writer
from specjax.decode.requests import Request
from specjax.decode.rows import paging_for
from specjax.decode.scheduler import Scheduler
from specjax.decode.settings import Model
from specjax.drafters.interface import Drafter
from specjax.io.documents import Json
from specjax.io.errors import require
from specjax.io.files import local_path, write_text
from specjax.io.ledger import RowLedger
from specjax.io.progress import Progress, silent
from specjax.settings import Decoding, Sampling
from specjax.target.loading import Target

_LONGEST = 128  # Tokens. A prompt that has not ended by then is left out.
_TRIES = 512  # Between saves.
_MARK = "\ue000"  # Private, so in no template.


class Opening(NamedTuple):
    before: Dialogue  # What precedes the user's first turn.
    words: str

    def tokens(self, target: Target) -> list[int]:
        request = self.before.with_messages([*self.before, {"role": "user", "content": _MARK}])
        return target.chat.tokenize(target.chat.render(request).partition(_MARK)[0] + self.words)

    def row(self, text: str) -> Json:
        messages = [*self.before, {"role": "user", "content": text}]
        tools = {"tools": self.before.tools} if self.before.tools else {}
        return {"task": "written", "messages": messages, **tools}


def built_in_openings() -> list[Opening]:
    lines = Path(__file__).with_name("openings.jsonl").read_text("utf-8").splitlines()
    return [Opening(Dialogue([]), json.loads(line)) for line in lines]


def openings_of(conversations: Sequence[Conversation]) -> list[Opening]:
    """The first one, two and three words of each."""
    found = []
    for dialogue in (own.content for own in conversations):
        if isinstance(dialogue, Dialogue) and not dialogue.raw:
            roles = [message["role"] for message in dialogue]
            if "user" in roles:
                index = roles.index("user")
                before, words = dialogue.before(index), dialogue[index]["content"].split()
                found += [Opening(before, " ".join(words[:count])) for count in (1, 2, 3)]
    require(bool(found), "--write_prompts needs --prompts with a user's turn, or none at all.")
    return found


def write_prompts(
    target: Target,
    openings: Sequence[Opening],
    count: int,
    path: Path,
    seed: int = 0,
    progress: Progress = silent,
) -> list[Json]:
    """So many distinct rows. `path` keeps them as they come, and a later call goes on from it."""
    require(
        target.chat.has_template,
        f"{target.identity.name} has no chat template, so it cannot write a user's turn.",
    )
    rows: list[Json] = []
    if path.exists():
        rows = [row for _, row in read_rows(str(path), ("messages",), RowLedger())]
    while (done := len(rows)) < count:
        progress("Writing prompts", done, count)
        rng, known = random.Random(f"{seed} {done}"), set(map(json.dumps, rows))
        chosen = rng.choices(openings, k=min(_TRIES, 32 + 2 * (count - done)))
        starts = [opening.tokens(target) for opening in chosen]
        scheduler = Scheduler(
            target,
            Drafter(),
            Decoding(_LONGEST, Sampling(temperature=1.0, min_p=0.01), seed),
            longest_prompt=max(map(len, starts)),
            concurrency=target.backend.tuning.corpus_concurrency,
            paging=paging_for(starts, target),
        )
        requests = [Request(done * _TRIES % 2**30 + n, own) for n, own in enumerate(starts)]
        for opening, start, answer in zip(chosen, starts, scheduler.answer(requests), strict=True):
            whole = target.chat.decode([*start, *answer.token_ids[:-1]])
            rest = whole.removeprefix(target.chat.decode(start))
            row = opening.row((opening.words + rest).strip())
            has_ended = answer.token_ids[-1] in target.end_tokens
            if has_ended and rest.strip() and json.dumps(row) not in known:
                known.add(json.dumps(row))
                rows.append(row)
        require(
            len(rows) > done,
            f"{target.identity.name} ended no new prompt within {_LONGEST} tokens in "
            f"{len(chosen)} tries, after {done} prompts. Lower --write_prompts, or give prompts.",
        )
        if is_writer():
            write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
    return rows[:count]


def with_written_prompts(
    options: CorpusOptions, given: list[Conversation], ledger: RowLedger, progress: Progress
) -> tuple[CorpusOptions, list[Conversation]]:
    """The options with their target loaded, and the given prompts followed by the written ones."""
    target, path = options.model.load(every_device=True), local_path(options.output) / WRITTEN
    openings = openings_of(given) if given else built_in_openings()
    rows = write_prompts(
        target, openings, options.write_prompts, path, options.decoding.seed, progress
    )
    return dataclasses.replace(options, model=Model(target)), given + read_log((), rows, ledger)
