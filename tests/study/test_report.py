"""The page of a stored study, which has more drafters and tasks than a test can train."""

import json
from pathlib import Path

import pytest

from launch.specjax_verbs import main
from specjax import UserError
from specjax.plan.study_results import open_study
from tests.browser import look_at

STORED = Path(__file__).with_name("seven_recipes.json.gz")


def test_no_table_is_cut_off_and_no_heading_promises_what_its_column_lacks(tmp_path):
    assert main(["report", f"--study={STORED}", f"--output={tmp_path}"]) == 0
    seen = look_at(
        tmp_path / "report.html",
        """hidden: (this.width = 1200,
          all('.scroll').map(x => x.scrollWidth - x.clientWidth)),
        promised: all('th').filter(x => x.textContent.includes('95%')).map(head =>
          [...head.closest('table').rows].some(row =>
            row.cells[head.cellIndex].textContent.includes(' to '))),""",
    )
    assert len(seen["hidden"]) > 15 and max(seen["hidden"]) == 0
    assert seen["cut_from_first_screen"] == 0
    assert seen["folded_heights"][0] < 1200 and seen["folded_heights"][1] < 2000
    assert seen["promised"] and all(seen["promised"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda study: study["acceptance"][0].pop("demand"),
            r"lacks the key acceptance\[0\].demand",
        ),
        (lambda study: study["drafters"].clear(), "acceptance has ngram, which drafters lacks"),
        (lambda study: study["timings"]["steps"][0].update(round_ms=-1), "round_ms is -1"),
    ],
)
def test_damaged_results_are_refused_by_key(tmp_path, damage, message):
    study = json.loads(
        (Path(__file__).parents[1] / "formats/version_1/study/results.json").read_text()
    )
    damage(study)
    (tmp_path / "results.json").write_text(json.dumps(study))
    with pytest.raises(UserError, match=message):
        open_study(str(tmp_path))
