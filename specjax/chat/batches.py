"""A batch of OpenAI's or Anthropic's has requests and results, in rows with a `custom_id`."""

from typing import Any, Literal

from specjax.chat.shapes import SHAPES

BatchPart = Literal["request", "result"]


def batch_part(row: Any) -> BatchPart | None:
    """None for a row that stands by itself."""
    if not (isinstance(row, dict) and "custom_id" in row and SHAPES.keys().isdisjoint(row)):
        return None
    asks, answers = "body" in row or "params" in row, "response" in row or "result" in row
    return None if asks == answers else "request" if asks else "result"
