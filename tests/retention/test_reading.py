"""Every format, container and way of saving gives the same trace, or a clear error."""

import bz2
import csv
import datetime
import gzip
import json
import lzma
import struct
import tarfile
import zipfile

import fsspec
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import retention
from retention.traces import bulk
from retention.traces.ids import block_keys
from specjax.io import tables as containers
from specjax.io.errors import UserError, UserNotice

# Seconds and full blocks. The third request repeats the first, and the second leaves it midway.
REQUESTS = [(0, [1, 2, 3]), (1.5, [1, 4]), (4, [1, 2, 3]), (4, [])]
EXPECTED = [(0, [0, 1, 2]), (1_500_000, [0, 3]), (4_000_000, [0, 1, 2]), (4_000_000, [])]
UNIX = 1_780_000_000


def requests_of(trace):
    """Times and blocks, with the blocks numbered in order of arrival."""
    numbers = {}
    return [
        (
            time,
            [numbers.setdefault(block, len(numbers)) for block in trace.blocks[low:high].tolist()],
        )
        for time, low, high in zip(
            trace.times.tolist(), trace.offsets[:-1], trace.offsets[1:], strict=True
        )
    ]


def read(path, **settings):
    return requests_of(retention.read_trace(path, **settings))


def mooncake(time, ids):
    length = 512 * len(ids) + 7  # So a partial block, with an id of its own, ends each request.
    return {"timestamp": int(time * 1000), "input_length": length, "hash_ids": [*ids, 99]}


def dynamo(time, ids):
    hashes = [2**64 - block for block in [*ids, 99]]
    replay = {"trace_block_size": 16, "input_length": 16 * len(ids) + 1}
    request = {"request_received_ms": (UNIX + time) * 1000, "model": "m"}
    request["replay"] = replay | {"input_sequence_hashes": hashes}
    return {
        "event": {
            "schema": "dynamo.request.trace.v1",
            "event_type": "request_end",
            "request": request,
        }
    }


def content(ids):
    """Block 3 has the same content as block 1, so only chaining tells them apart."""
    return [1 if block == 3 else block for block in ids]


def ragpulse(time, ids):
    parts = {"user_input": content(ids)[2:], "sys_prompt": ids[:1], "passages_ids": ids[1:2]}
    return {"timestamp": str(time), "hash_ids": parts | {"history": [], "web_search": []}}


ROWS = {
    "mooncake": mooncake,
    "dynamo": dynamo,
    "ragpulse": ragpulse,
    "bailian": lambda time, ids: {
        "chat_id": 1, "parent_chat_id": -1, "timestamp": time, "type": "text",
        "input_length": 16 * len(ids) + 3, "hash_ids": [*content(ids), 99],
    },
    "lmcache": lambda time, ids: {
        "timestamp": UNIX + time, "model_name": "m", "chunk_size": 256, "seq_len": 256 * len(ids),
        "dtypes": ["torch.bfloat16"], "shapes": [[2, 4, 256, 64]],
        "chunk_hashes": [f"0x{block:064x}" for block in ids],
    },
    "plugin": lambda time, ids: {
        "ended_us": int((UNIX + time) * 1e6), "model": "m", "block_size": 16, "block_hashes": ids,
        "prompt_tokens": 5, "cached_tokens": 0, "output_tokens": 50, "finish_reason": "stop",
    },
    "blocks": lambda time, ids: {"arrival_ms": time * 1000, "block_ids": [-block for block in ids]},
    "requests": lambda time, ids: {
        "time": datetime.datetime.fromtimestamp(UNIX + time, datetime.UTC).isoformat(),
        "request": {"prompt": [block for block in content(ids) for _ in range(16)] + [5]},
    },
}  # fmt: skip
CLEAN = [mooncake(*request) for request in REQUESTS]
TEXT = "".join(json.dumps(row) + "\n" for row in CLEAN)


