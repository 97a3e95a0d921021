import concurrent.futures
import threading

import pytest

from specjax.study import cells, revisions
from specjax.study.cells import Cell, CellStore


def graph(ran, rate=1, work=lambda label: None):
    def cell(label, settings, *needs):
        def compute(home):
            work(label)
            ran.append(label)
            return {"label": label}

        return Cell("kind", label, settings, needs, compute)

    data = cell("data", {})
    one, two = cell("one", {"rate": rate}, data), cell("two", {"rate": 0}, data)
    return [cell("after one", {}, one), cell("after two", {}, two)]


def test_only_what_a_setting_reaches_is_computed_again(tmp_path):
    first, again, changed = [], [], []
    for ran, rate in ((first, 1), (again, 1), (changed, 2)):
        assert not CellStore(tmp_path).run(graph(ran, rate), ["kind"], print)
    assert first == ["data", "one", "after one", "two", "after two"]
    assert (again, changed) == ([], ["one", "after one"])


def test_a_failed_cell_stops_only_what_needs_it_and_is_tried_again(tmp_path):
    ran = []
    failures = CellStore(tmp_path).run(graph(ran, work=lambda x: 1 / (x != "one")), ["kind"], print)
    assert [*failures.values()] == ["ZeroDivisionError('division by zero')"]
    assert not CellStore(tmp_path).run(graph(ran), ["kind"], print)
    assert ran == ["data", "two", "after two", "one", "after one"]


def test_jobs_share_the_cells_and_each_waits_for_all(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "_POLL_SECONDS", 0.01)
    ran, both = [], threading.Barrier(2, timeout=30)

    def job(_):
        own = graph(ran, work=lambda label: label in ("one", "two") and both.wait())
        return not CellStore(tmp_path).run(own, ["kind"], print) and all(
            map(CellStore(tmp_path).is_done, own)
        )

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert all(pool.map(job, range(2)))
    assert sorted(ran) == ["after one", "after two", "data", "one", "two"]


def chain(ran):
    def cell(kind, *needs):
        return Cell(kind, kind, {}, needs, lambda home: ran.append(kind) or {})

    made = cell("train")
    return [made, cell("replay", made)]


@pytest.fixture
def run_with(tmp_path, monkeypatch):
    """What a run by the code `revision` computes, and what it finds stale."""

    def run(revision, refreshed=()):
        monkeypatch.setattr(cells, "revision", lambda kind: revision)
        store, ran = CellStore(tmp_path, ["replay"], refreshed), []
        own = chain(ran)
        assert not store.run(own, ["train", "replay"], print)
        return ran, [cell.kind for cell in own if store.is_stale(cell)]

    return run


def test_other_code_measures_again_and_keeps_what_was_made(run_with, tmp_path):
    assert run_with("a") == (["train", "replay"], [])
    stored = {path: path.read_bytes() for path in tmp_path.rglob("cell.json")}
    assert run_with("b") == (["replay"], ["train"])
    assert run_with("b") == ([], ["train"])
    # New weights are new inputs, so the replay that this code made of the old ones is not used.
    assert run_with("b", ["train"]) == (["train", "replay"], [])
    assert run_with("b") == ([], [])
    assert stored == {path: path.read_bytes() for path in stored}


def test_the_first_releases_cells_are_used_and_named_until_refreshed(run_with, tmp_path):
    for cell in chain([]):
        cells.FORMAT.write(tmp_path / "cells" / cell.name / "cell.json", {"result": {}})
    assert run_with("a") == ([], ["train", "replay"])
    assert run_with("a", ["replay"]) == (["replay"], ["train"])
    assert run_with("b") == (["replay"], ["train"])


def test_training_that_other_code_began_is_resumed(tmp_path):
    made, _ = chain([])
    (begun := tmp_path / "cells" / made.name).mkdir(parents=True)
    assert CellStore(tmp_path).home(made) == begun


def test_a_revision_follows_the_source_that_computes_the_cell(tmp_path):
    for name in ("ops/kernels/a.h", "ops/b.py", "plan/c.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text("1")
    seen = [revisions.source_digest(tmp_path, ("ops",))]
    for name in ("plan/c.py", "ops/b.py", "ops/kernels/a.h"):
        (tmp_path / name).write_text("2")
        seen.append(revisions.source_digest(tmp_path, ("ops",)))
    assert seen[0] == seen[1] and len(set(seen)) == 3
    parts = {part for own in (*revisions._PARTS.values(), revisions._TIMING) for part in own}
    assert all((revisions._PACKAGE / part).exists() for part in parts)
