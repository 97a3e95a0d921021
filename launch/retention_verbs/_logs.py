"""The flags that name a log, which every verb but `benchmark` takes."""

import dataclasses
from typing import TYPE_CHECKING

from retention.settings import Reading
from specjax.io.errors import require
from specjax.io.options import option

from .. import console

if TYPE_CHECKING:
    from retention.traces.trace import Trace


@dataclasses.dataclass(frozen=True)
class Log:
    trace: str | None = option(
        None,
        "The log: files, folders, patterns or URLs, with commas between, or - for standard input. "
        "Unset, built-in synthetic traffic.",
    )
    reading: Reading = dataclasses.field(default_factory=Reading)

    def read(self) -> "Trace":
        from retention.traces.build import in_users_units
        from retention.traces.reading import read_trace
        from retention.traces.synthetic import synthetic_trace

        if self.trace is None:
            require(not self.reading.where, "--where filters a log. Give one with --trace.")
            return in_users_units(synthetic_trace(), self.reading)
        with console.progress() as progress:
            return read_trace(self.trace, progress=progress, **vars(self.reading))
