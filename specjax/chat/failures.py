"""Tells a request that was rejected or failed, whose response is no answer."""

import re
from collections.abc import Mapping
from typing import Any

from specjax.chat.fields import is_filled
from specjax.io.cells import NULLS, unpacked

STATUS_KEYS = ("status_code", "status", "http_status", "response_code")
_FAILED = re.compile(r"[45]\d\d(\.0| .*)?|fail(ed|ure)|error(ed)?|rejected", re.IGNORECASE)
_NO_ERROR = NULLS | {"False", "false", "0"}
_BESIDE_AN_ERROR = {"error", "error_type", "type", "object", "code", "request_id", *STATUS_KEYS}


def has_failed_status(values: Mapping[str, Any]) -> bool:
    return any(_FAILED.fullmatch(str(values[key])) for key in STATUS_KEYS if key in values)


def names_an_error(values: Mapping[str, Any]) -> bool:
    return is_filled(error := values.get("error")) and str(error) not in _NO_ERROR


def is_error_body(logged: Any) -> bool:
    """Text may be a model's own JSON, so it counts only if it has nothing but an error."""
    body = unpacked(logged)
    if not isinstance(body, dict):
        return False
    if body.get("object") == "error":  # vLLM's and SGLang's.
        return True
    if isinstance(logged, str) and not body.keys() <= _BESIDE_AN_ERROR | {"body"}:
        return False
    return has_failed_status(body) or names_an_error(body) or body.get("type") == "errored"
