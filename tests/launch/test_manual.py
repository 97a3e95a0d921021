"""The commands of the README and the manual, as they are written."""

import importlib
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import retention
from launch import flags, retention_verbs, specjax_verbs
from specjax.study.contenders import parse_contenders
from specjax.study.settings import StudyOptions

ROOT = Path(__file__).parents[2]
PAGES = sorted(ROOT.glob("docs/**/*.md"))
PROGRAMS = {"specjax": specjax_verbs, "retention": retention_verbs}


def shell_lines(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    return "".join(blocks).replace("\\\n", "").splitlines()


def commands(*pages):
    lines = (shlex.split(line, comments=True) for page in pages for line in shell_lines(page))
    return [words for words in lines if words and words[0] in PROGRAMS]


def run(commands):
    for program, *arguments in commands:
        assert PROGRAMS[program].main(arguments) == 0, arguments


def test_every_command_has_only_flags_that_exist(monkeypatch):
    monkeypatch.chdir(ROOT)
    found = commands("README.md", "specjax/bundled/README.md", *PAGES)
    for program, verb, *arguments in found:
        module = importlib.import_module(f"{PROGRAMS[program].__name__}.{verb}")
        flags.parse(module.Options, arguments)
    shown = {(program, verb) for program, verb, *_ in found}
    assert shown == {(name, verb) for name, own in PROGRAMS.items() for verb in own.VERBS}


def test_every_preset_of_a_study_names_valid_contenders():
    presets = sorted(ROOT.glob("launch/presets/study_*.flags"))
    assert presets
    for preset in presets:
        own = flags.parse(StudyOptions, [f"--flagfile={preset.stem}", "--output=unused"])
        assert parse_contenders(own.recipes, own.drafters, own.study, own.training)


def test_every_link_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *PAGES, ROOT / "tests" / "README.md"):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            linked = page.parent / file if file else page
            assert linked.exists(), f"{page.name}: {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", linked.read_text("utf-8").lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, f"{page.name}: {file}#{anchor}"


def test_every_page_is_in_the_readmes_table():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page for page in PAGES if f"]({page.relative_to(ROOT)})" not in readme] == []


def test_the_figures_in_the_pages_are_the_stored_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    figures = importlib.import_module("figures")
    texts = [page.read_text("utf-8") for page in figures.pages()]
    assert sum(text.count("<!-- figures:") for text in texts) > 20
    for text in texts:
        assert figures.rewritten(text, figures.BLOCKS) == text


def test_the_tests_that_guard_against_known_faults_exist():
    rows = re.findall(r"`(\S+\.py)::(\w+)`", (ROOT / "tests" / "README.md").read_text("utf-8"))
    assert len(rows) >= 25
    for file, name in rows:
        assert f"def {name}(" in (ROOT / "tests" / file).read_text("utf-8")


@pytest.mark.slow
def test_specjax_from_prompts_to_an_export(tmp_path, monkeypatch, target_folder):
    monkeypatch.chdir(tmp_path)
    Path("MODEL").symlink_to(target_folder)
    for name, count in (("train", 4), ("test", 1)):
        rows = (json.dumps({"prompt": f"{name} {n}"}) for n in range(count))
        Path(f"{name}.jsonl").write_text("\n".join(rows))
    own = commands("docs/guides/tune.md", "docs/study.md", "docs/engines.md")
    verbs = {"data", "train", "eval", "generate", "study", "export"}
    ours = (words for words in own if words[0] == "specjax" and words[1] in verbs)
    quick = [words for words in ours if "--target=MODEL" in words or words[1] == "export"]
    run(quick)
    assert {words[1] for words in quick} == verbs
    assert Path("runs/served/model.safetensors").exists()


@pytest.mark.slow
def test_retention_from_a_log_to_an_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("log.jsonl", "next_week.jsonl")):
        trace = retention.synthetic_trace(seed=seed)
        rows = (
            {"time_us": time, "block_size": 16, "block_ids": trace.blocks[low:high].tolist()}
            for time, low, high in zip(
                trace.times.tolist(), trace.offsets, trace.offsets[1:], strict=False
            )
        )
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    topics = ("", "_logs", "_policy", "_pool", "_tiers", "_deployment")
    pages = (f"docs/retention{topic}.md" for topic in topics)
    Path("lookups").mkdir()
    shutil.copy("log.jsonl", "lookups")
    run(commands("docs/guides/retention.md", *pages))
    assert {"report.html", "frontier.png", "ranges.json"} < {f.name for f in Path().iterdir()}


def test_retentions_python_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for page in ("docs/retention_pool.md", "docs/retention.md", "docs/retention_deployment.md"):
        for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S):
            exec(example, names)
    assert max(names["capped"].timeouts) == 60
    assert names["victim"] is names["claims"][3]
    assert names["timeouts"] == [names["result"].timeouts[0]] * 3
    assert names["ranges"][0]["duration_ms"] == 1000 * names["result"].timeouts[1]
