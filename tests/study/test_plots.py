"""The figures of the stored studies, which have more drafters than a test can train."""

import dataclasses
import itertools
from pathlib import Path

import pytest

from specjax.plan.planning import make_plan
from specjax.plan.study_results import open_study
from specjax.study.plots import Plots

RESULTS = Path(__file__).parents[2] / "benchmarks/results"


@pytest.fixture(scope="module", params=["study_135m", "study_360m"])
def plots(request):
    results = open_study(str(RESULTS / f"{request.param}.json.gz"))
    return Plots(dataclasses.replace(results, plan=make_plan(study=results)))


def test_each_name_in_the_legend_has_one_curve(plots):
    figure = plots.throughput_against_load()
    curves = [line for line in figure.axes[0].lines if line.get_marker() != "None"]
    assert len(curves) == len(figure.legends[0].texts) >= 9


def test_the_labels_of_equal_speed_do_not_overlap(plots):
    figure = plots.acceptance_against_cost()
    figure.draw_without_rendering()
    for panel in figure.axes:
        boxes = [label.get_window_extent() for label in panel.texts]
        assert len(boxes) >= 3
        assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
