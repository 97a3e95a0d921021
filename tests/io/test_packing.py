"""Both halves find the same rows in any packing, and refuse any that is cut short or vast."""

import bz2
import functools
import gzip
import io
import json
import lzma
import os
import tarfile
import threading
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

import retention
from specjax.data.prompts import read_prompts
from specjax.io import limits
from specjax.io.errors import UserError, UserNotice


def lines(*numbers):
    rows = ({"time_s": number, "ids": [number], "prompt": str(number)} for number in numbers)
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def prompts(path):
    return sorted(int(prompt.messages[0]["content"]) for prompt in read_prompts(str(path)))


def requests(path):
    return (retention.read_trace(path).times // 10**6).tolist()


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return content.getvalue()


COMPRESSIONS = {
    "gz": gzip.compress,
    "bz2": functools.partial(bz2.compress, compresslevel=3),
    "xz": functools.partial(lzma.compress, preset=0),
    "zst": zstandard.compress,
}
PACKINGS = COMPRESSIONS | {
    "zip": lambda data: zipped({"a.jsonl": data}),
    "bzip2.zip": lambda data: zipped({"a.jsonl": data}, zipfile.ZIP_BZIP2),
    "tar.gz": lambda data: gzip.compress(tarred({"a.jsonl": data})),
    "tar.zst": lambda data: zstandard.compress(tarred({"a.jsonl": data})),
    "nested.zip": lambda data: zipped({"a.zip": zipped({"a.jsonl.gz": gzip.compress(data)})}),
}
FILES = {
    "day/log.jsonl": lines(1),
    "day/log.jsonl.1": lines(2),
    "day/log.jsonl-20260301.gz": gzip.compress(lines(3)),
    "day/log.jsonl.2026-03-02_09": lines(4),
    "table.CSV": b"time_s,ids,prompt\n5,5,5\n",
    "more.zip": zipped({"b.jsonl": lines(6), "c.jsonl.zst": zstandard.compress(lines(7))}),
    "README.json": b"{}",
    "__MACOSX/._table.csv": b"\0",
}
pytestmark = pytest.mark.filterwarnings("ignore:Fields are not read")  # Those of the other half.
both = pytest.mark.parametrize("read", [prompts, requests])


def save(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


@both
@pytest.mark.parametrize("pack", [None, zipped, tarred])
def test_a_folder_and_an_archive_of_it_hold_the_same(tmp_path, read, pack):
    files = FILES | {"day/log.jsonl.bak": lines(9)}
    save(tmp_path, {"all": pack(files)} if pack else {f"all/{n}": d for n, d in files.items()})
    with pytest.warns(UserNotice, match=r"Not read, in .*all: day/log\.jsonl\.bak\.$"):
        assert read(tmp_path / "all") == [1, 2, 3, 4, 5, 6, 7]


@both
def test_a_link_to_the_current_file_is_not_read_twice(tmp_path, read):
    save(tmp_path, {"log.jsonl.1": lines(1)})
    (tmp_path / "current.jsonl").symlink_to("log.jsonl.1")
    assert read(tmp_path) == [1]


@both
@pytest.mark.parametrize("packing", PACKINGS)
def test_a_packing_cut_anywhere_is_refused(tmp_path, read, packing):
    whole, path = PACKINGS[packing](lines(*range(300))), tmp_path / f"log.{packing}"
    for size in (len(whole) // 4, len(whole) // 2, len(whole) - 5, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(UserError, match="damaged or cut short"):
            read(path)
    path.write_bytes(whole)
    assert read(path) == [*range(300)]


@both
@pytest.mark.parametrize("packing", COMPRESSIONS)
def test_joined_files_are_read_whole_or_refused(tmp_path, read, packing):
    joined = COMPRESSIONS[packing](lines(1)) + COMPRESSIONS[packing](lines(2))
    save(tmp_path, {"whole": joined, "cut": joined[:-9]})
    assert read(tmp_path / "whole") == [1, 2]
    with pytest.raises(UserError, match="cut short"):
        read(tmp_path / "cut")


@both
@pytest.mark.parametrize("size", [520, 1024, 1100, 1540, 2048])
def test_a_plain_tar_cut_even_between_members_is_refused(tmp_path, read, size):
    save(tmp_path, {"a.tar": tarred({"a.jsonl": lines(1), "b.jsonl": lines(2)})[:size]})
    with pytest.raises(UserError, match="cut short"):
        read(tmp_path / "a.tar")


def parquet(data):
    table = {"time_s": [0] * 9, "ids": [[1]] * 9, "prompt": [data.decode()] * 9}
    pyarrow.parquet.write_table(pyarrow.table(table), sink := io.BytesIO(), compression="zstd")
    return sink.getvalue()


@both
@pytest.mark.parametrize("pack", [*PACKINGS.values(), parquet], ids=[*PACKINGS, "parquet"])
@pytest.mark.parametrize("piped", [False, True])
def test_the_unpacking_limit_holds_in_every_packing(tmp_path, monkeypatch, read, pack, piped):
    monkeypatch.setattr(limits, "FREE_BYTES", 2**16)
    monkeypatch.setattr(limits, "RATIO", 20)
    path, content = tmp_path / "log", pack(lines(1) + b" " * 2**18)
    if piped:
        os.mkfifo(path)
        threading.Thread(target=path.write_bytes, args=[content], daemon=True).start()
    else:
        path.write_bytes(content)
    with pytest.raises(UserError, match="over 20 times its size"):
        read(path)


@both
def test_an_archive_with_no_rows_says_what_it_holds(tmp_path, read):
    save(tmp_path, {"book.xlsx": zipped({"xl/workbook.xml": b"", "[Content_Types].xml": b""})})
    with pytest.raises(UserError, match=r"holds no file of .*workbook\.xml"):
        read(tmp_path / "book.xlsx")


def test_a_test_split_in_an_archive_is_not_read_with_the_training_split(tmp_path):
    splits = {"test.jsonl": lines(1), "train.jsonl": lines(2)}
    save(tmp_path, {"a.zip": zipped(splits), "a.tar": tarred(splits)})
    with pytest.warns(UserNotice, match="Not read"):
        assert prompts(tmp_path / "a.zip") == [2]
    with pytest.raises(UserError, match="several splits"):
        prompts(tmp_path / "a.tar")
