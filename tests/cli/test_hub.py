"""Names on the Hub, for which a server on loopback stands in."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.cli.test_models import CONFIG
from yafsdp_compile.cli.models import find_model

pytestmark = pytest.mark.extras
constants = pytest.importorskip("huggingface_hub.constants")

BODY = json.dumps(CONFIG).encode()
ERRORS = {"gated": (403, "GatedRepo"), "missing": (404, "RepoNotFound"), "adapter": (404, "EntryNotFound")}


@pytest.fixture
def requests(tmp_path, monkeypatch):
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            status, code = ERRORS.get(self.path.split("/")[2], (200, None))
            self.send_response(status)
            found = {"ETag": '"1"', "X-Repo-Commit": "a" * 40, "Content-Length": len(BODY)}
            for name, value in ({"X-Error-Code": code, "Content-Length": 0} if code else found).items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(BODY)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield asked
        server.shutdown()


def test_only_the_config_is_fetched_and_the_cache_then_serves(requests, monkeypatch):
    assert find_model("owner/model").layers == 3
    assert set(requests) == {"/owner/model/resolve/main/config.json"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_model("owner/model").name == "owner/model"
    with pytest.raises(ValueError, match="cannot be reached"):
        find_model("owner/other")


@pytest.mark.parametrize(
    ("name", "cause"), [("gated", "gated"), ("missing", "no such model"), ("adapter", "base model")]
)
def test_a_refusal_names_its_cause(requests, name, cause):
    with pytest.raises(ValueError, match=cause):
        find_model(f"owner/{name}")


def test_a_mistyped_path_stays_on_this_machine(requests, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for path in ("models/lama", "./other/lama", "lama3-8b"):
        with pytest.raises(ValueError, match="neither a preset nor a path"):
            find_model(path)
    assert not requests
