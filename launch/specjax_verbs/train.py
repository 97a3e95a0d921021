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
        return
    print(
        f"The drafter in {trained.output} is that of step {trained.step}, whose held-out "
        f"acceptance length is {trained.acceptance_length:.2f} without lookup."
    )
    if curve := trained.learning_curve:
        steps, data = (
            "{:.2f} ({:.2f} to {:.2f})".format(own.acceptance_length, *own.interval)
            for own in (curve.twice_the_steps, curve.twice_the_data)
        )
        print(
            f"By this run's curve, twice the steps would give {steps}, and twice the data {data}."
        )
