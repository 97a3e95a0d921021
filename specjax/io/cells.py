"""Lists and objects that a table holds as text: as JSON, or as Python and NumPy print them."""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

# What programs and databases write for a missing value.
NULLS = frozenset(
    spelling
    for word in ("null", "None", "NaN", "NaT", "nil", "NA", "N/A", "#N/A", "<NA>", "undefined")
    for spelling in (word, word.lower(), word.upper(), word.title())
) | {"\\N", "-"}

_OPENS = re.compile(r"\s*(array\()?[\[{]")
_OPENS_SURELY = re.compile(r"""\s*(array\()?(\[\s*[\[{'"]|\{\s*['"])""")
_OPENS_MESSAGES = re.compile(
    r"""\s*(array\()?\[\s*\{\s*(['"])(role|content|from|value)\2\s*:""",
)
_PIECE = re.compile(
    r"""
      (?P<ignored>  \s+ | ,\s*dtype=[^)]* | ,\s*shape=\([^)]*\) )
    | (?P<opening>  [\[{] | [\w.]*+\( )    # A call, as in array(...), stands for its argument.
    | (?P<closing>  [\]})] )
    | (?P<between>  [,:] )
    | (?P<value>    '(?:[^'\\]|\\.)*+' | "(?:[^"\\]|\\.)*+" | [\w.+-]++ )
    """,
    re.VERBOSE | re.DOTALL,
)
_WORDS = {"nan": "None", "null": "None", "true": "True", "false": "False"}


def _as_literal(text: str) -> str:
    """NumPy's spelling as Python's. It has no commas, so Python would join two strings into one."""
    pieces, position, after_value = [], 0, False
    while position < len(text):
        piece = _PIECE.match(text, position)
        if piece is None or piece[0] == "...":  # NumPy leaves out the middle of a long array.
            raise ValueError
        position, kind = piece.end(), piece.lastgroup
        if kind == "ignored":
            continue
        if after_value and kind in ("opening", "value"):
            pieces.append(",")
        pieces.append(piece[0][-1] if kind == "opening" else _WORDS.get(piece[0], piece[0]))
        after_value = kind in ("closing", "value")
    return "".join(pieces)


def unpacked(value: Any, *, strict: bool = False) -> Any:
    """The list or object that a cell spells. Any other value comes back as it is.

    With `strict`, text that begins as a list of strings or objects, or as an object, and is no
    whole one raises `ValueError`. That suits a column that is not for free text.
    """
    if not (isinstance(value, str) and _OPENS.match(value)):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    with (
        contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),  # Of unknown escapes.
    ):
        # The brackets make "[1] [2]" two values, and "[1] of these" an error.
        (found,) = ast.literal_eval(f"[{_as_literal(value)}]")
        return found
    if strict and _OPENS_SURELY.match(value):
        raise ValueError(f"a list in a cell is cut short, shortened or damaged: {value!r:.50}")
    return value


def with_messages(cell: str) -> Any:
    """The messages that a cell of any column spells, or else its text. See `unpacked`."""
    if not _OPENS_MESSAGES.match(cell):
        return cell
    found = unpacked(cell, strict=True)
    is_chat = all(isinstance(turn, dict) and {"role", "from"} & turn.keys() for turn in found)
    return found if is_chat else cell
