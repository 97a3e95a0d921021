"""The figures of the stored studies, which have more drafters than a test can train."""

import dataclasses
import itertools
from pathlib import Path

import pytest

from specjax.plan.planning import make_plan
from specjax.plan.study_results import open_study
from specjax.study.plots import Plots

ROOT = Path(__file__).parents[2]
STORED = ["tests/study/seven_recipes.json.gz", "benchmarks/results/recipes_scaling.json.gz"]


@pytest.fixture(scope="module", params=STORED)
def plots(request):
    results = open_study(str(ROOT / request.param))
    return Plots(dataclasses.replace(results, plan=make_plan(study=results)))


def test_each_name_in_the_legend_has_one_curve(plots):
    figure = plots.throughput_against_load()
    curves = [line for line in figure.axes[0].lines if line.get_marker() != "None"]
    assert len(curves) == len(figure.legends[0].texts) >= 9


def test_the_whole_legend_is_inside_the_figure(plots):
    figure = plots.survival_and_context()
    figure.draw_without_rendering()
    assert figure.legends[0].get_window_extent().y0 >= 0


def test_the_labels_of_equal_speed_do_not_overlap(plots):
    figure = plots.acceptance_against_cost()
    figure.draw_without_rendering()
    for panel in figure.axes:
        boxes = [label.get_window_extent() for label in panel.texts]
        assert len(boxes) >= 3
        assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
