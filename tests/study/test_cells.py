import concurrent.futures
import threading

from specjax.study import cells
from specjax.study.cells import Cell, Store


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
        assert not Store(tmp_path).run(graph(ran, rate), ["kind"], print)
    assert first == ["data", "one", "after one", "two", "after two"]
    assert (again, changed) == ([], ["one", "after one"])


def test_a_failed_cell_stops_only_what_needs_it_and_is_tried_again(tmp_path):
    ran = []
    failures = Store(tmp_path).run(graph(ran, work=lambda x: 1 / (x != "one")), ["kind"], print)
    assert [*failures.values()] == ["ZeroDivisionError('division by zero')"]
    assert not Store(tmp_path).run(graph(ran), ["kind"], print)
    assert ran == ["data", "two", "after two", "one", "after one"]


def test_jobs_share_the_cells_and_each_waits_for_all(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "_POLL_SECONDS", 0.01)
    ran, both = [], threading.Barrier(2, timeout=30)

    def job(_):
        own = graph(ran, work=lambda label: label in ("one", "two") and both.wait())
        return not Store(tmp_path).run(own, ["kind"], print) and all(
            map(Store(tmp_path).is_done, own)
        )

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert all(pool.map(job, range(2)))
    assert sorted(ran) == ["after one", "after two", "data", "one", "two"]
