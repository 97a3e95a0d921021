import json

import pytest

import retention
from launch.retention_verbs import main


@pytest.fixture(scope="session")
def traffic():
    return retention.synthetic_trace(seed=7, seconds=1500)


@pytest.fixture
def jsonl(tmp_path):
    """Writes rows, or ready-made lines, to a file."""

    def write(rows, name="log.jsonl"):
        path = tmp_path / name
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        path.write_text("".join(f"{line}\n" for line in lines))
        return path

    return write


class Command:
    def __init__(self, capsys):
        self.capsys = capsys

    def text(self, *arguments):
        status, output = main(list(map(str, arguments))), self.capsys.readouterr()
        assert status == 0, output.err
        return output.out

    def json(self, *arguments):
        return json.loads(self.text(*arguments, "--json"))

    def error(self, *arguments):
        status, output = main(list(map(str, arguments))), self.capsys.readouterr()
        assert (status, output.out) == (1, "")
        return output.err


@pytest.fixture
def command(capsys):
    return Command(capsys)
