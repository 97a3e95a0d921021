"""What a log says was answered, and what ended each answer."""

from typing import Any, Literal, NamedTuple

from specjax.chat.failures import has_failed_status, is_error_body, names_an_error
from specjax.chat.fields import Fields, whole_numbers
from specjax.chat.messages import MessageReader, is_message
from specjax.chat.records import Finish, LoggedAnswer
from specjax.chat.streams import events_of, gathered
from specjax.io.cells import unpacked, with_messages
from specjax.io.documents import Json

ANSWER_KEYS = ("response", "completion", "output", "answer", "out", "result")
_INPUT_TOKENS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_FINISHES: dict[str, Finish] = {
    **dict.fromkeys(("stop", "end_turn", "eos", "eos_token", "completed"), "end"),
    **dict.fromkeys(("tool_calls", "function_call", "tool_use"), "end"),
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "model_length"), "length"),
    **dict.fromkeys(("abort", "error", "cancelled", "failed"), "aborted"),
    "model_context_window_exceeded": "length",
    "stop_sequence": "stop_string",
}


class Response(NamedTuple):
    # Which API's object it is. Empty for bare text or messages, as data sets have.
    api: Literal["", "chat", "completions", "responses", "anthropic", "sglang"] = ""
    choices: tuple[Json, ...] = ()  # As OpenAI's have them: `message` or `text`, `finish_reason`.
    prompt_ids: Any = None  # vLLM returns them if it is asked to.
    created: Any = None
    latency: float = 0.0  # Seconds from the request to the row, if that is written at the end.
    model: str | None = None
    prompt_tokens: int | None = None
    failed: bool = False  # An error came in place of an answer.


def finish_of(reason: str, by_stop_string: bool = False) -> Finish:
    """Of any API's finish reason. One that we do not know cannot vouch for the text."""
    if by_stop_string and reason.lower() == "stop":
        return "stop_string"
    return _FINISHES.get(reason.lower(), "filtered")


def _matched(choice: Json) -> list[Any]:
    """vLLM and SGLang say which stop it was, or null for the end token. OpenAI does not."""
    return [choice[key] for key in ("stop_reason", "matched_stop") if key in choice]


def _finish(choice: Json, has_stop_strings: bool) -> Finish:
    matched = _matched(choice)
    by_stop_string = isinstance(matched[0], str) if matched else has_stop_strings
    return finish_of(str(choice.get("finish_reason") or "completed"), by_stop_string)


def turns_of(choice: Json) -> list[Any]:
    said = choice.get("message") or {"role": "assistant", "content": choice.get("text")}
    if isinstance(said, dict) and not is_message(said):
        return [said | {"role": "assistant"}]
    return said if isinstance(said, list) else [said]


def read_choice(choice: Json, reader: MessageReader, has_stop_strings: bool) -> LoggedAnswer:
    ids, matched = choice.get("token_ids"), _matched(choice)
    return LoggedAnswer(
        reader.answer(turns_of(choice)),
        _finish(choice, has_stop_strings),
        whole_numbers(ids, "the answer's ids") if ids else None,
        stop_token=next((stop for stop in matched if type(stop) is int), None),
        may_be_stopped=not matched and str(choice.get("finish_reason")).lower() == "stop",
    )


def _with_model_and_usage(response: Response, body: Json) -> Response:
    """Adds what the APIs of OpenAI and Anthropic all say of a request."""
    usage = unpacked(body.get("usage"))
    names = ("prompt_tokens",) if response.api in ("chat", "completions") else _INPUT_TOKENS
    counts = [str(usage.get(name)) for name in names] if isinstance(usage, dict) else []
    tokens = sum(int(count) for count in counts if count.isdecimal())
    model = body.get("model") if isinstance(body.get("model"), str) else None
    return response._replace(model=model or None, prompt_tokens=tokens or None)


def _openai(body: Json) -> Response:
    choices = body["choices"]
    if not (isinstance(choices, list) and all(isinstance(choice, dict) for choice in choices)):
        raise ValueError(f"choices must be a list of objects, not {choices!r:.40}")
    choices = sorted(choices, key=lambda choice: int(choice.get("index") or 0))
    is_text = choices and all("text" in c and not c.get("message") for c in choices)
    response = Response(
        "completions" if is_text else "chat",
        tuple(choices),
        prompt_ids=body.get("prompt_token_ids"),
        created=body.get("created"),
    )
    return _with_model_and_usage(response, body)


def _responses(body: Json) -> Response:
    reason = (body.get("incomplete_details") or {}).get("reason") or body.get("status")
    choice = {"message": body.get("output"), "finish_reason": reason}
    response = Response("responses", (choice,), created=body.get("created_at"))
    return _with_model_and_usage(response, body)


