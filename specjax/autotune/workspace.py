"""`tune`'s folder: the drafter to serve, and each attempt to make a better one."""

import contextlib
import dataclasses
import datetime
import shutil
from collections.abc import Iterator
from pathlib import Path

from specjax.autotune.pace import Pace
from specjax.autotune.results import Tuned
from specjax.data.corpus import Dating, load_corpus
from specjax.io.documents import Format
from specjax.io.errors import UserError, require
from specjax.io.files import LOCK, exclusive, replacing, spare_others
from specjax.target.card import Identity

FORMAT = Format("specjax-tune", 1)
MANIFEST, PAGE, DRAFTER, EXPORT = "tune.json", "report.html", "drafter", "export"
_ATTEMPTS = "attempts"


@dataclasses.dataclass
class Attempt:
    """One log with one budget. Each choice is stored as it is made, for a resumed run."""

    key: str  # A digest of the log and the settings.
    seconds: float = 0  # Spent so far.
    pace: Pace | None = None  # As the pilot measured it.
    init: str | None = None
    turns: int = 0  # Of the log, in the corpus.
    steps: int | None = None
    is_trained: bool = False
    result: Tuned | None = None


@dataclasses.dataclass
class Manifest:
    target: Identity
    engine: str | None
    date: datetime.date  # That templates print, so that a conversation keeps its hash.
    attempts: list[Attempt] = dataclasses.field(default_factory=list)
    serving: int | None = None  # The attempt whose drafter is in use.


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keeps other commands out. A new folder in which nothing was written is removed again."""
    is_new = not folder.exists()
    with exclusive(folder):
        try:
            yield
        finally:
            if is_new and {path.name for path in folder.glob("*")} <= {LOCK}:
                shutil.rmtree(folder, ignore_errors=True)


class Workspace:
    def __init__(self, folder: Path, target: Identity, engine: str | None) -> None:
        """Writes nothing yet."""
        self.folder, path = folder, folder / MANIFEST
        is_ours = FORMAT.wrote(path)
        spare_others(folder, MANIFEST, PAGE, DRAFTER, EXPORT, _ATTEMPTS, ours=is_ours)
        new = Manifest(target, engine, datetime.date.today())
        self.manifest = FORMAT.load(path, Manifest) if is_ours else new
        stored = self.manifest
        require(
            (stored.target.fingerprint, stored.engine) == (target.fingerprint, engine),
            f"{folder} was tuned for other weights or another engine: {stored.target.name} in "
            f"{stored.engine or 'specjax serve'}. Choose another --output, and give "
            f"--init={folder / DRAFTER} to start from its drafter.",
        )

    @property
    def dating(self) -> Dating:
        return Dating(self.manifest.date, by_request=True)

    def save(self) -> None:
        FORMAT.write(self.folder / MANIFEST, self.manifest)

    def attempt(self, key: str) -> Attempt:
        """The last one if it is of this log and these settings, or else a new one."""
        attempts = self.manifest.attempts
        if not attempts or attempts[-1].key != key:
            attempts.append(Attempt(key))
        return attempts[-1]

    def home(self, number: int = -1) -> Path:
        """Of an attempt; by default the current one."""
        return self.folder / _ATTEMPTS / str(number % len(self.manifest.attempts) + 1)

    def previous(self) -> Path | None:
        """The drafter in use."""
        serving = self.manifest.serving
        return None if serving is None else self.home(serving) / DRAFTER

    def last_trained(self) -> Path | None:
        earlier = [n for n, own in enumerate(self.manifest.attempts[:-1]) if own.is_trained]
        return self.previous() or (self.home(earlier[-1]) / DRAFTER if earlier else None)

    def trained_on(self) -> set[int]:
        """The conversations of the earlier attempts whose corpora are still there."""
        groups: set[int] = set()
        for number, own in enumerate(self.manifest.attempts[:-1]):
            if own.is_trained:
                with contextlib.suppress(UserError):
                    groups.update(load_corpus(self.home(number) / "corpus").groups)
        return groups

    def publish(self) -> None:
        """Copies the current attempt's drafter to the path that servers are given."""
        for name in ("model.safetensors", "config.json"):
            with replacing(self.folder / DRAFTER / name) as scratch:
                shutil.copyfile(self.home() / DRAFTER / name, scratch)

    def tidy(self) -> None:
        """Deletes what only resuming would need."""
        for number in range(len(self.manifest.attempts)):
            for name in ("pilot", "corpus/features", f"{DRAFTER}/checkpoints"):
                shutil.rmtree(self.home(number) / name, ignore_errors=True)
