"""What a recipe of one's own is made from. examples/own_recipe.py shows it in use."""

from specjax.checks.conformance import conformance
from specjax.drafters.blueprint import BlockConfig
from specjax.drafters.heads import Head, HeadConfig, HeadInput
from specjax.drafters.recipes import RECIPES
from specjax.drafters.settings import Recipe
from specjax.ops.linear import Linear
from specjax.ops.norm import Norm
from specjax.ops.weights import Source
from specjax.target.config import DecoderConfig
from specjax.train.losses import Lesson, Terms

__all__ = [
    "RECIPES",
    "BlockConfig",
    "DecoderConfig",
    "Head",
    "HeadConfig",
    "HeadInput",
    "Lesson",
    "Linear",
    "Norm",
    "Recipe",
    "Source",
    "Terms",
    "conformance",
]
