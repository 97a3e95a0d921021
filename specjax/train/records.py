"""A run's checkpoints, in a folder or a bucket that may hold other things too.

Orbax writes and reads them, but its `CheckpointManager` does not tidy them. That one takes any
numbered folder for a step of its own and, on a bucket, any folder without a commit file for a
failed save, and deletes them.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import orbax.checkpoint as ocp
from etils import epath

from specjax.io.documents import Json, as_json, validated
from specjax.io.errors import UserError
from specjax.io.files import local_path
from specjax.train.hosts import is_chief
from specjax.train.step import TrainState

_KEPT = 2
_STEP_FOLDER = re.compile(r"(0|[1-9][0-9]*)(\.orbax-checkpoint-tmp)?")
# Orbax's marks: a save writes the first before all else, and the second after.
_BEGUN, _COMMITTED = "_CHECKPOINT_METADATA", "commit_success.txt"
_ITEM = re.compile(r"(notes|state)(\.orbax-checkpoint-tmp)?")


@dataclasses.dataclass(frozen=True)
class Score:
    """A drafter's acceptance length on the held-out answers."""

    step: int = 0
    acceptance_length: float = 0.0  # 0 until one has been measured.


@dataclasses.dataclass(frozen=True)
class Notes:
    """What a checkpoint holds beside the arrays."""

    step: int
    settings: Json
    best: Score


class _StepFolder(NamedTuple):
    """Anything whose name is one that we might give a checkpoint."""

    step: int
    path: epath.Path
    names: frozenset[str] | None  # Of its entries. None if it is no folder.

    @property
    def is_finished(self) -> bool:
        whole = {_BEGUN, _COMMITTED, "notes", "state"}
        return self.path.name == str(self.step) and whole <= (self.names or frozenset())

    @property
    def is_leftover(self) -> bool:
        """Whether a process was killed while it saved this or deleted it."""
        if self.names is None:
            return False
        others = {name for name in self.names if not _ITEM.fullmatch(name)}
        if self.path.name != str(self.step):  # Off a bucket, the commit file precedes the renaming.
            others.discard(_COMMITTED)
        return not self.names or others == {_BEGUN}

    def delete(self) -> None:
        """Only what a save makes, and in such an order that a kill leaves a leftover."""
        (self.path / _COMMITTED).unlink(missing_ok=True)
        for item in filter(_ITEM.fullmatch, self.names or ()):
            (self.path / item).rmtree()
        (self.path / _BEGUN).unlink(missing_ok=True)
        if self.path.exists() and not any(self.path.iterdir()):
            self.path.rmdir()


@contextlib.contextmanager
def explained(failure: str, remedy: str = "") -> Iterator[None]:
    """Around Orbax, TensorStore or TensorBoard, which raise many types when storage fails."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{failure} ({str(error)[:200]}). {remedy}".strip()) from None


def _by_name(state: TrainState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}


class Checkpoints:
    """Each process writes its own shards, and any mesh can read them back."""

    def __init__(self, where: str) -> None:
        with explained(f"--checkpoints={where} cannot be opened"):
            self._root = epath.Path(where if "://" in where else local_path(where).resolve())
            self._root.mkdir(parents=True, exist_ok=True)
            folders = self._step_folders()
        self._latest = max((own.step for own in folders if own.is_finished), default=0)
        self._require_room(folders)
        self._orbax = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        self._is_saving = False

    def _step_folders(self) -> list[_StepFolder]:
        folders = []
        for path in self._root.iterdir():
            if match := _STEP_FOLDER.fullmatch(path.name):
                names = frozenset(e.name for e in path.iterdir()) if path.is_dir() else None
                folders.append(_StepFolder(int(match[1]), path, names))
        return sorted(folders, key=lambda own: own.step)

    def _require_room(self, folders: list[_StepFolder]) -> None:
        """Orbax clears whatever has the name of the step that it saves."""
        for own in folders:
            if own.step > self._latest and not own.is_leftover:
                raise UserError(
                    f"{own.path} is not a checkpoint of this run, which could overwrite it. Move "
                    "it, or give --checkpoints a folder of its own."
                )

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return explained(f"{self._root} cannot be written", "Earlier steps are intact.")

    def save(self, state: TrainState, notes: Notes) -> None:
        """Returns once the arrays are on the host. They are written while training goes on."""
        self.finish()
        contents = ocp.args.Composite(
            state=ocp.args.StandardSave(_by_name(state)), notes=ocp.args.JsonSave(as_json(notes))
        )
        with self._writing():
            if is_chief():
                self._require_room([f for f in self._step_folders() if f.step == notes.step])
            self._orbax.save(self._root / str(notes.step), args=contents, force=True)
            self._latest, self._is_saving = notes.step, True

    def finish(self) -> None:
        """Waits for the last save, and then deletes the old ones."""
        if self._is_saving:
            self._is_saving = False
            with self._writing():
                self._orbax.wait_until_finished()
                if is_chief():
                    self._tidy()

    def _tidy(self) -> None:
        folders = self._step_folders()
        finished = [own for own in folders if own.is_finished]
        for own in (*finished[:-_KEPT], *(own for own in folders if own.is_leftover)):
            own.delete()

    def _restore(self, item: str, arguments: Any) -> Any:
        path = self._root / str(self._latest)
        remedy = "Move that folder away to resume from the one before."
        with explained(f"The checkpoint {path} cannot be read", remedy):
            return self._orbax.restore(path, args=ocp.args.Composite(**{item: arguments}))[item]

    def notes(self) -> Notes | None:
        """Those of the newest checkpoint, if there is one."""
        if not self._latest:
            return None
        stored = self._restore("notes", ocp.args.JsonRestore())
        return validated(Notes, stored, self._root / str(self._latest) / "notes")

    def state(self, shapes: TrainState) -> TrainState:
        names = _by_name(shapes)
        restored = self._restore("state", ocp.args.StandardRestore(names))
        return jax.tree.unflatten(jax.tree.structure(shapes), [restored[name] for name in names])

    def close(self) -> None:
        self.finish()
        self._orbax.close()
