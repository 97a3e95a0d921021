"""The `specjax` command, as a user runs it."""

import json
import subprocess
import sys

import pytest

from launch.specjax_verbs import VERBS, main


@pytest.fixture
def run(capsys, target_folder):
    def call(verb, *flags):
        status = main([verb, f"--target={target_folder}", *flags])
        return status, *capsys.readouterr()

    return call


def test_from_prompts_to_a_speed_table(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": f"Question {n}", "task": "[red]odd" if n % 2 else "even"} for n in range(12)]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "short.flags").write_text(
        "# Shared\n--max_new_tokens=12\n--prompts=prompts.jsonl\n"
    )

    _, out, err = run("data", "--flagfile=short.flags", "--output=corpus", "--json")
    assert json.loads(out)["answers"] == 12 and "GB of hidden states" in err
    _, out, _ = run(
        "train",
        "--data=corpus",
        "--output=mine",
        "--recipe=dcore",
        "--budget=3",
        "--steps=3",
        "--json",
    )
    assert json.loads(out)["step"] == 3

    names = ["none", "mine", "mine+ngram"]
    flags = ["--flagfile=short.flags", f"--drafters={','.join(names)}"]
    _, out, _ = run("eval", *flags, "--concurrency=1,2", "--json", "--output=result.json")
    result = json.loads(out)
    assert result == json.loads((tmp_path / "result.json").read_text())
    cells = [
        (r["concurrency"], r["drafter"], r["budget"], r["prompt_set"]) for r in result["results"]
    ]
    assert cells == [
        (concurrency, name, budget, task)
        for concurrency in (1, 2)
        for name, budget in zip(names, (1, 3, 8), strict=True)
        for task in ("even", "[red]odd")
    ]
    plain = {
        (r["concurrency"], r["prompt_set"]): r for r in result["results"] if r["drafter"] == "none"
    }
    for row in result["results"]:
        base = plain[row["concurrency"], row["prompt_set"]]
        assert row["same_as_plain"] == row["prompts"] == 6
        assert 1 == base["acceptance_length"] <= row["acceptance_length"] <= row["budget"]
        assert row["speedup"] == pytest.approx(row["tokens_per_second"] / base["tokens_per_second"])
    assert "[red]odd" in run("eval", *flags, "--limit=1")[1]

    flags = ["--prompt=Hi", "--max_new_tokens=12"]
    answer = json.loads(run("generate", *flags, "--drafter=none", "--json")[1])
    assert len(answer["token_ids"]) == 12
    assert run("generate", *flags, "--drafter=mine")[1] == answer["text"] + "\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generat"], "Did you mean generate?"),
        (["generate"], "--prompt is required"),
        (["generate", "--prompt=a", "--temprature=1"], "Did you mean --temperature?"),
        (["generate", "--prompt=a", "b"], "Unexpected 'b'"),
        (["generate", "--prompt=a", "--temperature=nan"], "--temperature is nan"),
        (["generate", "--prompt=a", "--max_new_tokens=many"], "--max_new_tokens=many"),
        (["generate", "--prompt=" + "a" * 500], "context of tiny holds 400"),
        (["generate", "--prompt=a", "--drafter=bundled"], "was made for HuggingFaceTB"),
        (["generate", "--flagfile=absent.flags"], "absent.flags"),
        (["eval", "--prompts=absent.jsonl"], "absent.jsonl: no such file"),
        (["data", "--output=x", "--min_confidence=0"], "Unknown flag --min_confidence"),
        (["eval", "--budgets=4,best"], "--budgets has best"),
        (["eval", "--concurrency=1,0"], "--concurrency is 0"),
        (["train", "--data=absent", "--output=x"], "absent is not a corpus"),
        (["train", "--data=absent", "--output=x", "--recipe=dflsh"], "Did you mean dflash?"),
    ],
)
def test_a_mistake_gets_a_message(run, arguments, message):
    status, out, err = run(*arguments)
    assert (status, out) == (1, "")
    assert message in err


def test_a_long_prompt_is_named_by_its_line_before_any_work(run, tmp_path):
    (tmp_path / "p.txt").write_text("\n" + "long " * 100)
    status, _, err = run("data", f"--prompts={tmp_path / 'p.txt'}", f"--output={tmp_path / 'out'}")
    assert status == 1 and "p.txt, line 2: its prompt fills the context of 400" in err
    assert not (tmp_path / "out").exists()


def test_help_lists_flags_without_loading_jax():
    script = (
        "import sys; from launch.specjax_verbs import VERBS, main\n"
        "assert not any(main([verb, '--help']) for verb in VERBS)\n"
        "assert not {'jax', 'numpy', 'cvxpy', 'transformers'} & set(sys.modules)"
    )
    out = subprocess.run(
        [sys.executable, "-c", script], check=True, capture_output=True, text=True
    ).stdout
    assert out.count("Usage: specjax") == out.count("\n  --flagfile\n") == len(VERBS)
    assert "--max_new_tokens  (default: 256)" in out
