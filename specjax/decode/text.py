"""An answer's text, made as its tokens come and cut at its first stop string."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from specjax.chat.template import Chat

_UNFINISHED = "\ufffd"  # What the first bytes of a character decode to.
_CONTEXT = 4  # Tokens. A character has no more bytes.


class Spelling(NamedTuple):
    special_tokens: bool = False  # Whether they are shown.
    continues: bool = False  # The text goes on from the prompt's, so a leading space counts.


def unfinished_marker(text: str, markers: Iterable[str]) -> int:
    """Where the longest ending of `text` begins that more text could make one of `markers`."""
    starts = (
        start
        for marker in markers
        for start in range(max(0, len(text) - len(marker) + 1), len(text))
        if marker.startswith(text[start:])
    )
    return min(starts, default=len(text))


class AnswerText:
    """A token's text depends on its neighbours, so each is decoded beside the last that had any."""

    def __init__(
        self, chat: Chat, stops: Sequence[str], spelling: Spelling, prompt: Sequence[int]
    ) -> None:
        self.text = ""  # Whole characters, and nothing from the stop string on.
        self.stop_string: str | None = None  # Once one has come.
        self._chat, self._stops, self._special = chat, stops, spelling.special_tokens
        self._before = list(prompt[-_CONTEXT:]) if spelling.continues else []
        self._unspelt: list[int] = []

    @property
    def settled(self) -> str:
        """As much of the text as no later token can take back."""
        return self.text[: unfinished_marker(self.text, () if self.stop_string else self._stops)]

    def add(self, token: int) -> None:
        self._unspelt.append(token)
        piece = self._piece()
        if piece and not piece.endswith(_UNFINISHED):
            self._append(piece)

    def finish(self) -> None:
        """No token follows."""
        self._append(self._piece())
        self._stops = ()

    def _piece(self) -> str:
        before = self._chat.decode(self._before, self._special).rstrip(_UNFINISHED)
        return self._chat.decode(self._before + self._unspelt, self._special)[len(before) :]

    def _append(self, piece: str) -> None:
        if self.stop_string:
            return
        known, self.text = len(self.text), self.text + piece
        self._before, self._unspelt = self._unspelt, []
        places = {stop: self.text.find(stop, max(0, known - len(stop) + 1)) for stop in self._stops}
        if found := [(place, stop) for stop, place in places.items() if place >= 0]:
            place, self.stop_string = min(found)
            self.text = self.text[:place]
