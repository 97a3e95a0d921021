"""JSON documents that say what they are, in which version, and where they were made.

A record is a dataclass, a TypedDict or a pydantic model. pydantic is imported on first use.
"""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import os
import platform
import reprlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from specjax.io import limits
from specjax.io.errors import UserError, require
from specjax.io.files import PathLike, local_path, open_text, write_text

Json = dict[str, Any]
Record = TypeVar("Record")


def read_json(path: PathLike) -> Json:
    with open_text(path) as text:
        content = limits.joined(str(path), limits.lines(str(path), text))
    try:
        document = json.loads(content)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path} is nested too deeply, or has a number that is too long.") from None
    require(isinstance(document, dict), f"{path} should hold one JSON object.")
    return document


def _new_adapter(kind: Any) -> Any:
    import pydantic

    return pydantic.TypeAdapter(kind)


_adapter: Callable[[Any], Any] = functools.cache(_new_adapter)


def _complaint(error: Mapping[str, Any], where: object) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
    key = "".join(steps).removeprefix(".")
    if error["type"] == "missing":
        return f"{where} lacks the key {key}."
    if error["type"] == "value_error":  # The record's own check, in its own words.
        return f"{where}{f', in {key}' if key else ''}: {error['ctx']['error']}"
    return f"{where}: {key or 'its content'} is {reprlib.repr(error['input'])}. {error['msg']}."


def validated(kind: type[Record], document: Any, where: object, *, strict: bool = True) -> Record:
    """Parsed JSON as a `kind`, or a `UserError` that names `where` and the key.

    Keys that `kind` lacks are passed over. With `strict=False`, "3" and 3.0 are also the number 3.
    """
    import pydantic

    try:
        # By way of text, where a strict check takes an array for a tuple, an object for a record.
        return _adapter(kind).validate_json(json.dumps(document), strict=strict)
    except pydantic.ValidationError as errors:
        raise UserError(_complaint(errors.errors()[0], where)) from None


def as_json(record: Any, **options: Any) -> Json:
    """A record as plain JSON values. `options`, such as `exclude_none`, are pydantic's."""
    return _adapter(type(record)).dump_python(
        record,
        mode="json",
        by_alias=True,
        warnings=False,
        fallback=lambda array: array.tolist(),  # NumPy's numbers and arrays.
        **options,
    )


@dataclasses.dataclass(frozen=True)
class Format:
    """A stored format. Readers accept every version up to `version`."""

    name: str
    version: int

    def stamp(self, body: object) -> Json:
        """The document for a record, or for a mapping of plain values."""
        values = body if isinstance(body, Mapping) else as_json(body)
        return {"format": self.name, "version": self.version, **values}

    def write(self, path: PathLike, body: object) -> None:
        write_text(path, json.dumps(self.stamp(body), indent=1, allow_nan=False) + "\n")

    def read(self, path: PathLike) -> Json:
        document = read_json(path)
        require(document.get("format") == self.name, f"{path} is not a {self.name} file.")
        version = document.get("version", "")
        require(isinstance(version, int | float), f"{path}: version is {version!r}, not a number.")
        require(
            version <= self.version,
            f"{path} has format version {version}; this release reads up to {self.version}. "
            "Upgrade specjax.",
        )
        return document

    def load(self, path: PathLike, kind: type[Record]) -> Record:
        return validated(kind, self.read(path), path)

    def wrote(self, path: PathLike) -> bool:
        """Whether there is a plain file at `path`, and of this format. A pipe is not read."""
        with contextlib.suppress(UserError, OSError):
            return local_path(path).is_file() and read_json(path).get("format") == self.name
        return False


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    """Names each value that differs between a stored document and the one that we would store."""
    for key, value in json.loads(json.dumps(new)).items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            yield from differences(old[key], value)
        elif key in old and old[key] != value:  # An older release may not have had the key.
            yield f"{key} was {old[key]} and is now {value}"


def provenance(*packages: str) -> Json:
    """The hardware, and the versions of ours and of `packages`, to store beside a result."""
    versions = {"python": platform.python_version()}
    for package in ("specjax", *packages):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    hardware = {
        "cpu": cpu_field("model name") or platform.processor(),
        "machine": platform.machine(),
        "cores": cores,
    }
    return {"versions": versions, "hardware": hardware}


def cpu_field(name: str) -> str:
    """One line of Linux's description of the first CPU; empty on other systems."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            key, _, value = line.partition(":")
            if key.strip() == name:
                return value.strip()
    return ""
