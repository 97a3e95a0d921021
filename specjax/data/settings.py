"""Where prompts come from. Imports no JAX."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from specjax.io.options import at_least, option

if TYPE_CHECKING:
    from specjax.chat.shapes import Conversation
    from specjax.data.prompts import Prompt
    from specjax.io.ledger import RowLedger


@dataclasses.dataclass(frozen=True)
class PromptSource:
    prompts: str = option(
        "examples",
        "A JSON Lines, JSON, CSV, Parquet or text file; a folder of them; a data set on the hub; a "
        "benchmark's name, such as gsm8k; or examples, which are built in. Several may be given, "
        "separated by commas.",
    )
    limit: int | None = option(None, "Take only the first so many prompts of each task.")
    benchmark_folder: str | None = option(None, "Read benchmarks here instead of fetching them.")
    skip_bad_rows: bool = option(False, "Count a row that cannot be read, instead of stopping.")

    def __post_init__(self) -> None:
        at_least(1, self, "limit")

    def conversations(self, dropped_rows: "RowLedger") -> list["Conversation"]:
        from specjax.data.prompts import first_of_each_task, read_log

        sources = [self.prompts] if Path(self.prompts).exists() else self.prompts.split(",")
        rows = (
            row
            for source in sources
            for row in read_log(source, dropped_rows, self.benchmark_folder)
        )
        return first_of_each_task(rows, self.limit) if self.limit else list(rows)

    def read(self) -> list["Prompt"]:
        from specjax.data.prompts import last_request
        from specjax.io.ledger import RowLedger

        dropped_rows = RowLedger(self.skip_bad_rows)
        prompts = list(map(last_request, self.conversations(dropped_rows)))
        dropped_rows.warn()
        return prompts
