"""What a log of block ids says beside its ids, and what lies beside the log."""

import gzip
import json

import pytest

import retention
from launch.retention_verbs import main
from retention.traces.ids import block_keys
from specjax.io.errors import UserError, UserNotice

pytestmark = pytest.mark.filterwarnings("error::specjax.io.errors.UserNotice")


def write(path, extras):
    rows = ({"time_s": n, "ids": [7, 8], **extra} for n, extra in enumerate(extras))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


PLAIN = [{}] * 300  # Enough for Arrow to be offered what follows.


@pytest.mark.parametrize("ids", ["prefix", "content"])
def test_a_salt_is_a_scope(tmp_path, ids):
    salts = [{"cache_salt": salt} for salt in ("a", None, "b", "a")]
    trace = retention.read_trace(write(tmp_path / "log", PLAIN + salts), ids=ids)
    keys = [block_keys([7, 8], content=ids == "content", scope=scope) for scope in ("", "a", "b")]
    assert sorted(trace.keys.tolist()) == sorted(key for own in keys for key in own)


def test_rejected_requests_are_left_out(tmp_path):
    rows = [{"status_code": 200, "error": None}, {"status_code": 429}, {"error": "timeout"}]
    with pytest.warns(UserNotice, match="left out: 2"):
        assert len(retention.read_trace(write(tmp_path / "log", PLAIN + rows)).times) == 301


@pytest.mark.parametrize(
    ("label", "extras"),
    [
        ("meta.team", [{"meta": {"team": "red"}}] * 3),
        ("team", [{}] * 300 + [{"team": "red"}]),  # Past the rows from which the format is told.
    ],
)
def test_groups_follow_the_label_that_is_named(tmp_path, command, label, extras):
    path = write(tmp_path / "log.jsonl", ({"model": "llama", **extra} for extra in extras))
    flags = f"--trace={path}", f"--label={label}", "--grouping=label", "--split=none"
    assert f"{label} red" in command.json("optimize", *flags)["groups"]


def test_a_label_may_be_nested(tmp_path):
    path = write(tmp_path / "log", [*PLAIN, {"meta": {"team": "x"}}, {"meta": '{"team": "y"}'}])
    codes, values = retention.read_trace(path, label="meta.team").labels["meta.team"]
    assert [values[code] for code in codes[-3:]] == ["(none)", "x", "y"]
    assert len(retention.read_trace(path, where="meta.team=y").times) == 1
    path.write_text('{"time_s": 0, "input_ids": [1]}')
    with pytest.raises(UserError, match=r"columns are input_ids, time_s\."):
        retention.read_trace(path, label="meta.team")


def test_a_compressed_copy_counts_once_and_a_namesake_counts(tmp_path):
    log, packed = write(tmp_path / "log.jsonl", [{}] * 2), tmp_path / "log.jsonl.gz"
    packed.write_bytes(gzip.compress(log.read_bytes()))
    for rows, requests in [(1, 2), (2, 2), (3, 3)]:
        write(log, [{}] * rows)
        with pytest.warns(UserNotice, match="holds all of it"):
            assert len(retention.read_trace(tmp_path).times) == requests
    write(log, [{"ids": [9]}])
    assert len(retention.read_trace(tmp_path).times) == 3


def test_our_own_documents_are_no_logs(tmp_path):
    write(tmp_path / "log.jsonl", [{}] * 2)
    (tmp_path / "profile.json").write_text('{\n "format": "retention profile",\n "version": 1}')
    assert [len(retention.read_trace(p).times) for p in (tmp_path, tmp_path / "*")] == [2, 2]


def test_a_csv_needs_no_final_newline(tmp_path):
    (path := tmp_path / "log.csv").write_text("time_s,ids\n0,7 8\n1,7 9")
    assert len(retention.read_trace(path).keys) == 3


def test_a_flagfile_is_not_written_and_help_lists_no_presets(tmp_path, capsys):
    (path := tmp_path / "my.flags").write_text("# Mine\n")
    assert main(["optimize", f"--flagfile={path}", f"--output={path}"]) == 1
    assert main(["inspect", "--help"]) == 0
    out, error = capsys.readouterr()
    assert "--flagfile reads" in error and "preset" not in out and path.read_text() == "# Mine\n"
