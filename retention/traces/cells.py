"""The values in a row, however they were written. Each reader raises `ValueError` with a reason."""

import re
from typing import Any

_ITEM = re.compile(r"""[^\s,;|\[\](){}"']+""")
_NUMPY = re.compile(r"\barray\b|\bnp\.\w+|dtype=[^)]*")  # As in array([1]) and np.int64(1).
_DAMAGED = re.compile(r"\.\.\.|(?<![\w.])\d\.\d+[eE]\+\d")


def whole_number(value: Any, column: str) -> int:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = -1
    if isinstance(value, bool) or number < 0 or not float(number).is_integer():
        raise ValueError(f"{column} should be a whole number, zero or more; got {value!r:.40}")
    return int(number)


def items(value: Any, column: str) -> list[Any]:
    """A list, or a cell that spells one: `[1, 2]`, `1 2` or `1;2`."""
    if isinstance(value, list):
        return value
    if not isinstance(value, str):
        raise ValueError(f"{column} should be a list; got {value!r:.40}")
    value = _NUMPY.sub("", value) if "(" in value else value
    if _DAMAGED.search(value) or value.count("[") != value.count("]"):
        raise ValueError(f"{column} was shortened or rounded when it was saved: {value!r:.60}")
    return _ITEM.findall(value)


def label_text(value: Any) -> str:
    """A label as one line of text that is safe to show in a terminal."""
    text = "" if value is None else " ".join(str(value).split())
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text) or "(none)"
