"""Where prompts come from. Imports no JAX."""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

from specjax.io.options import Object, at_least, option

if TYPE_CHECKING:
    from specjax.chat.records import Conversation
    from specjax.data.prompts import Prompt
    from specjax.io.ledger import RowLedger


@dataclasses.dataclass(frozen=True)
class PromptSource:
    prompts: str | Object = option(
        "examples",
        "A JSON Lines, JSON, CSV, Parquet or text file; a folder of them; a data set on the hub; a "
        "benchmark's name, such as gsm8k; or examples, which are built in. Several may be given, "
        "separated by commas. From Python also a list of those, or any iterable of texts, "
        "conversations, rows or token ids.",
    )
    limit: int | None = option(None, "Take only the first so many prompts of each task.")
    benchmark_folder: str | None = option(None, "Read benchmarks here instead of fetching them.")
    skip_bad_rows: bool = option(False, "Count a row that cannot be read, instead of stopping.")

    def __post_init__(self) -> None:
        at_least(1, self, "limit")
        if isinstance(self.prompts, Iterator):  # Copies of these options must find them too.
            object.__setattr__(self, "prompts", list(self.prompts))

    @functools.cached_property
    def _given(self) -> tuple[list[str], list[Any]]:
        from specjax.data.given import sources_or_rows

        return sources_or_rows(self.prompts)

    @property
    def sources(self) -> list[str]:
        """The files, folders and names that are read. Empty if it holds the prompts themselves."""
        return self._given[0]

    @property
    def label(self) -> str:
        """For messages and stored results."""
        return ",".join(self.sources) or "prompts"

    def conversations(
        self, ledger: "RowLedger", *, keep_answers: bool = False, applied: Collection[str] = ()
    ) -> list["Conversation"]:
        """Names, in a notice, each field of the rows that will have no effect.

        With `keep_answers`, a request with several answers gives a conversation for each.
        """
        from specjax.data.prompts import read_log

        return read_log(
            *self._given, ledger, self.benchmark_folder, self.limit, keep_answers, applied
        )

    def read(self, applied: Collection[str] = ()) -> list["Prompt"]:
        """The last request of each conversation. The caller honours the settings in `applied`."""
        from specjax.data.prompts import last_request
        from specjax.io.ledger import RowLedger

        ledger = RowLedger(self.skip_bad_rows)
        prompts = list(map(last_request, self.conversations(ledger, applied=applied)))
        ledger.warn()
        return prompts
