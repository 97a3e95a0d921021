"""Tiers against enumeration, against one tier, and in the operator's money."""

import dataclasses
import itertools
import json
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import retention
from retention.quantities import SECOND
from retention.simulate import tiers as replay
from retention.simulate.tiers import Tier
from retention.solve import tier_closure
from retention.solve.problem import Problem
from specjax.io.errors import UserError, UserNotice
from tests.retention import oracle

SMALL = ("depth", "group", "history", "label")  # Three groups each.


@st.composite
def tier_lists(draw, count):
    """Rewards never rise, but prices may."""
    rewards = [Fraction(draw(st.integers(0, 4)), 2) for _ in range(count)]
    return [Tier(draw(oracle.prices), reward) for reward in sorted(rewards, reverse=True)]


def enumerated(case, tiers, seconds, policy):
    """The greatest utility, and the smallest timeouts that have it."""
    parents = (case.grouping.parents if policy == "ordered" else None) or ()
    ladders = itertools.combinations_with_replacement(seconds, len(tiers))
    utilities = {}
    for by_group in itertools.product(ladders, repeat=len(case.grouping)):
        timeouts = tuple(zip(*by_group, strict=True))
        if all(p < 0 or own[g] <= own[p] for own in timeouts for g, p in enumerate(parents)):
            hits, cost, _ = oracle.tiered_replay(case, timeouts)
            accounts = zip(tiers, hits, cost, strict=True)
            utilities[timeouts] = sum(tier.reward * h - tier.price * c for tier, h, c in accounts)
    top = max(utilities.values())
    return top, np.min([own for own in utilities if utilities[own] == top], axis=0).tolist()


def check(case, tiers, policy, grid, seconds):
    problem = Problem(case.trace, case.grouping, grid)
    top, smallest = enumerated(case, tiers, seconds, policy)
    for solver in ("mincut", "highs"):
        found = tier_closure.solve(problem, tiers, policy, solver)
        assert tier_closure.audit(problem, tiers, found).utility == found.utility == top
        assert [[time / SECOND for time in point.timeouts] for point in found.points] == smallest


@settings(max_examples=25)
@given(oracle.cases(SMALL, last=6), tier_lists(2), st.sampled_from(["unrestricted", "ordered"]))
def test_two_tiers_agree_with_enumeration(case, tiers, policy):
    check(case, tiers, policy, np.array([1, 3]) * SECOND, [0, 1, 3])


@settings(max_examples=4)
@given(oracle.cases(SMALL, last=5), tier_lists(3))
def test_three_tiers_agree_with_enumeration(case, tiers):
    check(case, tiers, "unrestricted", np.array([1, 2]) * SECOND, [0, 1, 2])


@settings(max_examples=12)
@given(oracle.cases(("global",), last=6), tier_lists(3))
def test_observed_ages_hold_the_optimum_over_all_times(case, tiers):
    check(case, tiers, "unrestricted", "exact", range(8))


@given(oracle.cases(), st.data())
def test_the_replay_agrees_with_the_slow_one(case, data):
    ladder = st.lists(st.integers(0, 5), min_size=3, max_size=3).map(sorted)
    timeouts = np.array([data.draw(ladder) for _ in range(len(case.grouping))]).T
    found = replay.simulate(case.trace, [Tier(0, 1)] * 3, timeouts * SECOND, case.groups)
    counts = [(own.hits, own.block_seconds, own.peak_blocks) for own in found.by_tier]
    assert counts == list(zip(*oracle.tiered_replay(case, timeouts.tolist()), strict=True))


def test_a_fast_hit_may_follow_a_slow_one():
    """B is worth the fast tier and A, before it, only the slow one. B still earns in full."""
    requests = [(0, ["A", "B"]), (2, ["A", "B"]), (9, ["C"]), (19, ["D"]), (29, ["E"])]
    result = retention.optimize_tiers(
        retention.make_trace(requests, horizon=39),
        prices="0.1,0.01",
        rewards="1,0.5",
        grouping="depth",
        grid=[2],
        split="none",
    )
    assert [tier[:2] for tier in result.timeouts] == [[0, 2], [2, 2]]
    assert result.windows["train"].utility == Fraction("1.5") - Fraction("0.4") - Fraction("0.1")