@pytest.mark.parametrize("name", ROWS)
def test_each_format_is_detected_and_read(jsonl, name):
    trace = retention.read_trace(jsonl(ROWS[name](*request) for request in REQUESTS))
    assert (trace.source.format, requests_of(trace)) == (name, EXPECTED)
    assert trace.source.block_bytes == (2 * 4 * 256 * 64 * 2 if name == "lmcache" else None)


def test_weka_sessions_keep_their_ids_apart_and_nest_their_clocks(tmp_path):
    inner = {"t": 2, "type": "subagent", "requests": [{"t": 1, "model": "small", "hash_ids": [1]}]}
    requests = [
        {"t": 0, "model": "big", "hash_ids": [1]},
        inner,
        {"t": 8, "model": "big", "hash_ids": [1]},
    ]
    for name, kept in (("1.json", requests), ("2.json", requests[:1])):
        session = {"block_size": 64, "hash_id_scope": "local", "requests": kept}
        (tmp_path / name).write_text(json.dumps(session, indent=1 if name == "1.json" else None))
    assert read(tmp_path) == [(0, [0]), (3 * 10**6, [1]), (4 * 10**6, [2]), (8 * 10**6, [0])]
    assert read(tmp_path, session_gap=20)[-1] == (20 * 10**6, [2])


SAVED = {
    "gzip": gzip.compress(TEXT.encode()),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "zstandard": zstandard.compress(TEXT.encode()),
    "windows": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": TEXT.encode("utf-16"),
    "blank lines and no last newline": ("\n" + TEXT.replace("\n", "\n \n").strip()).encode(),
    "array": json.dumps(CLEAN).encode(),
    "indented array": json.dumps(CLEAN, indent=2).encode(),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in CLEAN).encode(),
    "stamped by a logger": "".join(
        f"[2026-05-01 09:00:00] {json.dumps(r)}\n" for r in CLEAN
    ).encode(),
    "unsorted": "".join(json.dumps(CLEAN[index]) + "\n" for index in (2, 3, 0, 1)).encode(),
    "spreadsheet": b"Log of Monday;\n\nTime (s);Hash IDs;\n"
    b'0;1,2,3;\n;;\n1,5;"[1, 4]";\n4;1 2 3;\n4;;\n',
    "tabs and dates": b"timestamp\tblocks\n"
    b"2026-05-01 09:00:00\ta b c\n2026-05-01T09:00:01.5Z\ta d\n"
    b"2026-05-01 11:00:04+02:00\t['a', 'b', 'c']\n2026/05/01 09:00:04\t[]\n",
}


@pytest.mark.parametrize("way", SAVED)
def test_ordinary_ways_of_saving(tmp_path, way):
    (tmp_path / "log").write_bytes(SAVED[way])
    assert read(tmp_path / "log") == EXPECTED


def test_parquet_and_named_columns(tmp_path):
    times = [datetime.datetime(2026, 5, 1) + datetime.timedelta(seconds=t) for t, _ in REQUESTS]
    table = {"Seen": times, "Pages": [ids for _, ids in REQUESTS], "Team": ["a", "b", "a", None]}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "log")
    trace = retention.read_trace(
        tmp_path / "log", time_column="Seen", ids_column="Pages", label="Team"
    )
    codes, values = trace.labels["team"]
    assert (requests_of(trace), [values[code] for code in codes]) == (
        EXPECTED,
        ["a", "b", "a", "(none)"],
    )


def test_several_files_folders_patterns_archives_and_buckets(tmp_path, jsonl):
    parts = [jsonl(CLEAN[:3], "part2.jsonl"), jsonl(CLEAN[3:], "part10.jsonl")]
    (tmp_path / "LICENSE").write_text("Not a log.")
    for paths in (parts, f"{parts[0]},{parts[1]}", tmp_path, tmp_path / "part*"):
        assert read(paths) == EXPECTED
    with (
        tarfile.open(tmp_path / "a.tar.xz", "w:xz") as tar,
        zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped,
    ):
        for part in parts:
            tar.add(part, part.name)
            zipped.write(part, part.name)
            fsspec.filesystem("memory").pipe(
                f"/bucket/{part.name}.gz", gzip.compress(part.read_bytes())
            )
    for paths in (
        tmp_path / "a.tar.xz",
        tmp_path / "a.zip",
        "memory://bucket",
        "memory://bucket/*.gz",
    ):
        assert read(paths) == EXPECTED


