"""`eval --report`, in a browser. Its speeds are given, so that no test depends on a clock."""

import dataclasses
import json
import re

import pytest

import specjax
from launch.specjax_verbs import main
from tests.browser import look_at
from tests.perf.rows import row

HOSTILE = "<img src=x> {{ 7*7 }}"


@pytest.fixture(scope="module")
def evaluation(target):
    return specjax.evaluate(target=target, prompts=["One"], drafters=["ngram"], max_new_tokens=4)


@pytest.mark.parametrize(("winner", "pays_back"), [(HOSTILE, True), ("suffix", False)])
def test_the_first_screen_agrees_with_the_tables_and_the_json(
    evaluation, tmp_path, monkeypatch, capsys, winner, pays_back
):
    rows = [row("ngram", [1.2, 1.3, 1.1]), row(winner, [1.9, 2.0, 2.1])]
    given = dataclasses.replace(evaluation, results=rows, pooled=rows, plain=[row("none", [1] * 3)])
    monkeypatch.setattr("specjax.perf.evaluation.evaluate", lambda **_: given)
    page, costs = tmp_path / "page.html", ["--price_per_hour=3.6", "--training_minutes=30"]
    assert main(["eval", f"--report={page}", *costs, "--json"]) == 0
    verdict = json.loads(capsys.readouterr().out)["verdict"]
    seen = look_at(
        page,
        """top: all('header')[0].textContent,
        tiles: all('.tiles b').map(own => own.textContent),
        rows: all('tbody tr').map(own => [...own.cells].map(cell => cell.textContent)),""",
    )
    assert seen["first_screen"]["1200"] < 800 and seen["cut_from_first_screen"] == 0
    assert f"Use {winner}: 2.00×" in seen["top"] and set(re.findall(r"[\d.]+×", seen["top"])) == {
        f"{verdict['speedup']:.2f}×"
    }
    low, high = verdict["speedup_interval"]
    assert f"{low:.2f} to {high:.2f}" in seen["top"]
    assert any(winner in own and f"2.00× ({low:.2f} to {high:.2f})" in own for own in seen["rows"])
    assert [f"{winner}, budget 8", "50 (90)", "5.0 (10.0)"] in seen["rows"]
    # At twice the speed, each minute of serving saves a minute.
    assert verdict["saving"]["payback_hours"] == pytest.approx(0.5 * pays_back, rel=0.01)
    assert seen["tiles"].count("30 min") == 2 * pays_back
