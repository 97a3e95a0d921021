"""Has a chat template print a given date in place of today's.

transformers gives templates a `strftime_now` that reads the clock, and lets no function of ours in.
So a macro of that name goes before the template, and fills a format in from a table.
"""

import datetime
import functools

from specjax.io.documents import Json

_MACRO = (
    "{% macro strftime_now(format) %}{% set filled = namespace(text=format) %}"
    "{% for code, value in date_codes %}{% set filled.text = filled.text | replace(code, value) %}"
    "{% endfor %}{{ filled.text }}{% endmacro %}\n"
)
_CODES = (
    *(f"%{letter}" for letter in "aAbBcCdDefFgGhHIjklmMnpPrRsStTuUVwWxXyYzZ"),
    *(f"%-{letter}" for letter in "dHIjmMS"),
)


@functools.lru_cache(maxsize=64)
def dated_template(template: str, date: str) -> Json:
    """Keywords of `apply_chat_template`, for a `date` in ISO form."""
    if "strftime_now" not in template:
        return {}
    moment = datetime.datetime.fromisoformat(date)
    codes = [("%%", "\0"), *((code, moment.strftime(code)) for code in _CODES), ("\0", "%")]
    return {"chat_template": _MACRO + template, "date_codes": codes}
