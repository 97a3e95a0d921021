"""Trains a drafter on a corpus from `specjax data`, or resumes the run in --output."""

import dataclasses

from specjax.io.options import option
from specjax.train.settings import TrainOptions

from .. import console


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TrainOptions):
    json: bool = option(False, "Print the result as one JSON document.")


def run(options: Options) -> None:
    from specjax.train.run import train_drafter

    with console.progress() as progress:
        trained = train_drafter(options=options, progress=progress, announce=console.note)
    if options.json:
        console.print_json(trained.as_json())
    else:
        print(
            f"The drafter in {trained.output} is that of step {trained.step}, whose held-out "
            f"acceptance length is {trained.acceptance_length:.2f} without lookup."
        )
