"""An export's model card, and its upload to a mock of the hub on loopback."""

import base64
import http.server
import json
import threading

import huggingface_hub
import pytest

import specjax
from specjax.formats.stored import save_drafter
from tests import tiny

TRAINING = {
    "recipe": "<b>|`x`",
    "step": 1200,
    "corpus_answers": 3000,
    "corpus_answer_tokens": 45000,
    "acceptance_length": 2.345,
}


class Hub(http.server.BaseHTTPRequestHandler):
    """The routes that huggingface_hub takes to make a repository and commit small files."""

    def log_message(self, *_):
        pass

    def answer(self, status, document=None, **headers):
        body = json.dumps(document).encode() if document else b""
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_HEAD(self):
        self.answer(404, X_Error_Code="EntryNotFound")

    def do_POST(self):
        body, own = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.headers.get("Authorization") != "Bearer hf_right":
            return self.answer(401, {"error": "Invalid credentials"})
        if self.path == "/api/repos/create":
            own.created = json.loads(body)
            return self.answer(200, {"url": f"{own.url}/team/drafter"})
        if "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer(200, {"files": [f | mode for f in json.loads(body)["files"]]})
        if "/commit/" in self.path:
            files = [
                row["value"] for row in map(json.loads, body.splitlines()) if row["key"] == "file"
            ]
            own.files = {file["path"]: base64.b64decode(file["content"]) for file in files}
            return self.answer(
                200, {"commitUrl": f"{own.url}/team/drafter/commit/1", "commitOid": "1"}
            )
        return self.answer(200, {"errors": [], "warnings": []})  # It validates the card.


@pytest.fixture
def hub(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        constants = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "hf_right")
        yield server
        server.shutdown()


@pytest.fixture
def export(target, tmp_path):
    blueprint = tiny.block(target, layers=1)
    drafter = tiny.drafter(target, blueprint, True)
    save_drafter(tmp_path / "run", blueprint, drafter, target, TRAINING)
    return lambda **more: specjax.export_drafter(
        target=target, drafter=tmp_path / "run", format="zlab", output=tmp_path / "out", **more
    )


def test_only_the_export_and_its_card_are_pushed_and_privately(export, hub, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("private")
    assert export(push_to_hub="team/drafter").pushed.endswith("/commit/1")
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    assert hub.files == {
        name: (tmp_path / "out" / name).read_bytes()
        for name in ("README.md", "config.json", "model.safetensors")
    }
    card = huggingface_hub.ModelCard(hub.files["README.md"].decode())
    assert "speculative-decoding" in card.data.tags and card.data.base_model is None
    assert all(fact in card.text for fact in ("tiny", "3,000 answers", "1,200 steps", "2.35 at"))
    assert "<b>" not in card.text and "|`" not in card.text
    assert not any(str(tmp_path.parent).encode() in file for file in hub.files.values())


def test_a_refused_push_keeps_the_export_and_a_readme_of_the_users_stays(
    export, hub, tmp_path, monkeypatch
):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/README.md").write_text("mine")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with (
        pytest.warns(specjax.UserNotice, match="README.md is not ours"),
        pytest.raises(specjax.UserError, match="The export is written, but could not be pushed"),
    ):
        export(push_to_hub="team/drafter")
    assert (tmp_path / "out/README.md").read_text() == "mine"
    assert (tmp_path / "out/model.safetensors").exists()
