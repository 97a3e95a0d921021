import dataclasses
import json
import os

import numpy as np
import pytest

from specjax.io.documents import Format
from specjax.io.errors import UserError, require

FORMAT = Format("shelf", 2)


@dataclasses.dataclass(frozen=True)
class Book:
    pages: int
    weight: float = 1.0

    def __post_init__(self):
        require(self.pages > 0, "a book has pages.")


@dataclasses.dataclass(frozen=True)
class Shelf:
    books: tuple[Book, ...]


def test_a_record_comes_back_as_it_went(tmp_path):
    FORMAT.write(tmp_path / "a", Shelf((Book(np.int64(3), np.float32(0.5)), Book(2**70))))
    assert FORMAT.load(tmp_path / "a", Shelf) == Shelf((Book(3, 0.5), Book(2**70)))
    assert FORMAT.wrote(tmp_path / "a")
    assert not Format("other", 1).wrote(tmp_path / "a") and not FORMAT.wrote(tmp_path / "b")
    os.mkfifo(tmp_path / "pipe")
    assert not FORMAT.wrote(tmp_path / "pipe")


@pytest.mark.parametrize(
    ("books", "message"),
    [
        ([{"pages": 1}, {}], r"a.json lacks the key books\[1\].pages"),
        ([{"pages": True}], r"a.json: books\[0\].pages is True. .* integer"),
        ([{"pages": 0}], r"a.json, in books\[0\]: a book has pages"),
        (None, r"a.json: books is None"),
    ],
)
def test_an_error_names_the_file_and_the_key(books, message, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"format": "shelf", "version": 1, "books": books}))
    with pytest.raises(UserError, match=message):
        FORMAT.load(tmp_path / "a.json", Shelf)
