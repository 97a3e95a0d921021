"""The flags that name a log, which every verb but `benchmark` takes."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING

from retention.settings import Reading
from specjax.io.errors import UserError, require
from specjax.io.files import local_path, spare_inputs
from specjax.io.options import option

from .. import console

if TYPE_CHECKING:
    from retention.traces.trace import Trace


_MODEL_FILES = (
    "config.json",
    "tokenizer*",
    "*_tokens*.json",
    "vocab*",
    "merges.txt",
    "chat_template*",
)
_OF_A_LOG = (
    *("format", "time_unit", "origin", "block_size", "ids", "time_column", "ids_column", "label"),
    *("mixed_models", "skip_bad_lines", "session_gap", "tokenizer"),
)


def _model_files(name: str | None) -> list[str]:
    return [name, *(f"{name}/{pattern}" for pattern in _MODEL_FILES)] if name else []


@dataclasses.dataclass(frozen=True)
class Log:
    trace: str | None = option(
        None,
        "The log: files, folders, patterns or URLs, with commas between, or - for standard input. "
        "Unset, built-in synthetic traffic.",
    )
    reading: Reading = dataclasses.field(default_factory=Reading)

    def spare(self, outputs: Mapping[str, str | None], **inputs: object) -> None:
        """Refuses outputs, given by their flags, that would overwrite an input or each other."""
        from retention.traces import sources

        paths = {flag: local_path(output).resolve() for flag, output in outputs.items() if output}
        for one, other in itertools.combinations(paths, 2):
            require(
                paths[one] != paths[other],
                f"Two outputs, --{one} and --{other}, are both {outputs[one]}. Rename one.",
            )
        exists = any(path.exists() for path in paths.values())
        inputs |= {
            "trace": list(sources.find(self.trace)) if exists and self.trace else None,
            "model": _model_files(self.reading.model),
            "tokenizer": _model_files(self.reading.tokenizer),
        }
        for flag in paths:
            try:  # Every file that is read is named, so results may lie beside them.
                spare_inputs(outputs[flag], ours=True, **inputs)
            except UserError as error:
                raise UserError(
                    str(error).replace("another --output", f"another --{flag}")
                ) from None

    def read(self) -> "Trace":
        from retention.traces.build import in_users_units
        from retention.traces.reading import read_trace
        from retention.traces.synthetic import synthetic_trace

        if self.trace is None:
            require(not self.reading.where, "--where filters a log. Give one with --trace.")
            given = [n for n in _OF_A_LOG if getattr(self.reading, n) != getattr(Reading(), n)]
            if given:
                flags = ", ".join(f"--{name}" for name in given)
                console.note(f"With no --trace, the synthetic traffic is used, without {flags}.")
            return in_users_units(synthetic_trace(), self.reading)
        with console.progress() as progress:
            return read_trace(self.trace, progress=progress, **vars(self.reading))
