"""A run's --output: its settings in run.json, its best drafter, and the newest one in latest/."""

import dataclasses
from pathlib import Path

from specjax.drafters.blueprint import Blueprint
from specjax.drafters.learned import Learned
from specjax.formats.stored import FORMAT as DRAFTER_FORMAT
from specjax.formats.stored import save_drafter
from specjax.io.documents import Format, Json, as_json, differences, validated
from specjax.io.errors import require
from specjax.io.files import spare_others
from specjax.target.loading import Target
from specjax.train import held_out
from specjax.train.batches import Batcher
from specjax.train.mixing import fit_mixing
from specjax.train.records import Score

FORMAT = Format("specjax-run", 1)
_DRAFTERS = ("config.json", "*.safetensors", "latest/config.json", "latest/*.safetensors")
_SAVED = (*_DRAFTERS, "checkpoints/*")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings:
    """All that decides a run's result, with nothing left open. The mesh does not decide it."""

    recipe: str
    budget: int
    design: Json  # The flags of `Design` as given, and every field of the `Recipe`.
    init: str | None
    answers: int | None = None
    steps: int
    batch_size: int
    anchors: int
    held_out: int
    max_length: int
    learning_rate: float
    seed: int
    engine: str | None
    corpus_digest: str
    longest_sequence: int | None = None
    corpus_answers: int
    corpus_answer_tokens: int
    target_fingerprint: str

    def require_same(self, stored: Json, where: object, flag: str) -> None:
        changes = list(differences(stored, as_json(self)))
        require(
            not changes,
            f"{where} holds a run with other settings: {'; '.join(changes)}. Restore them to "
            f"resume, or choose another {flag} (--init starts a new run from a drafter).",
        )


def _is_begun(folder: Path) -> bool:
    return (folder / "run.json").exists() and any(any(folder.glob(own)) for own in _SAVED)


def unrolls_in_full(folder: Path) -> bool:
    """Whether it holds a run that the first release began, which is to go on as it did."""
    path = folder / "run.json"
    if not (_is_begun(folder) and FORMAT.wrote(path)):
        return False
    return "unrolled_share" not in FORMAT.load(path, RunSettings).design


def open_run(folder: Path, settings: RunSettings) -> None:
    """Claims the folder, or checks that it holds this very run."""
    path = folder / "run.json"
    if not _is_begun(folder):
        names = (path.name, *_SAVED, "metrics.jsonl", "tensorboard/*")
        spare_others(folder, *names, ours=FORMAT.wrote(path))
        FORMAT.write(path, settings)  # An earlier attempt, if there was one, saved nothing.
    for home in (folder, folder / "latest"):  # A model may have been put here since.
        spare_others(home, "config.json", ours=DRAFTER_FORMAT.wrote(home / "config.json"))
    stored = FORMAT.read(path)
    validated(RunSettings, stored, path)
    settings.require_same(stored, folder, "--output")


@dataclasses.dataclass
class Keeper:
    """Measures the drafter, and stores it as the latest and, if it is, as the best."""

    folder: Path
    blueprint: Blueprint
    target: Target
    batcher: Batcher
    record: Json  # Stored with each drafter.
    best: Score

    def measure(self, step: int, drafter: Learned) -> float:
        blueprint = self.blueprint
        rounds = held_out.walk(drafter, self.batcher, blueprint.lookup)
        if rounds.confidence is not None:
            temperatures = held_out.calibrate(rounds.confidence, rounds.accepted)
            head = dataclasses.replace(drafter.network.config.head, temperatures=temperatures)
            blueprint = blueprint.with_network(head=head)
        if blueprint.lookup:
            blueprint = dataclasses.replace(blueprint, mixing=fit_mixing(rounds.candidates))
        score = Score(step, rounds.acceptance_length)
        homes = [self.folder / "latest"]
        if score.acceptance_length >= self.best.acceptance_length:
            self.best = score
            homes.append(self.folder)
        for home in homes:
            save_drafter(home, blueprint, drafter, self.target, self.record | as_json(score))
        return score.acceptance_length
