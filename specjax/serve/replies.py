"""The documents that answer a call: whole, or as the chunks of a stream."""

import secrets
from collections.abc import Sequence

from specjax.decode.requests import Update
from specjax.io.documents import Json
from specjax.serve.choices import Choice, Piece
from specjax.serve.errors import ApiError
from specjax.serve.jobs import Job, JobReader


class Reply:
    """What both routes share. A subclass says how a choice's text is written."""

    route: str
    id_prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, job: Job, reader: JobReader) -> None:
        self.job, self._vocabulary = job, reader.vocabulary
        self.choices = {
            request: Choice(index, request, job.markup, reader.target)
            for index, request in enumerate(job.requests)
        }
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "created": int(job.arrival),
            "model": reader.names[0],
        }

    def _said(self, choice: Choice, piece: Piece, streamed: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, choice: Choice, places: range) -> Json:
        raise NotImplementedError

    def opening_chunks(self) -> list[Json]:
        return []

    @property
    def finished(self) -> bool:
        return all(choice.answer for choice in self.choices.values())

    def raise_if_failed(self) -> None:
        for answer in (choice.answer for choice in self.choices.values() if choice.answer):
            if problem := answer.grammar_error.partition("\n")[0]:
                param = self.job.body.constrained_by
                raise ApiError(f"{param} could not be followed to the end: {problem:.500}", param)
            if answer.finish_reason == "error":
                raise ApiError("The server failed while it decoded this request.", status=500)

    def advance(self, update: Update) -> Json | None:
        """Takes in an update, and gives its chunk unless there is nothing to tell."""
        choice = self.choices[update.request]
        piece = choice.advance(update)
        lists_tokens = self.job.body.return_token_ids or update.logprobs
        if not (any(piece.parts) or update.answer or lists_tokens):
            return None
        entry = self._entry(choice, piece, streamed=True, ids=self.job.body.return_token_ids)
        return self._chunk([entry])

    def closing_chunks(self) -> list[Json]:
        if not self.job.body.stream_options.include_usage:
            return []
        return [self._chunk([]) | {"usage": self._usage([*self.choices.values()])}]

    def whole(self) -> Json:
        return self._document([*self.choices.values()], self.job.body.return_token_ids)

    def log_rows(self) -> list[Json]:
        """One for each prompt, as if that had been a call of its own that asked for token ids."""
        job, choices, rows = self.job, [*self.choices.values()], []
        by_prompt = [choices[i : i + job.body.n] for i in range(0, len(choices), job.body.n)]
        for number, own in enumerate(by_prompt):
            asked = job.document
            if len(by_prompt) > 1:
                asked = asked | {"prompt": asked["prompt"][number]}
            if any(choice.token_ids for choice in own):
                row = {"timestamp": job.arrival, "path": self.route, "request": asked}
                rows.append(row | {"response": self._document(own, ids=True)})
        return rows

    def _entry(self, choice: Choice, piece: Piece, streamed: bool, ids: bool) -> Json:
        entry = {"index": choice.index, **self._said(choice, piece, streamed), "logprobs": None}
        entry |= {"finish_reason": choice.finish_reason, "stop_reason": choice.stop_reason}
        if choice.logprobs:
            entry["logprobs"] = self._logprobs(choice, piece.tokens)
        return entry | ({"token_ids": [choice.token_ids[i] for i in piece.tokens]} if ids else {})

    def _chunk(self, entries: list[Json]) -> Json:
        chunk = self._head | {"object": self.chunk_kind, "choices": entries}
        if self.job.body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage([*self.choices.values()])
        return chunk

    def _document(self, choices: Sequence[Choice], ids: bool) -> Json:
        entries = [self._entry(choice, choice.whole, False, ids) for choice in choices]
        document = self._head | {"object": self.kind, "choices": entries}
        if ids and len(choices) == self.job.body.n:
            document["prompt_token_ids"] = choices[0].request.prompt
        return document | {"usage": self._usage(choices)}

    def _usage(self, choices: Sequence[Choice]) -> Json:
        firsts = choices[:: self.job.body.n]  # A prompt counts once, whatever n is.
        prompt = sum(len(choice.request.prompt) for choice in firsts)
        cached = sum(choice.answer.cached_tokens for choice in firsts if choice.answer)
        completion = sum(len(choice.token_ids) for choice in choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


class CompletionReply(Reply):
    route, id_prefix = "/v1/completions", "cmpl"
    kind = chunk_kind = "text_completion"

    def _said(self, choice: Choice, piece: Piece, streamed: bool) -> Json:
        return {"text": piece.parts.content}

    def _logprobs(self, choice: Choice, places: range) -> Json:
        text_of, tokens, tops = self._vocabulary.text_of, [], []
        for place in places:
            tokens.append(text_of(choice.token_ids[place]))
            own, top = choice.logprobs[place]
            tops.append({text_of(token): value for token, value in top.items()} | {tokens[-1]: own})
        return {
            "tokens": tokens,
            "token_logprobs": [choice.logprobs[place].logprob for place in places],
            "top_logprobs": tops,
            "text_offset": [choice.offsets[place] for place in places],
        }


class ChatReply(Reply):
    route, id_prefix = "/v1/chat/completions", "chatcmpl"
    kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def opening_chunks(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return [self._chunk([{"index": index, **opening}]) for index in range(len(self.choices))]

    def _said(self, choice: Choice, piece: Piece, streamed: bool) -> Json:
        reasoning, content, calls = piece.parts
        said: Json = {"content": content} if content else {}
        if reasoning:  # vLLM's name, and SGLang's.
            said |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls:
            said["tool_calls"] = [
                {"id": choice.call_id(number), "type": "function", "function": call._asdict()}
                | ({"index": number} if streamed else {})
                for number, call in zip(piece.calls, calls, strict=True)
            ]
        if streamed:
            return {"delta": said}
        return {"message": {"role": "assistant", "content": None if calls else ""} | said}

    def _logprobs(self, choice: Choice, places: range) -> Json:
        def described(token: int, logprob: float) -> Json:
            spelt = {"token": self._vocabulary.text_of(token), "logprob": logprob}
            return spelt | {"bytes": list(self._vocabulary.bytes_of(token))}

        def with_top(place: int) -> Json:
            own, top = choice.logprobs[place]
            others = [described(*other) for other in top.items()]
            return described(choice.token_ids[place], own) | {"top_logprobs": others}

        return {"content": [*map(with_top, places)]}
