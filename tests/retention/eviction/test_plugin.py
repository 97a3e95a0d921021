"""What the plug-ins share, with no engine: the archive, the log, and failing safely."""

import dataclasses
import json
import logging
import os
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import retention
from retention.eviction.lookup_log import LookupLog
from retention.eviction.plugin import EndedRequest, Plugin, Pool
from specjax.io.errors import UserNotice
from tests.retention.solve.test_pool import agents

PROFILE = Path(__file__).parents[1] / "fixtures" / "profile_v2_pool.json"
LOGGER = logging.getLogger("engine.retention")

START = """
import logging, sys
from retention_plugin import sglang, vllm
from retention_plugin.plugin import EndedRequest, Plugin, Pool
logging.basicConfig(level="INFO", format="%(message)s", stream=sys.stdout)
plugin = Plugin("vllm")
"""


@pytest.fixture
def in_bare_python(tmp_path):
    """Runs a program with the exported archive, and with no site-packages at all."""

    def run(program, profile=None, **variables):
        profile = profile or retention.Profile.load(PROFILE)
        export = retention.export(profile, "vllm", plugin=tmp_path / "plugin.zip")
        export.plugin.save()
        command = [sys.executable, "-S", "-c", START + program]
        environment = os.environ | export.settings["environment"] | variables
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_the_archive_logs_and_ranks_as_the_replay_does(in_bare_python, jsonl, tmp_path):
    rows = sorted(agents(), key=lambda row: row["time_s"])
    found = retention.optimize_pool(retention.read_trace(jsonl(rows)), capacity=10)
    said = in_bare_python(
        """
import json, time
plugin.start(Pool(16, 10, ["m"]))
for row in map(json.loads, open("log.jsonl")):
    while plugin._log._lines.full():
        time.sleep(0.01)
    ended = EndedRequest(row["block_ids"], 17, 0, 7, row["finish_reason"])
    plugin.record(ended, round(1e6 * (1_780_000_000 + row["time_s"])))
plugin.close()
""",
        found.profile,
    )
    log = retention.read_trace(tmp_path / "lookups")
    assert (log.source.format, len(log.times)) == ("plugin", len(rows))
    stubborn = dataclasses.replace(found.table, reserve=10**6)
    ours = retention.replay(log, dataclasses.replace(found.profile, eviction=stubborn))
    assert f"in shadow the table hit {ours.hit_rate:.2%}" in said.splitlines()[-1]
    again = retention.optimize_pool(log, capacity=10)
    assert again.logged_token_hit_rate == 0 and "engine itself found 0.0%" in " ".join(
        again.advice()
    )


@pytest.mark.parametrize(
    ("pool", "variables", "message"),
    [
        ("32, 10, ['m']", {}, "refused. The profile was made for blocks of 16 tokens, not 32"),
        ("16, 10, ['n']", {}, "refused. The profile was made for the model m, not n"),
        ("16, 10, ['m'], 'Why.'", {}, "in shadow alone. Why."),
        ("16, 10, ['m']", {"RETENTION_SHADOW": "1"}, "evicts by LRU"),
        ("16, 10, ['m']", {"RETENTION_SHADOW": "yes"}, "RETENTION_SHADOW should be 1 or 0"),
        ("16, 10, ['m']", {"RETENTION_LOG_MIB": "0"}, "RETENTION_LOG_MIB should be a whole"),
    ],
)
def test_the_engine_is_left_on_lru_and_told_why(in_bare_python, pool, variables, message):
    program = f"plugin.attempt(plugin.start, Pool({pool})); assert not plugin.evicts"
    assert message in in_bare_python(program, **variables)


def test_a_full_disk_stops_the_log_alone_and_leaves_whole_lines(in_bare_python, tmp_path):
    said = in_bare_python("""
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
plugin.start(Pool(16, 10, ["m"]))
for time in range(50):
    plugin.attempt(plugin.record, EndedRequest([time], 17, 0, 7, "stop"), time)
plugin.close()
assert plugin.evicts
""")
    kept = len(retention.read_trace(tmp_path / "lookups").times)
    assert said.count("the log has stopped") == 1 and 0 < kept < 50
    assert f"the log lacks {50 - kept} requests" in said


