"""What Python callers may pass, and what the verbs may write."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import retention
from specjax.io.errors import UserError

TRACE = retention.make_trace([(time, [time % 20]) for time in range(200)])
PROFILE = retention.Profile.single(30)


@pytest.mark.parametrize(
    "grid", ["300", 300, "7,300", np.array([7, 300]), range(300, 301), (Fraction(600, 2),)]
)
def test_a_grid_in_any_form(grid):
    assert retention.optimize(TRACE, grid=grid, grouping="global").timeouts == [300]
    assert retention.frontier(TRACE, grid=grid).points[-1].timeouts[-1] == 300 * 10**6


@pytest.mark.parametrize(
    "price",
    [0.003, "0.003", np.float32(0.003), np.array(0.003), Decimal("3e-3"), Fraction(3, 1000)],
)
def test_a_price_is_taken_as_written(price):
    assert retention.optimize(TRACE, price=price, grouping="global").price == Fraction(3, 1000)


def test_numpys_values_generators_and_numbers_as_text(tmp_path):
    result = retention.optimize(
        TRACE, split=np.array([50, 0, 50]), capacity=np.int64(20), warm=np.True_, margin="0.5"
    )
    assert (list(result.windows), result.capped.hit_rate) == (["train", "test"], 1)
    result.profile.save(tmp_path / "p.json")
    assert retention.Profile.load(tmp_path / "p.json") == result.profile
    assert retention.replay(TRACE, np.float32(20), capacity="20").hits == 180
    retainer = retention.Retainer(PROFILE, max_blocks=np.int32(9))
    assert retainer.timeouts(np.arange(2), now=np.float64(1)) == [30, 30]
    (only,) = retention.token_ranges((t for t in np.ones(3)), np.int64(16))
    assert only == {"token_start": 0, "token_end": None, "priority": 80, "duration_ms": 1000}


FUNCTIONS = [name for name in retention.__all__ if name.islower()]


@pytest.mark.parametrize("name", [*FUNCTIONS, "Retainer"])
def test_every_function_refuses_a_wrong_keyword(name):
    with pytest.raises(UserError):
        getattr(retention, name)(colour="red")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: retention.optimize(TRACE, prise=1), "Did you mean price"),
        (lambda: retention.optimize("log.jsonl"), "must be a Trace"),
        (lambda: retention.optimize(TRACE, price=[1]), "price is"),
        (lambda: retention.optimize(TRACE, grid="soon"), "--grid should be"),
        (lambda: retention.optimize(TRACE, constraints=[]), "should be a function"),
        (lambda: retention.replay(TRACE, eviction="mru"), "one of lru, fifo"),
        (lambda: retention.export(PROFILE, "vlm"), "one of tensorrt_llm"),
        (lambda: retention.export("p.json", "mooncake"), "must be a Profile"),
        (lambda: retention.token_ranges([-1], 16), "zero or more"),
        (lambda: retention.Retainer(PROFILE).timeouts([0.5]), "block id 0.5"),
        (lambda: retention.Retainer(PROFILE).timeouts(7), "ids is 7"),
    ],
)
def test_a_wrong_value_is_named(call, message):
    with pytest.raises(UserError, match=message):
        call()


@pytest.mark.parametrize(
    "flags",
    [
        "optimize --trace={log} --output={log}",
        "optimize --trace={home}/logs --output={home}/logs/../logs/day/a.jsonl",
        "optimize --trace={home}/link.jsonl --output={log}",
        "optimize --model={home} --output={home}/config.json",
        "report --trace={home}/logs/*/*.jsonl --output={home}/p.html --save_profile={log}",
        "report --output={home}/both --save_profile={home}/both",
        "frontier --trace={home}/link.jsonl,{log} --plot={log}",
        "frontier --trace={log} --output={log}",
        "export --engine=mooncake --profile={home}/p.json --output={home}/p.json",
        "benchmark --traces={home} --output={home}",
    ],
)
def test_no_verb_overwrites_what_it_did_not_make(command, jsonl, tmp_path, flags):
    (tmp_path / "logs" / "day").mkdir(parents=True)
    log = jsonl(({"time_s": time, "ids": [1]} for time in range(20)), "logs/day/a.jsonl")
    (tmp_path / "link.jsonl").symlink_to(log)
    (tmp_path / "grid.csv").write_text("mine")
    (tmp_path / "config.json").write_text('{"n_layer": 1, "n_head": 1, "n_embd": 8}')
    PROFILE.save(tmp_path / "p.json")

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = contents()
    error = command.error(*(flag.format(log=log, home=tmp_path) for flag in flags.split()))
    assert "overwrite" in error or "Two outputs" in error
    assert contents() == before
