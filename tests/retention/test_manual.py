"""The manual's Python examples run, in order."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_python_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for page in ("retention.md", "retention_deployment.md"):
        for example in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.S):
            exec(example, names)
    assert max(names["capped"].timeouts) == 60
    assert names["timeouts"] == [names["result"].timeouts[0]] * 3
    assert names["ranges"][0]["duration_ms"] == 1000 * names["result"].timeouts[1]
