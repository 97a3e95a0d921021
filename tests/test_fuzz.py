import pytest

import specjax
from tests import fuzz
from tests.retention.test_reading import TEXT


@pytest.mark.parametrize("reader", fuzz.READERS)
def test_a_damaged_file_is_read_or_refused(reader, tmp_path):
    assert not fuzz.crashes(reader, 100, tmp_path)


@pytest.mark.parametrize(
    ("reader", "content", "message"),
    [
        ("logs", TEXT.encode("utf-16") + b"{", "line 5: not valid JSON"),
        ("prompts", b'{"prompt": "a", "response": {"choices": 1}}', "choices must be a list"),
        ("flags", b"--" + b"9" * 5000, "far too long"),
    ],
)
def test_what_longer_runs_found(reader, content, message, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(specjax.UserError, match=message):
        fuzz.READERS[reader][0](tmp_path / "file")