def test_text_and_chat_messages_are_hashed_with_the_tokenizer(tmp_path, jsonl):
    import tokenizers

    words = {word: index for index, word in enumerate("?abcdU")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = "{% for turn in messages %}U {{ turn.content }} {% endfor %}"
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    path = jsonl(
        [
            {"time_s": 0, "prompt": "U a b c d"},
            {
                "time_s": 1,
                "messages": [{"role": "user", "content": [{"type": "text", "text": "a b d"}]}],
            },
            {"time_s": 2, "prompt_token_ids": [5, 1, 2, 3]},
        ]
    )
    found = read(path, tokenizer=str(tmp_path), block_size=2)
    assert [blocks for _, blocks in found] == [[0, 1], [0, 2], [0, 1]]
    with pytest.raises(UserError, match="Give --model or --tokenizer"):
        read(path)


@given(st.lists(st.lists(st.sampled_from([0, 1, 2**64 - 1, "a"]), max_size=5), min_size=1))
def test_blocks_are_the_distinct_prefixes(paths):
    trace = retention.make_trace([(0, ids) for ids in paths], content=True)
    numbers = {}
    prefixes = [tuple(ids[: depth + 1]) for ids in paths for depth in range(len(ids))]
    assert trace.blocks.tolist() == [numbers.setdefault(p, len(numbers)) for p in prefixes]
    keys = [key for ids in paths for key in block_keys(ids, content=True)]
    assert trace.keys[trace.blocks].tolist() == keys


def test_block_size_is_inferred_and_a_full_last_block_stays(jsonl):
    rows = [
        {"timestamp": n, "input_length": 64 * n, "hash_ids": list(range(n))} for n in range(1, 12)
    ]
    trace = retention.read_trace(jsonl(rows))
    assert (trace.source.block_size, trace.lookups) == (64, 66)


def test_origin_is_zero_unless_asked(jsonl):
    path = jsonl(CLEAN[1:])
    assert (read(path)[0][0], read(path, origin="first")[0][0]) == (1_500_000, 0)


BAD_LINES = {
    '{"timestamp": 5, "input_length": 1': "not valid JSON",
    "[1, 2]": "expected a JSON object",
    '{"timestamp": 5, "input_length": 512}': "hash_ids is missing",
    '{"timestamp": NaN, "input_length": 512, "hash_ids": [1]}': "finite",
    '{"timestamp": 1e999, "input_length": 512, "hash_ids": [1]}': "finite",
    '{"timestamp": true, "input_length": 512, "hash_ids": [1]}': "finite",
    '{"timestamp": -1, "input_length": 512, "hash_ids": [1]}': "negative",
    '{"timestamp": 5, "input_length": -512, "hash_ids": [1]}': "whole number",
    '{"timestamp": 5, "input_length": 513, "hash_ids": [1]}': "needs 2 hash_ids",
    '{"timestamp": 5, "input_length": 512, "hash_ids": [true]}': "block id True",
    '{"timestamp": 5, "input_length": 512, "hash_ids": [1.5]}': "block id 1.5",
    '{"timestamp": 5, "input_length": 512, "hash_ids": null}': "should be a list",
}


@pytest.mark.parametrize("line", BAD_LINES)
@pytest.mark.parametrize("place", [0, 2, 4])
def test_a_bad_line_is_named_or_skipped_and_counted(jsonl, line, place):
    path = jsonl([*CLEAN[:place], line, *CLEAN[place:]])
    with pytest.raises(UserError, match=f"log.jsonl, line {place + 1}: .*{BAD_LINES[line]}"):
        read(path)
    with pytest.warns(UserNotice, match="Bad lines skipped: 1"):
        trace = retention.read_trace(path, skip_bad_lines=True)
    assert (requests_of(trace), trace.source.skipped_lines) == (EXPECTED, 1)


@pytest.mark.parametrize(
    "text", [TEXT + '{"timestamp": 9, "inp', 'time_s,ids\n0,1 2 3\n1.5,1 4\n4,1 2 3\n4,\n9,"[1, ']
)
def test_a_last_line_cut_off_is_skipped_with_a_warning(tmp_path, text):
    (tmp_path / "log").write_text(text)
    with pytest.warns(UserNotice, match="last line and unfinished"):
        assert read(tmp_path / "log") == EXPECTED


def test_a_whole_but_bad_last_line_is_an_error_even_without_its_newline(tmp_path):
    (tmp_path / "log").write_text(TEXT + '{"timestamp": 9,, "input_length": 1}')
    with pytest.raises(UserError, match="line 5: not valid JSON"):
        read(tmp_path / "log")


def row(time, ids, **more):
    return {"time_s": time, "ids": ids, **more}


# A log that cannot be read, what its message says, and the settings that settle it.
DOUBTS = [
    (
        [row(0, [1, 2]), row(1, [3, 2])],
        "line 2: block 2 .* line 1, .*--ids=content",
        {"ids": "content"},
    ),
    ([row(0, [1, 2]), row(1, [2])], "different predecessor", {"ids": "content"}),
    ([{"time": 5, "ids": [1]}], "ambiguous.*--time_unit", {"time_unit": "ms"}),
    ([CLEAN[0] | {"timestamp": 0.25}], "fractions.*--time_unit", {"time_unit": "s"}),
    ([CLEAN[0] | {"timestamp": UNIX}], "Unix time in s.*--time_unit", {"time_unit": "s"}),
    (
        [row(0, [1], model="a"), row(1, [1], model="b")],
        "mixed models.*--where=model=a",
        {"where": ["model=a"]},
    ),
    (
        [row(0, [1], block_size=16), row(1, [2], block_size=32)],
        "line 2: .*mixed block sizes.*--where=block_size=32",
        {"where": ["block_size=32"]},
    ),
    ([row(0, [1], input_length=5)], "Give --block_size", {"block_size": 4}),
    ([{"when": 0, "ids": [1]}], "--time_column", {"time_column": "when", "time_unit": "s"}),
]


@pytest.mark.parametrize(("rows", "message", "remedy"), DOUBTS)
def test_a_doubt_names_the_flag_that_settles_it(jsonl, rows, message, remedy):
    with pytest.raises(UserError, match=message):
        read(jsonl(rows))
    assert retention.read_trace(jsonl(rows), **remedy).lookups > 0


def test_mixed_models_share_no_blocks(jsonl):
    path = jsonl(row(time, [1], model=model) for time, model in enumerate("aba"))
    assert [blocks for _, blocks in read(path, mixed_models=True)] == [[0], [1], [0]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"time_s,ids\n", "is empty"),
        (gzip.compress(TEXT.encode())[:-12], "damaged or cut short"),
        (b"PAR1 and nothing", "damaged or cut short"),
        (bytes(range(256)), "not JSON"),
        (b"time_s,ids\n0,1,2,3\n", "line 2: 4 cells under a header of 2"),
        (b"time_s;ids\n1,500;1\n", "line 2: .*'1,500'"),
        (b"time,ids\n01/02/2026 09:00,1\n", "line 2: .*ISO date"),
        (b"time_s,ids\n0,1.23457E+18\n", "line 2: .*rounded"),
        (b"time_s,ids\n0,[1 2 ... 9]\n", "line 2: .*shortened"),
    ],
)
def test_files_that_are_no_log(tmp_path, content, message):
    (tmp_path / "log").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "log")


