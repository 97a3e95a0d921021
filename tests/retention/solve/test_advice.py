"""The advice is true of the operator's pool, budget and prices."""

import dataclasses
import html

import pytest

import retention


def said(result):
    return " ".join(result.advice())


def regulars_and_strangers(until=3000):
    """Ten regulars return every 50 s, and a stranger comes each second."""
    requests = [(time, [-1 - time // 5 % 10]) for time in range(0, until, 5)]
    requests += [(time + 0.5, [time]) for time in range(until)]
    tenants = ["regular" if ids[0] < 0 else "stranger" for _, ids in requests]
    return retention.make_trace(requests, labels={"tenant": tenants}, block_size=1000)


def test_a_capacity_reaches_the_fit():
    """At the default price every block is kept for a minute, which floods a pool of 20."""
    trace = regulars_and_strangers()
    priced = retention.optimize(trace, capacity=20, price=0.001, grouping="global", warm=True)
    assert (priced.recommendation, priced.capped.hits) == ("lru", 0)
    assert "not to the pool" in said(priced)
    fitted = retention.optimize(trace, capacity=20, warm=True)
    assert (fitted.recommendation, fitted.capped.hits) == ("timeouts", 240)
    assert fitted.advice()[0].endswith("in the pool of 20 blocks.")


@pytest.mark.parametrize("capacity", [1, 500, 5000])
def test_a_pool_is_not_left_empty_at_the_cost_of_hits(traffic, capacity):
    fitted = retention.optimize(traffic, capacity=capacity, split="none", grouping="history")
    priced = retention.optimize(
        traffic, capacity=capacity, split="none", grouping="history", price=0.01
    )
    assert fitted.capped.hits >= max(fitted.pool.outcome.hits, priced.capped.hits)
    assert fitted.certificate.optimal


def test_a_gain_inside_its_interval_is_no_gain():
    """The regulars stop early in the test window, so few of its stretches show a gain."""
    trace = regulars_and_strangers()
    keep = (trace.times < 1900 * 10**6) | (trace.labels["tenant"].codes == 1)
    requests = [(t / 1e6, [b]) for t, b in zip(trace.times[keep], trace.blocks[keep], strict=True)]
    tenants = trace.labels["tenant"].codes[keep].astype(str).tolist()
    trace = retention.make_trace(requests, labels={"tenant": tenants})
    result = retention.optimize(trace, capacity=20, grouping="label", warm=True)
    assert result.capped.hits > result.pool.outcome.hits
    assert result.gain_over_lru.low <= 0
    assert result.recommendation == "lru" and "no clear gain" in result.advice()[0]


def test_memory_is_sized_from_a_running_cache():
    """A new block each second, kept for 600 s: 600 blocks, but 200 in 400 s from cold."""
    requests = [(t, [t]) for t in range(1001)] + [(t + 500, [t]) for t in range(10)]
    result = retention.optimize(
        retention.make_trace(requests), price=0, grouping="global", refit=True
    )
    assert (result.timeouts, round(result.windows["test"].mean_blocks, -1)) == ([600], 200)
    assert result.running.mean_blocks == pytest.approx(600, abs=10)
    assert "Size memory for a running cache: it holds 6" in said(result)


def test_a_goal_that_later_traffic_breaks_is_named():
    calm = [(t + pause, [t]) for t in range(0, 600, 2) for pause in (0, 9)]
    rush = [(t / 4, [-t]) for t in range(2400, 4001)]
    trace = retention.make_trace(calm + rush)
    over = retention.optimize(trace, mean_blocks=12, grouping="global")
    assert "The budget of 12 blocks is overrun" in said(over)
    assert f"test window holds {over.windows['test'].mean_blocks:.3g} blocks" in said(over)
    assert "goal of 40.0% is missed" in said(retention.optimize(trace, hit_rate=0.4))
    steady = retention.optimize(retention.make_trace(calm), mean_blocks=12, grouping="global")
    assert "overrun" not in said(steady)


def test_costs_are_in_the_operators_money():
    trace = regulars_and_strangers()
    trace = dataclasses.replace(trace, source=dataclasses.replace(trace.source, block_bytes=2**29))
    result = retention.optimize(
        trace, memory_cost=0.1, prefill_cost=2, capacity=20, grouping="label", warm=True
    )
    costs, prefill = result.costs(), 3600 * 1000 * 2e-6  # Of one block a second, for an hour.
    assert costs["no_cache"].total == pytest.approx(1.2 * prefill, rel=0.01)
    assert costs["lru_in_pool"].total == pytest.approx(10 * 0.1 + 1.2 * prefill, rel=0.01)
    assert costs["timeouts_in_pool"].total == pytest.approx(10 * 0.1 + prefill, rel=0.01)
    assert costs["timeouts"].total == pytest.approx(5 * 0.1 + prefill, rel=0.01)


def test_the_top_of_the_page_is_about_the_pool_and_names_what_it_rests_on(command, jsonl, tmp_path):
    turns = [{"t": t, "type": "n", "model": "m", "in": 128, "hash_ids": [1, 2]} for t in range(40)]
    log = jsonl({"id": name, "block_size": 64, "requests": turns} for name in "abc")
    flags = ["--block_bytes=1073741824", "--capacity_gib=3", "--memory_cost=1", "--prefill_cost=9"]
    page = tmp_path / "page.html"
    found = command.json("report", f"--trace={log}", f"--output={page}", *flags)
    top, rest = html.unescape(page.read_text()).split("</header>")
    assert "in the pool of 3 GiB" in found["advice"][0] and "start times are invented" in top
    assert f"<b>{found['eviction']['hit_rate']:.1%}</b>" in top
    assert f"LRU alone {found['lru']['capacity']['hit_rate']:.1%}" in top and "two figures" in top
    assert "An hour costs" in top and "Cost of an hour" in rest
