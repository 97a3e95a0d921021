"""Documented dataclass fields. The command line makes a flag of each."""

import dataclasses
from typing import Any


def option(default: Any, help: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": help})


def required(help: str) -> Any:
    return dataclasses.field(kw_only=True, metadata={"help": help})
