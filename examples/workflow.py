"""From prompts to a drafter that vLLM serves: python examples/workflow.py MODEL TRAIN TEST WORK"""

# ruff: noqa: T201
import shlex
import sys

import specjax


def main(model: str, train: str, test: str, work: str, steps: int | None = None) -> None:
    target = specjax.load_target(model)
    corpus = specjax.build_corpus(target=target, prompts=train, output=f"{work}/corpus")
    drafter = specjax.train_drafter(
        target=target, data=corpus, output=f"{work}/drafter", engine="vllm", steps=steps
    )
    for row in specjax.evaluate(target=target, drafters=drafter, prompts=test).results:
        print(f"{row.drafter}: acceptance length {row.acceptance_length:.2f}")
    export = specjax.export_drafter(
        target=target, drafter=drafter, format="vllm", output=f"{work}/vllm"
    )
    print("Serve it with:", shlex.join(export.command or ()))


if __name__ == "__main__":
    model, train, test, work = sys.argv[1:]
    main(model, train, test, work)