def test_files_of_two_formats_are_refused(tmp_path, jsonl):
    jsonl(CLEAN, "a.jsonl"), jsonl([dynamo(0, [1])], "b.jsonl")
    with pytest.raises(UserError, match=r"b\.jsonl is a dynamo log"):
        read(tmp_path)


def test_rewards_for_tokens_and_for_depth(tmp_path, jsonl):
    lengths = [{"passage_id": block, "token_length": 128 * block} for block in (1, 2, 4)]
    jsonl(lengths, "2_passages.jsonl"), jsonl((ragpulse(*r) for r in REQUESTS), "0_trace.jsonl")
    outcome = retention.replay(retention.read_trace(tmp_path, reward="tokens"))
    assert (outcome.hits, outcome.reward) == (4, (1 + 1 + 2 + 1) / 4)
    assert outcome.block_seconds == (1 + 2 + 1) / 4 * 4 + 4 / 4 * 2.5
    deep = retention.read_trace(jsonl(CLEAN), reward="depth", reward_doubling=1024)
    assert retention.replay(deep).reward == 1 + (1 + 1.5 + 2)


def test_labels_stay_text_in_csv(tmp_path, command):
    with (tmp_path / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("time_s", "ids", "tenant"), *((t, "1", "=1+1\x1b[2J") for t in range(9))]
        )
    output = tmp_path / "frontier.csv"
    command.text(
        "frontier", f"--trace={tmp_path}/log.csv", "--grouping=label", f"--output={output}"
    )
    assert "tenant =1+1\\x1b[2J" in next(csv.reader(output.read_text().splitlines()))


