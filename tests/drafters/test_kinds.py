"""The table of kinds, and switches that are declared once. Nothing here is compiled."""

import dataclasses

import pytest

import specjax
from specjax.drafters.blueprint import Blueprint
from specjax.drafters.kinds import KINDS, Order, design_of, draw_up, kind_of, recipe_of
from specjax.drafters.recipes import RECIPES, find_recipe
from specjax.drafters.settings import SWITCHES, Design, Recipe, Training, switches
from specjax.io.options import flatten
from specjax.target.config import parse_config
from tests import tiny

TARGET = parse_config(tiny.CONFIG | {"num_hidden_layers": 24}, "config.json")


def drawn(name, **flags):
    design = Design(**flags)
    return draw_up(Order(find_recipe(name, design), design, TARGET, budget=6), layers=5, ids=None)


def another_value(switch):
    default, flag = getattr(Recipe, switch), SWITCHES[switch]["flag"]
    if isinstance(default, str):
        return flag.__args__[-1]
    return default / 2 if flag is float else flag(default + 1)


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_switch_is_a_flag_and_reaches_what_it_decides(switch):
    value = another_value(switch)
    assert flatten(Training)[switch].field.metadata["help"]
    assert getattr(find_recipe("dflash", Design(**{switch: value})), switch) == value
    recipe = "eagle3" if switch == "unrolled_share" else "dflash"
    blueprint = drawn(recipe, **{switch: value})
    if switch in switches("network"):
        assert recipe_of(blueprint) == dataclasses.replace(Recipe(), **{switch: value})
    elif switch in switches("decoding"):
        assert getattr(blueprint, switch) == value != getattr(Blueprint, switch)
    else:
        assert blueprint.network == drawn(recipe).network


@pytest.mark.parametrize("name", RECIPES)
def test_the_flags_that_a_drafter_shows_draw_it_up_again(name):
    blueprint = drawn(name, window=7, mlp_width=24)
    plainest = next(key for key, row in RECIPES.items() if kind_of(row) is kind_of(blueprint))
    assert drawn(plainest, **design_of(blueprint)).network == blueprint.network


def test_a_kind_decides_its_depth_and_refuses_what_it_has_no_place_for():
    assert [drawn(name).network.decoder.layers for name in ("dflash", "eagle3")] == [5, 1]
    for flags in ({"convolved": True}, {"confidence": True}, {"context": "mixture"}):
        with pytest.raises(specjax.UserError, match=f"--{next(iter(flags))} is for block drafters"):
            drawn("kestrel", **flags)
    with pytest.raises(specjax.UserError, match="--layers must be 1"):
        drawn("eagle3", layers=2)
    with pytest.raises(specjax.UserError, match=f"Choose among {', '.join(KINDS)}"):
        kind_of(Recipe("medusa"))
