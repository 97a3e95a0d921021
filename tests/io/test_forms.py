"""Every reader gives the clean file's result, however the file was saved."""

import csv
import gzip
import io
import json
import lzma
import tarfile
from pathlib import Path

import pytest

import retention
from launch import flags
from specjax.data.prompts import read_prompts
from specjax.drafters.settings import Training
from specjax.io.errors import UserError
from specjax.perf.costs import Step
from specjax.perf.timing_files import read_timings
from tests.retention.test_reading import requests_of

PROFILE = (Path(__file__).parents[1] / "retention" / "fixtures" / "profile_v1.json").read_text()
# Each reader of rows: how to call it, its rows, and what they mean.
TABLES = {
    "prompts": (
        lambda path: [(p.messages[0]["content"], p.task) for p in read_prompts(path)],
        [{"prompt": "Héllo; world", "task": 7}, {"prompt": 'Say "a, b"', "task": "code"}],
        [("Héllo; world", "7"), ('Say "a, b"', "code")],
    ),
    "log": (
        lambda path: requests_of(retention.read_trace(path)),
        [{"time_s": 0, "block_ids": [1, 2**64 - 1]}, {"time_s": 1.5, "block_ids": [1, 3]}],
        [(0, [0, 1]), (1_500_000, [0, 2])],
    ),
    "timings": (
        lambda path: read_timings(path).steps,
        [
            {"drafter": "none", "budget": 1, "concurrency": 2, "round_ms": 9.5},
            {"drafter": "naïve", "budget": 4, "concurrency": 2, "round_ms": 12},
        ],
        (Step("none", 1, 2, 9.5), Step("naïve", 4, 2, 12)),
    ),
}


def as_csv(rows, header=str, delimiter=",", cell=str):
    text = io.StringIO()
    lines = [[*map(header, rows[0])], *([*map(cell, row.values())] for row in rows)]
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(lines)
    return text.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def quoted(value):
    return [*map(str, value)] if isinstance(value, list) else str(value)


LAYOUTS = {
    "plain.csv": as_csv,
    "extra column.csv": lambda rows: as_csv([{"note": "x"} | row for row in rows]),
    "capitals.csv": lambda rows: as_csv(rows, header=lambda key: key.replace("_", " ").upper()),
    "semicolons.csv": lambda rows: as_csv(rows, delimiter=";"),
    "decimal commas.csv": lambda rows: as_csv(
        rows, delimiter=";", cell=lambda x: str(x).replace(".", ",")
    ),
    "title.csv": lambda rows: "Monday's export\n\n" + as_csv(rows),
    "plain.jsonl": as_lines,
    "extra keys.jsonl": lambda rows: as_lines(row | {"note": {"a": None}} for row in rows),
    "strings.jsonl": lambda rows: as_lines({k: quoted(v) for k, v in r.items()} for r in rows),
    "array.json": lambda rows: json.dumps(rows, indent=2),
    "braces.csv": lambda rows: as_csv([row | {"note": 'f()\n{\n{"a": 1}\n}'} for row in rows]),
    "saved as text.txt": lambda rows: as_csv(rows, delimiter="\t"),
    "columns.json": lambda rows: json.dumps({key: [row[key] for row in rows] for key in rows[0]}),
    "pandas.json": lambda rows: json.dumps(
        {key: {index: row[key] for index, row in enumerate(rows)} for key in rows[0]}, indent=1
    ),
    "split.json": lambda rows: json.dumps(
        {"columns": [*rows[0]], "data": [[*row.values()] for row in rows]}
    ),
    "wrapped.json": lambda rows: json.dumps({"version": 1, "data": rows}, indent=1),
}
SAVINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "Mes données").mkdir()
    return tmp_path / "Mes données"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("reader", TABLES)
def test_rows(folder, reader, layout):
    read, rows, expected = TABLES[reader]
    for name, save in SAVINGS.items():
        (folder / layout).write_bytes(save(LAYOUTS[layout](rows)))
        assert read(str(folder / layout)) == expected, name


@pytest.mark.parametrize("saving", SAVINGS)
def test_documents_and_flagfiles(folder, saving):
    path, save = folder / "file", SAVINGS[saving]
    path.write_bytes(save(PROFILE.replace("{", '{"note": 1,', 1)))
    assert retention.Profile.load(path).timeouts == json.loads(PROFILE)["timeouts"]
    path.write_bytes(save("--init=café run\n# Short\n--steps=20\n"))
    assert flags.parse(Training, ["--flagfile", str(path)]) == Training(init="café run", steps=20)


def test_a_flagfile_may_name_a_preset_but_not_itself(tmp_path):
    (path := tmp_path / "mine.flags").write_text("--flagfile=laptop\n--steps=9\n")
    given = [f"--flagfile={path}"]
    assert "--budget=4" in (lines := list(flags.expand(given))) and lines[-1] == "--steps=9"
    path.write_text(given[0])
    with pytest.raises(UserError, match="includes itself"):
        flags.parse(Training, given)


def test_a_total_under_timings_is_no_drafter_and_an_ambiguous_number_is_refused(tmp_path):
    read, rows, expected = TABLES["timings"]
    (path := tmp_path / "steps.csv").write_text(as_csv(rows) + "Total,5,4,21.5\n")
    assert read(str(path)) == expected
    path.write_text(as_csv(rows) + 'mine,4,2,"1,500"\n')
    with pytest.raises(UserError, match=r"line 4: round_ms is '1,500'.*like 12\.5"):
        read(str(path))


def test_an_archive_reaches_nothing_outside_itself(tmp_path, folder, monkeypatch):
    read, rows, expected = TABLES["log"]
    (tmp_path / "other.jsonl").write_text(as_lines(rows))
    monkeypatch.chdir(folder)
    with tarfile.open("log.tar", "w") as archive:
        for name in ("log.jsonl", "../escaped.jsonl"):
            archive.add(tmp_path / "other.jsonl", name)
        link = tarfile.TarInfo("link.jsonl")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "other.jsonl")
        archive.addfile(link)
    before = set(tmp_path.rglob("*"))
    assert read("log.tar") == expected
    assert set(tmp_path.rglob("*")) == before
