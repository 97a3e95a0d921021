"""Lossless speculative decoding in JAX. The names in `__all__` are the public interface."""

from typing import TYPE_CHECKING

from specjax.io.lazy import exports

if TYPE_CHECKING:
    from specjax.autotune.advice import advise
    from specjax.autotune.run import tune
    from specjax.checks.checking import check_drafter
    from specjax.data.building import build_corpus
    from specjax.formats.drafter import load_drafter
    from specjax.formats.export import export_drafter
    from specjax.generation import first_proposal, generate, generate_many
    from specjax.io.errors import UserError, UserNotice
    from specjax.perf.contenders import adaptive_budget
    from specjax.perf.evaluation import evaluate
    from specjax.plan.planning import make_plan
    from specjax.study.run import run_study
    from specjax.target.loading import load_target
    from specjax.train.run import train_drafter

__all__ = [
    "UserError",
    "UserNotice",
    "adaptive_budget",
    "advise",
    "build_corpus",
    "check_drafter",
    "evaluate",
    "export_drafter",
    "first_proposal",
    "generate",
    "generate_many",
    "load_drafter",
    "load_target",
    "make_plan",
    "run_study",
    "train_drafter",
    "tune",
]

__getattr__ = exports(
    __name__,
    {
        "UserError": "io.errors",
        "UserNotice": "io.errors",
        "adaptive_budget": "perf.contenders",
        "advise": "autotune.advice",
        "build_corpus": "data.building",
        "check_drafter": "checks.checking",
        "evaluate": "perf.evaluation",
        "export_drafter": "formats.export",
        "first_proposal": "generation",
        "generate": "generation",
        "generate_many": "generation",
        "load_drafter": "formats.drafter",
        "load_target": "target.loading",
        "make_plan": "plan.planning",
        "run_study": "study.run",
        "train_drafter": "train.run",
        "tune": "autotune.run",
    },
)
