"""Damages sound files at random. A reader must take each, or refuse it with a `UserError`.

python -m tests.fuzz CASES [SEED]    # CASES for each reader. test_fuzz.py runs the first few.
"""

import copy
import functools
import json
import random
import shutil
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import retention
import specjax
from launch import flags
from specjax.data.corpus import load_corpus
from specjax.data.prompts import read_prompts
from specjax.drafters.settings import Training
from specjax.formats.stored import StoredDrafter
from specjax.perf.timing_files import read_timings
from specjax.target.card import open_card
from tests.data.test_prompts import FORMS
from tests.io.test_packing import PACKINGS, lines, tarred
from tests.retention.test_reading import REQUESTS, ROWS, SAVED

TESTS = Path(__file__).parent
STORED = TESTS / "formats" / "version_1"
ODD_VALUES = [None, True, -1, 0, 0.5, 2**63, 10**400, 1e308, float("nan"), "", "x", "1", "\ud800"]
ODD_VALUES += [[], [[]], [None], [1, "a"], {}, {"role": 1}, {"a": {}}]
ODD_BYTES = [*(bytes([byte]) for byte in b'\0\n\r\t",;[]{}-.e9\\\xff\xc3'), b"1e999", b"9" * 5000]


def _damaged_value(value, rng):
    """One value somewhere in it is replaced or removed."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    value = copy.copy(value)
    key = rng.choice([*value] if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = _damaged_value(value[key], rng)
    return value


def damaged(content, rng):
    if rng.random() < 0.7:
        for parts in ([content], content.splitlines()):
            try:
                values = [*map(json.loads, parts)]
            except ValueError:
                continue
            index = rng.randrange(len(values))
            values[index] = _damaged_value(values[index], rng)
            return "".join(json.dumps(value) + "\n" for value in values).encode()
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(content) + 1)
        end = start + rng.choice([0, 1, 4, len(content)])
        content = content[:start] + rng.choice([b"", *ODD_BYTES]) + content[end:]
    return content


@functools.cache
def _target():
    return specjax.load_target(STORED / "target", kernels=False)


def _stored(*paths):
    return {path: (STORED / path).read_bytes() for path in paths}


def _lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


CALL = {"type": "function", "function": {"name": "f", "arguments": "{}"}}
CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning": "r"},
    {"role": "tool", "content": "b"},
]
PROMPTS = {
    "calls.jsonl": _lines([{"messages": CHAT, "tools": [CALL], "response": {"choices": [{}]}}]),
    "ids.jsonl": _lines([{"input_ids": [1, 2], "labels": [-100, 2]}, {"prompt": [1], "task": "t"}]),
}
TURN = {"t": 1, "hash_ids": [1]}
SUBAGENT = {"t": 1, "type": "subagent", "requests": [TURN]}
LOGS = {f"{name}.jsonl": _lines(row(*r) for r in REQUESTS) for name, row in ROWS.items()} | {
    "log.csv": b"time_s,block_ids,tenant\n0.5,1 2,a\n2,1 3,b\n",
    "weka.json": _lines([{"block_size": 64, "requests": [TURN, SUBAGENT]}]),
}
PACKED = {f"log.{suffix}": pack(lines(1, 2)) for suffix, pack in PACKINGS.items()} | {
    "log.tar": tarred({"a.jsonl": lines(1)})[:2048],
    "columns.json": _lines([{"time_s": [0, 1], "ids": [[1], [2]], "prompt": ["a", "b"]}]),
    "split.json": _lines([{"columns": ["time_s", "ids", "prompt"], "data": [[0, [1], "a"]]}]),
}
STEPS = b"drafter,budget,concurrency,round_ms\nnone,1,1,10.2\nmine,8,1,13\n"
TIMINGS = json.loads((STORED / "study" / "results.json").read_text())["timings"]
# Each reader, and the files to damage for it. One in a folder is given its sound neighbours.
READERS = {
    "prompts": (lambda path: read_prompts(str(path)), FORMS | PROMPTS | PACKED),
    "logs": (retention.read_trace, LOGS | SAVED | PACKED),
    "timings": (
        lambda path: read_timings(str(path)),
        {"steps.csv": STEPS, "timings.json": _lines([TIMINGS])},
    ),
    "profile": (
        lambda path: retention.Profile.load(path).named,
        {"profile.json": (TESTS / "retention" / "fixtures" / "profile_v1.json").read_bytes()},
    ),
    "flags": (
        lambda path: flags.parse(Training, [f"--flagfile={path}"]),
        {"run.flags": b"# Short\n--recipe=dflash\n--taps=1,2\n--learning_rate=0.1\n--nolookup\n"},
    ),
    "target": (
        lambda path: open_card(path.parent),
        _stored("target/config.json") | {"target/generation_config.json": b'{"eos_token_id": [1]}'},
    ),
    "drafter": (
        lambda path: StoredDrafter(str(path.parent), _target()).build(),
        _stored("dspark/config.json", "eagle3/config.json", "dspark/model.safetensors"),
    ),
    "corpus": (
        lambda path: load_corpus(path.parent).check_target(_target()),
        _stored("corpus/corpus.json", "corpus/answers-000000.safetensors"),
    ),
}


def crashes(reader, cases, folder, seed=0):
    """For each place in the code that raised anything else, the first file and its traceback."""
    (read, files), found = READERS[reader], {}
    for case in range(cases):
        rng = random.Random(f"{seed} {case}")
        name = rng.choice([*files])
        path = folder / name
        if "/" in name:
            shutil.rmtree(path.parent, ignore_errors=True)
            shutil.copytree((STORED / name).parent, path.parent)
        path.write_bytes(content := damaged(files[name], rng))
        try:
            with warnings.catch_warnings(action="ignore"):
                read(path)
        except specjax.UserError:
            pass
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1][:2]
            found.setdefault(place, f"{name} {content[:600]!r}\n{traceback.format_exc(-2)}")
    return [*found.values()]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        count, *seed = map(int, sys.argv[1:])
        reports = [text for name in READERS for text in crashes(name, count, Path(home), *seed)]
    print(*reports, f"{len(reports)} crashes in {count * len(READERS)} files.", sep="\n")
    sys.exit(bool(reports))
