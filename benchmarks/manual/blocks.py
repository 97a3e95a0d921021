"""The parts of the manual that are written from results. Each stands between two comments:

<!-- figures: NAME -->
<!-- end -->
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from manual.bench import ROOT
from specjax.io.documents import Json, read_json

RESULTS, IMAGES = ROOT / "benchmarks" / "results", ROOT / "docs" / "images"
BLOCK = re.compile(r"<!-- figures: (\w+) -->\n.*?<!-- end -->", re.DOTALL)
Block = Callable[[], Iterable[str]]  # It gives paragraphs and tables.


def result_path(measurement: str) -> Path:
    return RESULTS / f"{measurement}.json"


def stored(measurement: str) -> Json:
    return read_json(result_path(measurement))


def pages() -> list[Path]:
    return sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])


def rewritten(text: str, blocks: Mapping[str, Block]) -> str:
    def block(match: re.Match[str]) -> str:
        return "\n\n".join([f"<!-- figures: {match[1]} -->", *blocks[match[1]](), "<!-- end -->"])

    return BLOCK.sub(block, text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], labels: int = 1) -> str:
    """All but the first `labels` columns are figures, which are aligned to the right."""
    rule = ["---"] * labels + ["---:"] * (len(header) - labels)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))


def times(ratio: float, interval: Sequence[float] | None = None) -> str:
    return f"{ratio:.2f}×" + (" ({:.2f}–{:.2f})".format(*interval) if interval else "")


def caption(*measurements: str) -> str:
    """Where the figures of a block come from."""
    origins = dict.fromkeys(
        "{machine} at commit {commit}".format(**stored(name)["measured"]) for name in measurements
    )
    command = f"make figures ONLY={','.join(measurements)}"
    return f"<sub>`{command}`, on {', and on '.join(origins)}.</sub>"
