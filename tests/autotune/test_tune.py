"""`tune`. Which drafter is faster is given here, so that no test depends on a clock."""

import dataclasses
import html
import json
import shlex
import shutil
import types
from pathlib import Path

import pytest

import specjax
from benchmarks.gguf_target import write_target as write_gguf
from launch import flags
from launch.specjax_verbs import main, serve
from specjax.autotune import handover, run
from specjax.autotune.choice import NEW, PREVIOUS, choose
from specjax.autotune.workspace import FORMAT, Manifest
from tests import tiny
from tests.browser import look_at
from tests.perf.rows import row

HOSTILE = "<img src=x> {{ 7*7 }}"
LAPS = [1.0, 1.1, 0.9, 1.05, 0.95]


def laps(speedup):
    return [speedup * lap for lap in LAPS]


@pytest.mark.parametrize(
    ("speeds", "chosen"),
    [
        ({"ngram": laps(1.3), NEW: laps(1.8)}, NEW),
        ({"ngram": laps(1.3), NEW: laps(1.32)[::-1]}, "ngram"),
        ({"ngram": laps(0.9), NEW: laps(1.01)}, "none"),
        ({"ngram": laps(1.3), PREVIOUS: laps(1.8), NEW: laps(1.83)[::-1]}, PREVIOUS),
        ({"ngram": laps(1.3), PREVIOUS: laps(1.8), NEW: laps(1.83)}, NEW),  # The pairing shows it.
        ({"ngram": laps(1.6), PREVIOUS: laps(1.2), NEW: laps(1.4)}, "ngram"),
    ],
)
def test_only_a_clearly_faster_drafter_takes_anothers_place(speeds, chosen):
    pooled = [row(name, own) for name, own in speeds.items()]
    assert choose(types.SimpleNamespace(pooled=pooled, results=[])).drafter == chosen


def write_log(path, count, start=0):
    rows = ({"prompt": f"Order {n}?", "task": HOSTILE} for n in range(start, start + count))
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def give_speeds(monkeypatch, speeds):
    """The comparison runs, and its rows then get these speed-ups."""
    compare = run._compare

    def given(own):
        new = row(own.drafter, laps(({"suffix": 1.2} | speeds)[own.drafter]))
        names = ("speedup", "speedup_interval", "tokens_per_second", "laps")
        return dataclasses.replace(own, **{name: getattr(new, name) for name in names})

    def compared(*arguments):
        found = compare(*arguments)
        assert all(own.same_as_plain == own.prompts for own in found.pooled)
        results, pooled = [*map(given, found.results)], [*map(given, found.pooled)]
        return dataclasses.replace(found, results=results, pooled=pooled)

    monkeypatch.setattr(run, "_compare", compared)


@pytest.fixture(scope="module")
def command(target_folder, tmp_path_factory):
    log = write_log(tmp_path_factory.mktemp("log") / "log.jsonl", 64)
    return ["tune", f"--target={target_folder}", f"--prompts={log}", "--max_new_tokens=12"]


@pytest.fixture(scope="module")
def tuned(command, tmp_path_factory):
    """It is stopped in training, and resumed."""
    folder, train = tmp_path_factory.mktemp("tuned") / HOSTILE, run.Learner.train

    def stop(task, done, total):
        if (task, done) == ("Training", 30):
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as monkeypatch:
        give_speeds(monkeypatch, {"ngram": 1.3, NEW: 2})
        with monkeypatch.context() as stopping:
            stopping.setattr(
                run.Learner,
                "train",
                lambda own, end: train(dataclasses.replace(own, progress=stop), end),
            )
            assert main([*command, f"--output={folder}"]) == 130
        monkeypatch.delattr(run.Learner, "pilot")
        assert main([*command, f"--output={folder}", "--price_per_hour=2"]) == 0
    return folder


