"""A benchmark's result is one JSON document, which benchmarks/manual turns into tables."""

import dataclasses
import json

from specjax.io.documents import Format, Json
from specjax.io.options import option


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reported:
    output: str | None = option(None, "Also write the result to this JSON file.")


def report(options: Reported, kind: str, result: Json) -> None:
    print(json.dumps(result, indent=1))
    if options.output:
        Format(f"specjax-{kind}", 1).write(options.output, result)
