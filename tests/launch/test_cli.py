"""What both commands do around any verb, tried on a verb that misbehaves as it is told."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launch.terminal import printable

HOSTILE = "a\x1b]0;title\x07\x9b2J\rb\x08"
VERB = f'''
"""Runs some code."""
import dataclasses, gc, os, signal, time, warnings
from launch import console
from specjax.io.errors import UserError, UserNotice
from specjax.io.options import option

text = {HOSTILE!r}

@dataclasses.dataclass(frozen=True)
class Options:
    code: str = option("", "What to run.")

def run(options):
    exec(options.code, globals())
'''
MAIN = """
import signal, sys
from launch import cli
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(cli.main("specjax", "verbs", ["do"], None))
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "verbs").mkdir()
    (tmp_path / "verbs" / "do.py").write_text(VERB)
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "TERM": "xterm"}

    def run(code, **streams):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        command = [sys.executable, "-c", MAIN, "do", f"--code={code}"]
        return subprocess.run(command, cwd=tmp_path, env=variables, timeout=120, **streams)

    return run


EVERY_WAY = """
print(text, end="", flush=True)
console.print_table([text], [[text]], title=text)
with console.progress() as report:
    report(text, 1, 2)
    console.note(text)
    warnings.warn(text, UserNotice)
raise UserError(text)
"""


def test_no_control_character_reaches_a_terminal_or_a_pipe(run):
    piped = run(EVERY_WAY, stderr=subprocess.STDOUT).stdout.decode()
    assert piped.count(printable(HOSTILE)) == 7 and piped.replace("\n", "").isprintable()
    screen, device = pty.openpty()
    run(EVERY_WAY, stdout=device, stderr=device)
    os.close(device)
    shown = os.read(screen, 2**16).decode()
    os.close(screen)
    assert shown.count("a\\x1b]0;title") >= 8  # The bar too.
    assert not any(raw in shown for raw in ("\x1b]", "\x07", "\x9b", "\rb", "\x08"))


@given(st.text(st.characters(max_codepoint=0x2030)), st.booleans())
def test_json_keeps_its_meaning(text, ensure_ascii):
    assert (
        json.loads(printable(json.dumps(text + "\x7f", ensure_ascii=ensure_ascii))) == text + "\x7f"
    )


def test_ordinary_text_is_left_alone():
    text = "def f():\r\n\treturn 'é 👩‍💻 می‌خواهم'\n"
    assert printable(text) == text


SEND = "os.kill(os.getpid(), signal.SIGINT); time.sleep(9)"


@pytest.mark.parametrize(
    "code",
    ["import swallows", f"def once(*_):\n gc.callbacks.clear(); {SEND}\ngc.callbacks.append(once)"],
    ids=["in an import", "in the garbage collector"],
)
def test_ctrl_c_is_never_swallowed(run, tmp_path, code):
    swallows = f"import os, signal, time\ntry: {SEND}\nexcept BaseException: pass"
    (tmp_path / "swallows.py").write_text(swallows)
    done = run(f"{code}\ngc.collect(); time.sleep(9); print('went on')")
    assert (done.returncode, done.stdout, done.stderr) == (130, b"", b"\nspecjax: interrupted\n")


def test_a_closed_a_broken_and_a_full_stdout(run):
    code = "print('a'); console.print_table(['b'], [['c']]); console.note('d')"
    closed = run(code, preexec_fn=lambda: os.close(1))
    assert (closed.returncode, closed.stderr) == (0, b"d\n")
    silenced = run(code, preexec_fn=lambda: os.close(2))
    assert (silenced.returncode, b"d" in silenced.stdout) == (0, False)
    reader, writer = os.pipe()
    os.close(reader)
    broken = run(code, stdout=writer)
    os.close(writer)
    assert broken.returncode == 141 and b"Error" not in broken.stderr
    if Path("/dev/full").exists():
        with Path("/dev/full").open("w") as device:
            full = run(code, stdout=device)
        assert full.returncode == 1 and full.stderr.endswith(b"No space left on device\n")


@pytest.mark.parametrize(
    "code", ["bytes(2**60)", "import jax; jax.numpy.zeros((2**25, 2**25)).block_until_ready()"]
)
def test_out_of_memory_is_a_message(run, code):
    done = run(code)
    assert done.returncode == 1 and b"Traceback" not in done.stderr
    assert b"error: out of memory" in done.stderr


def test_help_loads_no_heavy_library():
    """An import rule cannot say this, since it also counts the imports inside functions."""
    code = """
import sys
from launch import retention_verbs, specjax_verbs
for command in (retention_verbs, specjax_verbs):
    for verb in command.VERBS:
        assert command.main([verb, "--help"]) == 0
heavy = {"jax", "cvxpy", "numba", "transformers", "matplotlib", "pyarrow", "pydantic", "scipy"}
sys.exit(" ".join(heavy & sys.modules.keys()) or 0)
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
