"""Trains a drafter on a corpus from `specjax data`, or resumes the run in --output."""

import dataclasses
from pathlib import Path

from specjax.drafters.settings import Training
from specjax.formats.engines import served_recipe
from specjax.io.options import required
from specjax.train.settings import Bookkeeping

from .. import console
from .common import Common


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    data: str = required("The corpus: an --output of `specjax data`.")
    output: str = required("The folder of the run. It becomes a drafter: the best one so far.")
    common: Common
    training: Training
    bookkeeping: Bookkeeping


def run(options: Options) -> None:
    served_recipe(options.training)  # Fails before anything loads.
    from specjax.data.corpus import load_corpus
    from specjax.train.run import train

    corpus = load_corpus(options.data)
    target = options.common.load(every_device=True)
    with console.progress() as progress:
        result = train(
            target,
            corpus,
            Path(options.output).expanduser(),
            options.training,
            options.bookkeeping,
            progress=progress,
            announce=console.note,
        )
    if options.common.json:
        console.print_json({"output": options.output, **result})
    else:
        print(
            f"The drafter in {options.output} is that of step {result['step']}, whose held-out "
            f"acceptance length is {result['acceptance_length']:.2f} without lookup."
        )