def test_a_fault_is_logged_once_and_the_engines_call_goes_on(caplog):
    class Engine:
        def allocate(self, count):
            return count

    plugin, engine, calls = Plugin("vllm"), Engine(), []
    plugin.start(Pool(16, 10, ["m"]))
    plugin.before(engine, "allocate", lambda count: calls.append(1 / count))
    assert [engine.allocate(count) for count in (1, 0, 0, 1)] == [1, 0, 0, 1]
    assert calls == [1] and caplog.text.count("stopped, and the engine is on LRU") == 1
    assert plugin.record(EndedRequest([1], 17, 0, 1, "stop"), 0) == []


def test_another_version_of_the_engine_is_refused_unless_asked_for(monkeypatch):
    Plugin("vllm").require_version("0.32.1+cpu")
    with pytest.raises(ValueError, match=r"this is 0\.320\.0"):
        Plugin("vllm").require_version("0.320.0")
    monkeypatch.setenv("RETENTION_ANY_VERSION", "1")
    Plugin("vllm").require_version("0.320.0")


def test_the_log_keeps_its_newest_rows_within_its_limit_across_restarts(tmp_path):
    (tmp_path / "notes.jsonl").write_text("The operator's own.")
    for start in (0, 500):
        log = LookupLog(tmp_path, 3200, LOGGER)
        for number in range(start, start + 500):
            log.write({"n": number})
        log.close()
    lines = "".join(part.read_text() for part in sorted(tmp_path.glob("lookups-*"))).splitlines(
        True
    )
    assert 2800 < sum(map(len, lines)) <= 3200 + len(lines[0])
    assert [json.loads(line)["n"] for line in lines] == list(range(1000 - len(lines), 1000))
    assert (tmp_path / "notes.jsonl").exists()


def test_a_stalled_disk_holds_up_no_request_and_fills_no_memory(tmp_path, monkeypatch):
    moving = threading.Event()
    monkeypatch.setattr(LookupLog, "_make_room", lambda _: moving.wait())
    log = LookupLog(tmp_path, 2**20, LOGGER)
    for number in range(3000):
        log.write({"n": number})
    moving.set()
    log.close()
    written = sum(part.read_text().count("\n") for part in tmp_path.iterdir())
    assert written + log.dropped == 3000 and written <= 1025


def test_export_prints_a_command_and_replays_the_profile(command, jsonl, tmp_path):
    saved, archive = tmp_path / "pool.json", tmp_path / "a b.zip"
    log = f"--trace={jsonl(agents())}"
    found = command.json("pool", log, "--capacity=10", f"--output={saved}")
    flags = ["export", "--engine=vllm", f"--plugin={archive}"]
    assert shlex.split(command.text(*flags).splitlines()[0]) == [
        *(f"PYTHONPATH={archive}", "RETENTION_LOG=lookups", "vllm", "serve", "MODEL"),
        *("--enable-prefix-caching", "--scheduler-cls=retention_plugin.vllm.scheduler"),
    ]
    export = command.json(*flags, f"--profile={saved}", log)
    assert export["promised"]["hit_rate"] == found["hit_rate"]
    assert "--block-size=16" in export["settings"]["arguments"]
    assert "RETENTION_SHADOW" not in export["settings"]["environment"]
    no_gain = command.json(*flags, f"--profile={saved}", log, "--capacity=5000")
    assert no_gain["settings"]["environment"]["RETENTION_SHADOW"] == "1"
    assert "in shadow" in no_gain["advice"]


def test_what_export_refuses_or_warns_of(command, tmp_path):
    retention.Profile.single(5).save(tmp_path / "timeouts.json")
    flags = [f"--profile={tmp_path / 'timeouts.json'}", f"--plugin={tmp_path / 'plugin.zip'}"]
    assert "retention pool --output" in command.error("export", "--engine=sglang", *flags)
    assert "needs a --profile" in command.error("export", "--engine=mooncake")
    overwriting = [
        f"--profile={tmp_path / 'timeouts.json'}",
        f"--plugin={tmp_path / 'timeouts.json'}",
    ]
    assert "would overwrite" in command.error("export", "--engine=vllm", *overwriting)
    assert not (tmp_path / "plugin.zip").exists()
    profile = retention.Profile.load(PROFILE)
    table = dataclasses.replace(profile.eviction, label_effects={"tenant": {"a": (1,) * 5}})
    with pytest.warns(UserNotice, match="cannot see tenant"):
        retention.export(dataclasses.replace(profile, eviction=table), "vllm")