def result(capsys, *arguments):
    capsys.readouterr()
    assert main([*arguments, "--json"]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_it_ends_in_a_drafter_and_the_command_that_serves_it(tuned, command, target, capsys):
    found = result(capsys, *command, f"--output={tuned}", "--price_per_hour=2")
    assert (found["drafter"], found["is_new"]) == (str(tuned / "drafter"), True)
    assert found["speedup"] == pytest.approx(2, rel=0.01)
    assert found["training"]["answers"] + found["evaluation"]["pooled"][0]["prompts"] == 64
    assert found["training"]["acceptance_length"] > 1.2
    assert found["command"][:2] == ["specjax", "serve"]
    flags.parse(serve.Options, found["command"][2:])
    answers = (
        specjax.generate(target, own, "Order 99?", max_new_tokens=12)
        for own in (None, found["drafter"])
    )
    assert len({tuple(own.token_ids) for own in answers}) == 1
    assert not [*tuned.glob("attempts/*/pilot"), *tuned.glob("attempts/*/corpus/features")]

    seen = look_at(tuned / "report.html", "top: all('header')[0].textContent,")
    assert seen["first_screen"]["1200"] < 800 and seen["first_screen"]["400"] < 1300
    assert seen["cut_from_first_screen"] == 0
    gain = f"{found['speedup']:.2f}×"
    assert seen["top"].count(gain) == 2 and shlex.join(found["command"]) in html.unescape(
        seen["top"]
    )
    assert all(words in seen["top"] for words in ("TTFT", "TPOT", "pay back", "cores of"))


@pytest.mark.slow
@pytest.mark.parametrize(("speedup", "is_replaced"), [(1.9, False), (2.5, True)])
def test_a_newer_log_adapts_the_drafter_and_replaces_it_only_if_that_is_faster(
    tuned, command, tmp_path, capsys, monkeypatch, speedup, is_replaced
):
    folder, weights = shutil.copytree(tuned, tmp_path / "copy"), "drafter/model.safetensors"
    give_speeds(monkeypatch, {"ngram": 1.3, PREVIOUS: 2, NEW: speedup})
    newer = f"--prompts={write_log(tmp_path / 'newer.jsonl', 64, start=100)}"
    found = result(capsys, *command, newer, f"--output={folder}")
    assert found["training"]["init"] == str(folder / "attempts/1/drafter")
    assert (found["drafter"], found["is_new"]) == (str(folder / "drafter"), is_replaced)
    served = folder / "attempts" / ("2" if is_replaced else "1") / weights
    assert (folder / weights).read_bytes() == served.read_bytes()


@pytest.mark.parametrize("name", ["none", "ngram", "suffix"])
def test_the_command_serves_the_drafter_as_it_was_measured(target, name):
    measured, workload = specjax.load_drafter(name, target), types.SimpleNamespace(concurrency=1)
    options = flags.parse(serve.Options, handover.our_command(target, name, measured, workload)[2:])
    assert (options.server.suffix and measured.looks_up) == measured.remembers


@pytest.mark.slow
def test_for_an_engine_it_exports_or_hands_over_the_free_option(
    command, tmp_path, capsys, monkeypatch
):
    for name, speedup in (("export", 2), ("ngram", 1.1)):
        with monkeypatch.context() as patch:
            give_speeds(patch, {"ngram": 1.3, NEW: speedup})
            found = result(capsys, *command, "--engine=vllm", f"--output={tmp_path / name}")
        assert found["command"][:2] == ["vllm", "serve"]
        config = json.loads(found["command"][-1])
        if name == "ngram":
            assert config["method"] == found["drafter"] == "ngram"
        else:
            assert (Path(config["model"]) / "model.safetensors").exists()


@pytest.mark.slow
def test_a_gguf_target_that_is_given_later_is_in_the_command(
    command, tmp_path, capsys, monkeypatch
):
    give_speeds(monkeypatch, {"ngram": 1.3, NEW: 1.1})
    deeper = tiny.write_target(tmp_path / "deeper", num_hidden_layers=8)  # merlin reads three.
    flags = [*command, f"--target={deeper}", "--engine=llama_cpp", f"--output={tmp_path / 'out'}"]
    file = str(write_gguf(deeper, tmp_path / "target.gguf"))
    assert file not in result(capsys, *flags)["command"]
    assert file in result(capsys, *flags, f"--gguf_target={file}")["command"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--limit=20"], "is too small to tell whether training pays"),
        (["--minutes=0.1"], "--minutes=0.1 is too short to train in"),
        (["--concurrency=8"], "too busy for any drafter to pay"),
        (["--engine=vllm", "--drafters=ngram+tree"], "must be a trained drafter as it is"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(
    command, tmp_path, capsys, more, message
):
    assert main([*command, *more, f"--output={tmp_path / 'out'}"]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_refusal_leaves_a_folder_that_was_there(command, tmp_path):
    assert main([*command, "--limit=20", f"--output={tmp_path}"]) == 1
    assert tmp_path.is_dir()


def test_a_file_is_no_output_folder(command, tmp_path, capsys):
    (tmp_path / "out").write_text("mine")
    assert main([*command, f"--output={tmp_path / 'out'}"]) == 1
    assert "is not a folder" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["report.html", "tune.json", "drafter/notes.txt"])
def test_a_file_of_the_users_is_never_overwritten(command, tmp_path, capsys, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert main([*command, f"--output={tmp_path}"]) == 1
    assert name.partition("/")[0] in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine"


def test_the_first_stored_format_opens():
    manifest = FORMAT.load(Path(__file__).with_name("tune_version_1.json"), Manifest)
    (attempt,) = manifest.attempts
    assert manifest.serving == 0 and attempt.is_trained and attempt.result.speedup > 1
