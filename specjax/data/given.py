"""What a Python caller gives as prompts: the names of files, or the prompts themselves."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from specjax.chat.messages import is_message
from specjax.data.benchmarks import BENCHMARKS, EXAMPLES
from specjax.io.errors import UserError, UserNotice
from specjax.io.sources import TABLES, suffix_of


def _plain(value: Any) -> Any:
    """As JSON would hold it, given arrays, tuples, generators or an API client's objects."""
    if isinstance(value, str | int | float | None):
        return value
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if hasattr(value, "model_dump"):
        return _plain(value.model_dump(exclude_none=True))
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    is_list = isinstance(value, Iterable) and not isinstance(value, bytes)
    return [_plain(item) for item in value] if is_list else value


def _is_source(item: Any) -> bool:
    """A name with a log's suffix is one even if there is no such file, so that a typo is told."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    is_word = item.split() == [item]
    is_spelt_so = is_word and (suffix_of(item) in TABLES | {".txt", ".log"} or "://" in item)
    return is_spelt_so or item in (EXAMPLES, *BENCHMARKS) or os.path.exists(item)  # noqa: PTH110


def sources_or_rows(prompts: Any) -> tuple[list[str], list[Any]]:
    """One of the two is empty. An iterator is used up."""
    if isinstance(prompts, str):  # As the flag takes it.
        names = [prompts] if os.path.exists(prompts) else prompts.split(",")  # noqa: PTH110
        return names, []
    if hasattr(prompts, "columns") and hasattr(prompts, "to_dict"):  # pandas iterates over names.
        prompts = prompts.to_dict("records")
    items = _plain(prompts)
    if isinstance(items, dict | os.PathLike):
        items = [items]
    if not isinstance(items, list) or not items:
        raise UserError(
            f"prompts is {prompts!r:.60}, but must be a path, or hold at least one path, text, "
            "message, row or list of token ids."
        )
    if all(map(_is_source, items)):
        return list(map(os.fspath, items)), []
    if source := next((item for item in items if _is_source(item)), None):
        notice = f"prompts has texts, so {source} is read as a text too, and not opened."
        warnings.warn(notice, UserNotice, stacklevel=2)
    is_one_row = all(isinstance(item, int) for item in items) or all(map(is_message, items))
    return [], ([items] if is_one_row else items)
