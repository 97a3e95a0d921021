"""`specjax study` and `specjax report`, as a user runs them."""

import contextlib
import csv
import io
import itertools
import json
import shutil
import types
from pathlib import Path

import pytest
import safetensors.numpy

from launch import console
from launch.specjax_verbs import main
from specjax.plan.planning import make_plan
from specjax.plan.study_results import open_study
from specjax.study import cells, worker
from specjax.study.run import run_study
from tests import tiny
from tests.browser import look_at

HOSTILE = "=<img src=x onerror=alert(1)> $x^$ {{ 7*7 }}"
SECTIONS = [
    "recommendation",
    "cost",
    "stages",
    "load",
    "entropy",
    "answer",
    "acceptance",
    "conditions",
]
UNTIMED = "--only=corpus,train,drafter,record,replay"


def run(*arguments):
    """The exit status, the JSON that was printed, and the rest."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([*arguments, "--json"])
    return status, json.loads(out.getvalue() or "null"), err.getvalue()


def computed(err):
    return [line.partition(":")[0] for line in err.splitlines() if line.partition(":")[0].isalpha()]


@pytest.fixture(scope="module")
def flags(tmp_path_factory, target_folder):
    home = tmp_path_factory.mktemp("study")
    tests = [{"prompt": f"{HOSTILE} {n}", "task": (HOSTILE, "plain")[n % 2]} for n in range(8)]
    tests.append({"prompt": "long " * 90, "task": "plain"})
    training = [f"Question {n}" for n in range(10)] + [f"{HOSTILE.upper()} 0."]
    for name, rows in (("test", tests), ("train", training)):
        (home / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return [
        "study", f"--target={target_folder}", f"--prompts={home / 'test.jsonl'}",
        f"--train_prompts={home / 'train.jsonl'}", "--train_new_tokens=20", "--max_new_tokens=20",
        "--drafters=ngram", f"--recipes=dflash:seeds=0/1:label=_{HOSTILE}", "--steps=3",
        "--budgets=4", "--temperatures=0/0,1|0", "--concurrency=2",
        "--live=ngram", "--live_prompts=1", "--mlp_width=24",
    ]  # fmt: skip


@pytest.fixture(scope="module")
def finished(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    status, results, err = run(*flags, f"--output={folder}")
    assert status == 0, err
    return folder, results


@pytest.fixture
def again(finished, flags, tmp_path):
    shutil.copytree(finished[0], tmp_path / "copy")
    return lambda *more: run(*flags, f"--output={tmp_path / 'copy'}", *more)


def test_from_prompts_to_results(finished):
    folder, results = finished
    assert results["corpus"] == {"answers": 10, "skipped": 0, "overlapping": 1}
    (skipped,) = results["tasks"]["plain"]["skipped"]
    assert "Prompt 5 of plain has" in skipped and not results["unfinished"]
    names = ("ngram", f"_{HOSTILE}")
    keys = [(r["temperatures"], r["task"], r["drafter"]) for r in results["acceptance"]]
    assert keys == list(itertools.product(("0|0", "1|0"), ("all", HOSTILE, "plain"), names))
    assert results["acceptance"][1]["against"]["ngram"]["differs"]
    trained = results["drafters"][names[1]]
    assert (trained["seeds"], trained["conditions"]["updates"]) == (2, 3)
    assert trained["conditions"]["inner width"] == 24
    assert 0 < trained["parameters"] < trained["training_flops"]
    plain, lookup = results["live"]
    assert lookup["same_as_plain"] == 2 and plain["predicted_tokens_per_second"] > 0
    with (folder / "results.csv").open() as file:
        assert [row["task"] for row in csv.DictReader(file)][2] == f"'{HOSTILE}"


def test_the_page_in_a_browser(finished, tmp_path):
    folder, results = finished
    status, plan, _ = run("report", f"--study={folder}", f"--output={tmp_path}", "--figures")
    assert status == 0 and len(list(tmp_path.glob("*.png"))) == 4
    seen = look_at(
        tmp_path / "report.html",
        """heading: all('h1')[0].textContent, texts: all('.text').map(x => x.textContent),
        legends: all('#cost svg text').map(x => x.textContent),
        stages: all('#stages td').map(x => x.textContent),""",
    )
    assert (seen["sections"], seen["heading"]) == (SECTIONS, plan["advice"][0])
    assert len(seen["charts"]) == 4 and min(seen["charts"]) > 100
    assert seen["texts"][0].startswith(HOSTILE) and any("$x^$" in x for x in seen["legends"])
    recipe, reported, released, retrained = seen["stages"][4:]
    assert (recipe, reported[:4], released) == ("dflash", "4.24", "not measured")
    assert retrained.startswith(f"{results['acceptance'][1]['acceptance_length']:.2f}")


def test_a_study_that_keeps_being_interrupted_ends_with_the_same_results(
    finished, flags, tmp_path, monkeypatch
):
    stops = [("Answering", 5), ("Training", 2), ("Recording", 3)]

    def report(task, done, total):
        if stops and stops[0] == (task, done):
            stops.pop(0)
            raise KeyboardInterrupt

    monkeypatch.setattr(console, "progress", lambda: contextlib.nullcontext(report))
    statuses, results, _ = zip(
        *(run(*flags, UNTIMED, f"--output={tmp_path}") for _ in range(4)), strict=True
    )
    assert statuses == (130, 130, 130, 0)
    assert results[-1]["acceptance"] == finished[1]["acceptance"]
    assert results[-1]["plan"] is None


def test_only_what_changed_is_computed(again, finished):
    _, results, err = again("--recipes=dflash:seeds=0/1:label=renamed")
    assert not computed(err) and results["live"] == finished[1]["live"]
    assert again("--dry_run")[1]["total"]["hours"] == 0
    _, results, err = again("--temperatures=0/0", "--limit=3", UNTIMED)
    assert computed(err) == ["record"] * 2 + ["replay"] * 6


def test_new_code_replays_again_and_names_the_weights_that_it_keeps(again, finished, monkeypatch):
    monkeypatch.setattr(cells, "revision", lambda kind: "changed")
    _, results, err = again("--temperatures=0/0", UNTIMED)
    assert {*computed(err)} == {"drafter", "replay"} and "train of _" in err
    assert {cell["kind"] for cell in results["stale"]} == {"corpus", "train", "record", "profile"}
    assert results["acceptance"] == finished[1]["acceptance"][:6]


def test_from_python_a_study_is_a_record_that_a_plan_takes(finished, flags, target, tmp_path):
    keywords = dict(flag.removeprefix("--").split("=", 1) for flag in flags[1:])
    folder = shutil.copytree(finished[0], tmp_path / "copy")
    results = run_study(**keywords | {"target": target, "budgets": 4}, output=folder)
    assert results.acceptance == open_study(str(folder)).acceptance
    assert results.to_json()["acceptance"] == finished[1]["acceptance"] and not results.stale
    assert make_plan(study=results) == results.plan == make_plan(study=folder)


def test_a_users_own_files_in_the_folder_are_spared(flags, finished, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    for command in (flags, ["report", f"--study={finished[0]}"]):
        status, _, err = run(*command, f"--output={tmp_path}")
        assert status == 1 and "holds results.csv" in err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_ready_corpus_loses_its_overlap_too(again, flags, finished, tmp_path):
    prompts = flags[3].replace("train_", "")
    run("data", flags[1], prompts, "--max_new_tokens=20", f"--output={tmp_path / 'corpus'}")
    _, results, _ = again("--train_prompts=", f"--data={tmp_path / 'corpus'}", UNTIMED)
    assert results["corpus"] == finished[1]["corpus"]
    assert results["acceptance"] == finished[1]["acceptance"]


def test_a_sweep_keeps_the_best_rate_and_a_failed_drafter_stops_no_other(again, tmp_path):
    (tmp_path / "empty").mkdir()
    rates = "--learning_rates=1e30,0.003"
    status, results, err = again(
        f"--drafters={tmp_path / 'empty'},ngram", rates, "--recipes=dflash", UNTIMED
    )
    assert status == 1 and "1 cells failed" in err and "it has no config.json" in err
    assert [*results["drafters"]] == ["ngram", "dflash"]
    assert results["drafters"]["dflash"]["learning_rate"] == 0.003


@pytest.mark.parametrize("rates", ["0.003", "1e30,0.003"])
def test_every_seed_trains_at_the_chosen_rate(again, monkeypatch, rates):
    asked = {}

    def train(target, corpus, home, training, *_, **__):
        asked[training.seed] = rate = training.learning_rate
        return types.SimpleNamespace(acceptance_length=1 + (rate == 0.003), settings=training)

    monkeypatch.setattr(worker, "train", train)
    again("--recipes=dflash:seeds=0/1", f"--learning_rates={rates}", "--only=train")
    assert asked == {0: 0.003, 1: 0.003}


def test_one_block_and_its_replay_serve_a_smaller_budget(again, finished):
    alone = "--drafters=", "--live=", "--temperatures=0/0", UNTIMED
    _, results, err = again(*alone, "--recipes=dflash", "--budgets=2,4", "--train_budget=4")
    assert not computed(err) and [*results["drafters"]] == ["dflash"]
    source = finished[0] / results["drafters"]["dflash"]["path"]
    _, own, err = again(*alone, f"--recipes=dflash:weights={source}", "--budgets=2")
    assert "replay" in computed(err)
    for key in ("budget", "acceptance_length", "survival", "demand"):
        assert results["acceptance"][0][key] == own["acceptance"][0][key]


def test_a_recipe_is_trained_on_each_number_of_answers(again):
    alone = "--drafters=", "--live=", "--temperatures=0/0", UNTIMED
    _, results, _ = again(*alone, "--recipes=dflash:answers=2/8")
    small, large = "dflash:answers=2", "dflash:answers=8"
    assert [*results["drafters"]] == [small, large]
    row = next(r for r in results["acceptance"] if (r["drafter"], r["task"]) == (small, "all"))
    assert row["against"][large]["differs"] == ["answers"]


def test_a_smaller_model_is_described_by_its_matrices(again, target_folder):
    _, results, _ = again(f"--drafters=ngram,{target_folder}:label=model", "--only=drafter")
    stored = safetensors.numpy.load_file(target_folder / "model.safetensors")
    matrices = (x.size for name, x in stored.items() if x.ndim == 2 and "lm_head" not in name)
    assert results["drafters"]["model"]["parameters"] == sum(matrices)


def test_a_contender_may_differ_between_its_budgets(again, finished):
    source = finished[0] / finished[1]["drafters"][f"_{HOSTILE}"]["path"]
    both = "ngram:label=mine:budgets=2,{}:label=mine:budgets={}"
    _, results, _ = again(f"--drafters={both.format(source, 4)}", "--recipes=", "--live=", UNTIMED)
    assert {n: d["entry"] for n, d in results["drafters"].items()} == {
        "mine@2": "mine",
        "mine@4": "mine",
    }
    status, _, err = again(f"--drafters={both.format(source, 2)}")
    assert status == 1 and "same name and budget" in err


def test_an_export_and_a_warm_start_accept_what_their_source_does(again, finished, tmp_path):
    source = finished[0] / finished[1]["drafters"][f"_{HOSTILE}"]["path"]
    assert (
        run("export", f"--drafter={source}", "--format=vllm", f"--output={tmp_path / 'out'}")[0]
        == 0
    )
    recipes = f"dflash:weights={source},dflash:init={source}:steps=0:label=warm,dcore,eagle3+tree"
    _, results, err = again(
        f"--drafters={tmp_path / 'out'}:label=export,{source}+ngram",
        f"--recipes={recipes}",
        "--engine=vllm",
        "--live=",
        UNTIMED,
    )
    assert err.count("Leaving out") == 3
    stages = {name: own["stage"] for name, own in results["drafters"].items()}
    assert stages == {"export": "released", "dflash": "retrained", "warm": "retrained"}
    assert len({json.dumps(row["demand"]) for row in results["acceptance"][:3]}) == 1
    assert results["acceptance"][2]["against"]["dflash"]["differs"] == ["updates", "start"]


def test_released_layouts_are_measured_on_token_ids(reference_data, tmp_path):
    home = reference_data("reference_checkpoints")
    (tmp_path / "ids.jsonl").write_text(
        "\n".join(json.dumps({"input_ids": [n, 5, 6]}) for n in range(3))
    )
    status, results, err = run(
        "study",
        f"--target={home / 'target'}",
        f"--drafters={home / 'deepspec_dspark'}:label=theirs",
        UNTIMED,
        f"--prompts={tmp_path / 'ids.jsonl'}",
        "--temperatures=0/0",
        "--max_new_tokens=8",
        f"--output={tmp_path}",
    )
    assert status == 0, err
    (row, _), theirs = results["acceptance"], results["drafters"]["theirs"]
    assert (theirs["stage"], theirs["recipe"], theirs["training_flops"]) == (
        "released",
        "dspark",
        None,
    )
    assert row["budget"] == theirs["max_budget"] == 8  # Its run at 16 is that same row.


def test_what_belongs_to_another_target_is_refused(again, finished, tmp_path):
    status, _, err = again(f"--target={tiny.write_target(tmp_path / 'other', seed=1)}")
    assert status == 1 and "holds a study of tiny" in err
    (tmp_path / "t.json").write_text(json.dumps(finished[1]["timings"] | {"target": "other"}))
    err = run("plan", f"--study={finished[0]}", f"--timings={tmp_path / 't.json'}")[2]
    assert "timings are of other, but the study is of tiny" in err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--recipes=dflsh", "Did you mean dflash?"),
        ("--recipes=dflash:los=kl", "In dflash:los=kl: Unknown flag --los"),
        ("--recipes=dflash:steps=many", "In dflash:steps=many: --steps"),
        ("--recipes=eagle3:layers=2", "--layers must be 1"),
        ("--recipes=dflash,dflash", "same name"),
        ("--drafters=ngram:steps=3", "trained already"),
        ("--temperatures=1", "Write TARGET/DRAFT"),
        ("--train_prompts=", "needs --train_prompts or --data"),
        ("--train_budget=3", "beyond --train_budget"),
        ("--live=nobody", "--live has nobody"),
    ],
)
def test_a_mistake_is_named_before_any_work(flags, tmp_path, flag, message):
    status, _, err = run(*flags, flag, f"--output={tmp_path / 'out'}")
    assert status == 1 and message in err and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_papers_experiment_has_a_dry_run(reference_data, tmp_path):
    folder = f"--benchmark_folder={reference_data('benchmarks')}"
    preset = "--flagfile=study_paper_8b"
    _, found, _ = run("study", preset, folder, f"--output={tmp_path / 'out'}", "--dry_run")
    work = {row["kind"]: row for row in found["work"]}
    assert (work["train"]["cells"], work["record"]["cells"]) == (6 * 2 + 1, 2 * 10)
    assert 100 < work["train"]["hours"] / 13 < 400 and not (tmp_path / "out").exists()


def test_a_study_in_the_first_format_is_resumed_and_planned(tmp_path):
    home = Path(__file__).parents[1] / "formats" / "version_1"
    stored = shutil.copytree(home / "study", tmp_path / "study")
    assert run("plan", f"--study={stored}")[1]["break_even"][0]["drafter"] == "ngram"
    _, results, err = run(
        "study", f"--target={home / 'target'}", f"--prompts={stored / 'ids.jsonl'}", UNTIMED,
        f"--flagfile={stored / 'study.flags'}", f"--output={stored}",
    )  # fmt: skip
    before = json.loads((home / "study" / "results.json").read_text())
    assert not computed(err)
    assert results["acceptance"][0]["demand"] == before["acceptance"][0]["demand"]
    assert {"drafter", "record", "replay"} <= {cell["kind"] for cell in results["stale"]}
    assert "replay of ngram at budget 3, 0|0, ids" in err and "--refresh=" in err
    assert keys_of(before) <= keys_of(results) | keys_of({"timings": before["timings"]})


def keys_of(document, path=()):
    if isinstance(document, list):
        return {key for item in document for key in keys_of(item, path)}
    members = document.items() if isinstance(document, dict) else ()
    return {path, *(key for name, value in members for key in keys_of(value, (*path, name)))}