def _anthropic(body: Json) -> Response:
    message = {"role": "assistant", "content": body.get("content")}
    choice = {"message": message, "finish_reason": body.get("stop_reason")}
    return _with_model_and_usage(Response("anthropic", (choice,)), body)


def _sglang(outputs: list[Json]) -> Response:
    choices = []
    for output in outputs:
        meta = output["meta_info"]
        finish, ids = meta.get("finish_reason") or {}, output.get("output_ids") or []
        count = meta.get("completion_tokens") or len(ids)
        choice = {"text": output.get("text"), "token_ids": ids[-count:]}
        choice |= {"finish_reason": finish.get("type"), "matched_stop": finish.get("matched")}
        # The log shortens long lists, and of a stream it may have only the last piece.
        is_partial = "..." in ids or 0 < len(ids) < count
        choices.append({} if is_partial else choice)
    latency = max(float(output["meta_info"].get("e2e_latency") or 0) for output in outputs)
    if not 0 <= latency < 1e6:
        raise ValueError(f"e2e_latency is {latency}")
    return Response("sglang", tuple(choices), latency=latency)


def _are_items(output: Any) -> bool:
    items = output if isinstance(output, list) else []
    return bool(items) and all(isinstance(item, dict) and "type" in item for item in items)


def _of_an_api(body: Any) -> Response | None:
    if events := events_of(body):
        whole = gathered(events)
        # A stream of an API that we do not know is still no answer.
        return _of_an_api(whole) or Response(choices=({},), failed=is_error_body(whole))
    outputs = body if isinstance(body, list) else [body]
    if outputs and all(isinstance(output, dict) and "meta_info" in output for output in outputs):
        return _sglang(outputs)
    if not isinstance(body, dict):
        return None
    if body.get("choices") or (body.get("choices") == [] and body.keys() & {"model", "created"}):
        return _openai(body)
    if body.get("type") == "message" and "stop_reason" in body:
        return _anthropic(body)
    if body.get("object") == "response" or _are_items(body.get("output")):
        return _responses(body)
    # The results of OpenAI's and Anthropic's batches.
    return _of_an_api(unpacked(body.get("body")) or body.get("message"))


def read_response(fields: Fields) -> Response:
    """Takes an API's response. What a data set has is left for `take_plain_answer`."""
    choices = fields.peek("choices")
    if isinstance(choices, list) and isinstance(first := choices[0], dict) and "index" in first:
        return _openai(fields.given | {"choices": fields.take("choices")})
    for key in filter(fields.__contains__, ANSWER_KEYS):
        try:
            response = _of_an_api(unpacked(fields.peek(key)))
        except (TypeError, AttributeError, ValueError) as error:
            if isinstance(fields.peek(key), str):  # The model's own JSON, with like keys.
                continue
            raise ValueError(f"its {key} is not as its API writes it ({error})") from None
        if response:
            fields.discard(key)
            return response._replace(failed=True) if _failed(fields, response) else response
    if _failed(fields, Response()):
        fields.discard(*ANSWER_KEYS)
        return Response(failed=True)
    return Response()


def _failed(fields: Fields, response: Response) -> bool:
    """An answer that began is judged by its finish reason."""
    if any(response.choices):
        return False
    body, error = fields.peek(*ANSWER_KEYS), unpacked(fields.given.get("error"))
    # Beside a question and its answer, text under `error` may be what the question is about.
    is_data = isinstance(error, str) and body is not None and "model" not in fields.given
    has_error = names_an_error(fields.given) and not is_data
    return has_error or has_failed_status(fields.given) or is_error_body(body)


def take_plain_answer(fields: Fields) -> Json | None:
    """Text or messages beside the prompt, as a choice. Anything else there remains unread."""
    key = next(filter(fields.__contains__, ANSWER_KEYS), "")
    answer = fields.peek(key)
    answer = with_messages(answer) if isinstance(answer, str) else answer
    answer = str(answer) if type(answer) in (int, float) else answer  # As a CSV would have it.
    if isinstance(answer, str):
        thought = fields.take("reasoning") if isinstance(fields.peek("reasoning"), str) else None
        answer = {"role": "assistant", "content": answer, "reasoning": thought}
    turns = answer if isinstance(answer, list) else [answer]
    if not (all(map(is_message, turns)) or _are_items(turns)):
        return None
    fields.discard(key)
    return {"message": turns} | take_finish(fields)


def take_finish(fields: Fields) -> Json:
    """What a flat row says of its answer's end, as a choice has it."""
    if "finish_reason" not in fields:
        return {"finish_reason": fields.take("stop_reason")}  # Anthropic's word.
    keys = ("finish_reason", "stop_reason", "matched_stop")
    ending = {key: fields.take(key) for key in keys if key in fields}
    if ending.get("stop_reason") == ending["finish_reason"]:
        del ending["stop_reason"]
    return ending
