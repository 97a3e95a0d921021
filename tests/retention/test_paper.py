"""The published tables of arXiv 2610.02766, reproduced by `retention benchmark`."""

import csv
import functools
import hashlib
import http.server
import json
import threading

import pytest

import retention
from launch.retention_verbs import main
from retention import paper
from specjax.io.errors import UserError

KEYS = ("trace", "grouping", "price", "policy", "capacity_blocks", "comparator")
# Hits, peaks and names match exactly, and utilities to 1e-6. The paper summed training storage in
# floating point, and printed the last two rounded.
TOLERANCES = {"train_block_seconds": 1e-4, "hit_fraction": 5e-6, "mean_blocks": 5e-3}


def read(path):
    def value(cell):
        try:
            return float(cell)
        except ValueError:
            return cell

    with path.open(newline="") as file:
        return [{key: value(cell) for key, cell in row.items()} for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def output(reference_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmark")
    traces = reference_data("traces/mooncake")
    assert main(["benchmark", f"--traces={traces}", f"--output={folder}"]) == 0
    return folder


@pytest.fixture(scope="module")
def published(reference_data):
    return json.loads(reference_data("pcr_results/summary.json").read_text())["traces"]


@pytest.mark.parametrize(
    ("table", "rows"),
    [("grid", 160), ("event_age", 20), ("independent", 10), ("contrasts", 20), ("capacity", 9)],
)
def test_every_published_row_is_reproduced(reference_data, output, table, rows):
    theirs = read(reference_data(f"pcr_results/{table}.csv"))
    theirs = [row for row in theirs if row["trace"] != "toolagent"]
    keys = [key for key in KEYS if key in theirs[0]]
    ours = {tuple(row[key] for key in keys): row for row in read(output / f"{table}.csv")}
    assert len(theirs) == rows
    for row in theirs:
        mine = ours[tuple(row[key] for key in keys)]
        for column, expected in row.items():
            if isinstance(expected, float):
                expected = pytest.approx(expected, abs=TOLERANCES.get(column, 1e-6), rel=0)
            assert mine[column] == expected, (column, row)


def test_summary_counts_only_the_cases_that_ran(output, published):
    summary = json.loads((output / "summary.json").read_text())
    assert (summary["cases"], summary["ordered_equal_cases"]) == (80, 80)
    assert summary["missing"] == ["toolagent"]
    assert (output / "hits_against_memory.png").read_bytes().startswith(b"\x89PNG")
    vertices = [(row["trace"], row["grouping"]) for row in read(output / "frontier.csv")]
    for name in ("conversation", "synthetic"):
        facts, change = published[name], summary["one_second_max_test_utility_change"][name]
        assert change == pytest.approx(facts["one_second_max_test_utility_change"], abs=5e-7)
        assert vertices.count((name, "group_depth")) == facts["ordered_group_depth_frontier_points"]


@pytest.mark.parametrize("name", ["conversation", "synthetic"])
@pytest.mark.parametrize("solver", ["mincut", "highs"])
def test_optimize_solves_the_papers_problem(reference_data, published, command, name, solver):
    path = reference_data(f"traces/mooncake/{name}_trace.jsonl")
    flags = ["--grouping=group_depth", "--policy=unrestricted", "--timeouts=exact", "--price=0.003"]
    found = command.json("optimize", f"--trace={path}", f"--solver={solver}", *flags)
    rows = read(reference_data("pcr_results/event_age.csv"))
    (row,) = (row for row in rows if (row["trace"], row["price"]) == (name, 0.003))
    assert found["train"]["utility"] == pytest.approx(row["train_utility"], abs=1e-6, rel=0)
    assert found["test"]["hits"] == row["test_hits"]
    assert found["certificate"]["optimal"]
    facts = published[name]
    assert [found[w]["lookups"] for w in ("train", "validation", "test")] == facts["split_lookups"]
    assert found["groups"][1:65:8] == [f"family {b}, depth 2" for b in facts["top_second_blocks"]]


def test_default_policy_holds_up_on_the_papers_test_windows(reference_data):
    rows = read(reference_data("pcr_results/grid.csv"))
    papers = {
        (row["trace"], row["grouping"], row["price"]): row["test_utility_per_block"]
        for row in rows
        if row["policy"] == "unrestricted"
    }
    leads = {}
    for name in ("conversation", "synthetic"):
        trace = retention.read_trace(reference_data(f"traces/mooncake/{name}_trace.jsonl"))
        for price in (0.0001, 0.0003, 0.001, 0.003, 0.01):
            result = retention.optimize(trace, price=price)
            ours = result.windows["test"].utility_per_lookup(result.price)
            assert ours >= papers[name, "global", price] - 0.005
            leads[name, price] = ours - papers[name, "group_depth", price]
    assert sum(leads.values()) / len(leads) >= 0.010
    assert leads["conversation", 0.001] >= 0.010


def test_traces_are_fetched_by_digest(tmp_path, monkeypatch):
    served, cache = tmp_path / "served", tmp_path / "cache"
    served.mkdir()
    for name in ("conversation", "synthetic"):
        (served / f"{name}_trace.jsonl").write_bytes(b"{}\n")
    monkeypatch.setitem(paper.DIGESTS, "conversation", hashlib.sha256(b"{}\n").hexdigest())
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        origin = f"http://127.0.0.1:{server.server_port}"
        try:
            assert paper.locate("conversation", cache, origin).read_bytes() == b"{}\n"
            with pytest.raises(UserError, match="not the pinned"):
                paper.locate("synthetic", cache, origin)
            with pytest.raises(UserError, match=r"cannot be fetched .*404"):
                paper.locate("toolagent", cache, origin)
        finally:
            server.shutdown()
    assert [path.name for path in cache.iterdir()] == ["conversation_trace.jsonl"]


def test_benchmark_without_traces_names_each(tmp_path, command):
    message = command.error("benchmark", f"--traces={tmp_path}", f"--output={tmp_path}")
    assert all(f"The {name} trace is left out" in message for name in paper.DIGESTS)