@pytest.mark.parametrize(
    "flags", [{}, {"grouping": "group_depth", "timeouts": "exact"}, {"margin": 0.5, "warm": True}]
)
def test_one_tier_equals_optimize(traffic, flags):
    alone = retention.optimize(traffic, price=0.003, **flags).to_json()
    tiers = retention.optimize_tiers(traffic, prices=[0.003], rewards=[1], **flags).to_json()
    assert tiers["timeouts"] == [alone["timeouts"]]
    for window in ("train", "validation", "test"):
        assert {key: tiers[window][key] for key in alone[window]} == alone[window]
    assert tiers["certificate"]["optimum"] == alone["certificate"]["optimum"]


def test_the_audit_refuses_a_wrong_account(traffic):
    problem, tiers = Problem(traffic, oracle.GROUPINGS["depth"], "wide"), [Tier(Fraction(0), 1)]
    found = tier_closure.solve(problem, tiers, "ordered")
    with pytest.raises(retention.SolverError, match="replay"):
        tier_closure.audit(problem, tiers, dataclasses.replace(found, utility=found.utility + 1))


def test_sizes_and_money(command, jsonl, tmp_path):
    """Each second a new block, used again after 1 s and after 11 s. A block is half a GiB."""
    uses = sorted((t + wait, t) for t in range(2000) for wait in (0, 1, 11) if t + wait <= 1000)
    log = jsonl({"time_s": t, "block_size": 1000, "block_ids": [block]} for t, block in uses)
    flags = [f"--trace={log}", f"--block_bytes={2**29}", "--grouping=history", "--timeouts=exact"]
    flags += ["--memory_costs=1,0.1", "--prefill_cost=2", "--rewards=1,0.75"]
    flags += ["--policy=unrestricted"]
    found = command.json("tiers", *flags, f"--output={tmp_path / 'p.json'}")
    assert [tier[:3] for tier in found["timeouts"]] == [[1, 0, 0], [1, 10, 0]]
    assert found["buy"] == {"blocks": [1, 10], "gib": [0.5, 5]}
    costs, each_second = found["monthly_costs"], 730 * 3600 * 1000 * 2e-6
    assert costs["no_cache"]["total"] == pytest.approx(3 * each_second, rel=0.01)
    assert costs["timeouts"]["memory"] == pytest.approx(730 * (0.5 * 1 + 5 * 0.1))
    assert costs["timeouts"]["prefill"] == pytest.approx(1.25 * each_second, rel=0.01)
    assert costs["timeouts_bought"]["total"] < costs["lru_bought"]["total"] < 3 * each_second
    assert "buy 0.5 GiB + 5 GiB and use these" in " ".join(command.text("tiers", *flags).split())

    profile = retention.Profile.load(tmp_path / "p.json")
    assert profile.tier_timeouts == found["timeouts"]
    with pytest.warns(UserNotice, match="2 tiers count as one"):
        retention.replay(retention.read_trace(log), profile)
    swapped = profile.to_json() | {"faster_tiers": [[99] * 5]}
    (tmp_path / "p.json").write_text(json.dumps(swapped))
    with pytest.raises(UserError, match="a faster tier has a longer timeout"):
        retention.Profile.load(tmp_path / "p.json")


def test_lrus_sizes_are_the_best_of_all():
    """Five blocks in all, so every size is on the ladder."""
    blocks = np.random.default_rng(0).choice(5, 300, p=[0.5, 0.25, 0.15, 0.07, 0.03])
    trace = retention.make_trace((time, [block]) for time, block in enumerate(blocks))
    tiers = [Tier(Fraction("0.15"), Fraction(1)), Tier(Fraction("0.04"), Fraction("0.5"))]
    best = max(
        itertools.product(range(6), repeat=2),
        key=lambda sizes: replay.simulate_lru(trace, tiers, sizes).utility,
    )
    assert all(best) and tier_closure.best_lru_sizes(trace, tiers) == list(best)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prices=0.1,0.01 --rewards=0.5,1", "--rewards=0.5,1 rise with the tier"),
        ("--prices=0.1,0.01 --rewards=1", "it has 1, and --prices has 2"),
        ("--prices=0.1,-1 --rewards=1,1", "--prices should be a finite number"),
        ("--prices=0.1 --rewards=nan", "--rewards should be a finite number"),
        ("--prices=0.1 --price=0.1", "--prices and --price each set"),
        ("--prices=0.1 --capacity=5", "cannot also meet --capacity"),
        ("--memory_costs=1", "--prefill_cost"),
        ("", "Give --prices or --memory_costs"),
    ],
)
def test_bad_input_is_refused_by_name(command, flags, message):
    assert message in " ".join(command.error("tiers", *flags.split()).split())