LONG = [
    mooncake(n // 3, [2**63 + n % 2, 10 + n % 2][: n % 3]) | {"tenant": ["é", "b", None][n % 3]}
    for n in range(900)
]


@pytest.fixture
def batches(monkeypatch):
    """Makes stretches short, and records which of them the fast reader took."""
    monkeypatch.setattr(containers, "_STRETCH_CHARACTERS", 2000)
    monkeypatch.setattr(containers, "_STRETCH_ROWS", 50)
    taken, parse = [], bulk.parse
    monkeypatch.setattr(bulk, "parse", lambda *given: taken.append(parse(*given)) or taken[-1])
    return taken


@pytest.mark.parametrize("container", ["jsonl", "parquet"])
def test_the_fast_reader_matches_the_slow_one(jsonl, tmp_path, monkeypatch, batches, container):
    path = jsonl([*LONG[:500], "", *LONG[500:]])
    if container == "parquet":
        table = {key: [row[key] for row in LONG] for key in LONG[0]}
        table["hash_ids"] = pyarrow.array(table["hash_ids"], pyarrow.list_(pyarrow.uint64()))
        pyarrow.parquet.write_table(pyarrow.table(table), path)
    fast = retention.read_trace(path, time_unit="ms")
    assert sum(map(bool, batches)) > 10
    monkeypatch.setattr(bulk, "parse", lambda *_: None)
    slow = retention.read_trace(path, time_unit="ms")
    assert (requests_of(fast), fast.keys.tolist()) == (requests_of(slow), slow.keys.tolist())
    (codes, values), theirs = fast.labels["tenant"], slow.labels["tenant"]
    assert (codes.tolist(), values) == (theirs.codes.tolist(), theirs.values)


@pytest.mark.parametrize("line", [*BAD_LINES, json.dumps(mooncake(0, [10]))])
def test_the_fast_reader_lets_no_bad_line_through(jsonl, batches, line):
    with pytest.raises(UserError, match="line 701: "):
        read(jsonl([*LONG[:700], line, *LONG[700:]]))
    assert any(batches)


@pytest.mark.parametrize("container", ["jsonl", "parquet"])
def test_a_column_that_first_appears_late_counts_as_if_it_were_early(
    tmp_path, jsonl, batches, container
):
    rows = [row(time, [1]) for time in range(800)]
    rows += [row(800 + n, [1], model="ab"[n % 2], team="t", block_size=8) for n in range(4)]
    paths = [jsonl(rows)]
    if container == "parquet":
        paths = [tmp_path / "1.parquet", tmp_path / "2.parquet"]
        for path, part in zip(paths, (rows[:300], rows[300:]), strict=True):
            table = {key: [request.get(key) for request in part] for key in part[-1]}
            pyarrow.parquet.write_table(pyarrow.table(table), path)
    with pytest.raises(UserError, match="mixed models"):
        read(paths)
    assert any(batches)
    trace = retention.read_trace(paths, mixed_models=True, label="Team")
    assert [blocks for _, blocks in requests_of(trace)[799:]] == [[0], [1], [2], [1], [2]]
    assert (trace.labels["team"].codes.sum(), trace.source.block_size) == (4, 8)
    assert len(read(paths, where="model=b")) == 2
    with pytest.raises(UserError, match=r"--label names teem, but .* team"):
        read(paths, label="teem")


def test_a_late_block_size_must_agree_and_a_late_length_is_named(jsonl):
    early = [row(time, [1]) for time in range(300)]
    with pytest.raises(UserError, match="line 301: the log has mixed block sizes"):
        read(jsonl([*early, row(300, [1], chunk_size=32)]), block_size=16)
    with pytest.warns(UserNotice, match="line 301: prompt_tokens is not used"):
        read(jsonl([*early, row(300, [1], prompt_tokens=5)]))


@pytest.mark.parametrize("null", ["None", "<NA>", "#N/A", "null", "[7, nan]", "7 NULL"])
def test_a_missing_value_is_no_block(tmp_path, jsonl, null):
    (tmp_path / "log.csv").write_text(f'time_s,ids\n0,7\n1,"{null}"\n')
    for path in (tmp_path / "log.csv", jsonl([row(0, [7]), row(1, [7, "NaN"])])):
        with pytest.raises(UserError, match="stands for a missing value"):
            read(path)


@pytest.mark.parametrize("ids", ["array([1, 2], dtype=uint64)", "[np.int64(1), np.int64(2)]"])
def test_numpy_s_words_are_no_blocks(tmp_path, ids):
    (tmp_path / "log.csv").write_text(f'time_s,ids\n0,"{ids}"\n1,1 2\n')
    assert [blocks for _, blocks in read(tmp_path / "log.csv")] == [[0, 1], [0, 1]]


def session(*inner, start=10, scope="local"):
    agent = {"t": start, "type": "subagent", "requests": [{"t": t, "hash_ids": [1]} for t in inner]}
    return {"hash_id_scope": scope, "requests": [{"t": 0, "hash_ids": [1]}, agent]}


@pytest.mark.parametrize(
    ("sessions", "seconds"),
    [
        ([session(10, 14)], [10, 14]),
        ([session(0, 14)], [10, 24]),
        ([session(0), session(10, 11)], [10, 10, 11]),
        ([session(12), session(3)], [13, 22]),  # The second shows how the first is to be read.
        ([session(12), session(10)], [10, 12]),
    ],
)
def test_weka_s_subagents_on_either_clock(jsonl, sessions, seconds):
    assert [time / 10**6 for time, _ in read(jsonl(sessions), session_gap=0) if time] == seconds


@given(st.lists(st.sampled_from(["global", "local", None]), min_size=1, max_size=6))
def test_each_weka_session_has_its_own_scope(tmp_path_factory, scopes):
    path = tmp_path_factory.mktemp("weka") / "log.jsonl"
    path.write_text("\n".join(json.dumps(session(scope=scope)) for scope in scopes))
    private = sum(scope != "global" for scope in scopes)
    assert len(retention.read_trace(path).keys) == private + ("global" in scopes)


def test_logged_shapes_are_said_to_be_one_rank_s(jsonl):
    path = jsonl(ROWS["lmcache"](*request) for request in REQUESTS)
    assert "one rank's" in "".join(retention.read_trace(path).source.notes)
    assert not retention.read_trace(path, block_bytes=8).source.notes


def test_python_callers_may_give_arrays_generators_and_text(jsonl):
    ways = (np.array, iter, tuple, lambda ids: " ".join(map(str, ids)))
    for way in ways:
        requests = ((np.float32(time), way(ids)) for time, ids in REQUESTS)
        trace = retention.make_trace(requests, labels={"a": iter("wxyz")}, block_size=np.int8(4))
        assert (requests_of(trace), type(trace.source.block_size)) == (EXPECTED, int)
    hashes = [retention.hash_tokens(way(range(9)), np.int8(20) // 5) for way in ways[:3]]
    assert hashes == [retention.hash_tokens([*range(8)], 4)] * 3
    assert read(iter([jsonl(CLEAN)]), block_size=np.int64(512)) == EXPECTED


@pytest.mark.parametrize(
    "call",
    [
        lambda: retention.make_trace([1, 2]),
        lambda: retention.make_trace([(0, 5)]),
        lambda: retention.make_trace([(0, [1.5])]),
        lambda: retention.make_trace([(0, [1]), (1, [1])], labels={"tenant": "ab"}),
        lambda: retention.make_trace([(0, [1])], blocksize=4),
        lambda: retention.hash_tokens("text", 2),
        lambda: retention.hash_tokens([1], 0),
        lambda: retention.synthetic_trace(seconds=-1),
        lambda: retention.read_trace(None),
        lambda: retention.read_trace("log.jsonl", unit="s"),
    ],
)
def test_a_python_caller_s_mistake_is_a_user_error(call):
    with pytest.raises(UserError):
        call()


def test_each_character_of_a_word_is_a_block():
    trace = retention.make_trace([(0, "XYZ"), (1, "X"), (2, "X, Y")])
    assert [blocks for _, blocks in requests_of(trace)] == [[0, 1, 2], [0], [0, 1]]
    retainer = retention.Retainer(retention.optimize(trace, split="none").profile)
    assert len(retainer.timeouts("XY")) == 2
    for word in ("17", "deadbeef01"):
        with pytest.warns(UserNotice, match="Put a single id in a list"):
            assert len(retainer.timeouts(word)) == len(word)


def lcp(version=1):
    """REQUESTS as PrefixSim stores them, in order of completion and with partial last blocks."""
    magic = 0x6C63_7000_0000_0001
    stat = struct.pack("<11q32s32s", 1, len(REQUESTS), 0, 0, 0, 0, 0, 0, 0, 16, 2, b"chat", b"tool")
    data = struct.pack("<QQ8000s168xQ", magic, version, stat, magic)
    for time, ids in (REQUESTS[1], REQUESTS[0], *REQUESTS[2:]):
        own = [*ids, 100 + len(ids)]
        facts = len(own), 16 * len(ids) + 5, 9 if ids else -1, 0, len(ids) % 2
        data += struct.pack("<5q3I4i", int(time * 1e6), 5 * 10**6, 0, 0, -1, 0, 0, *facts)
        data += b"".join(struct.pack("<Qq", block, -1) for block in own)
    return data


def test_prefixsims_traces(tmp_path):
    (tmp_path / "chat.lcp.zst").write_bytes(zstandard.compress(lcp()))
    trace = retention.read_trace(tmp_path)
    assert (trace.source.format, trace.source.block_size) == ("prefixsim", 16)
    assert requests_of(trace) == EXPECTED and trace.labels["type"].values == ("chat", "tool")
    assert trace.tokens("output_tokens").tolist() == [9, 9, 9, -1]
    bad = {
        lcp()[:-1]: "cut short",
        lcp()[:99]: "cut short",
        lcp() * 2: "damaged",
        lcp(2): "version",
    }
    for data, message in bad.items():
        (tmp_path / "bad.lcp").write_bytes(data)
        with pytest.raises(UserError, match=rf"bad\.lcp.*{message}"):
            retention.read_trace(tmp_path / "bad.lcp")
