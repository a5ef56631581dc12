import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

LAUNCHER = Path(__file__).parents[2] / "train_agent.py"


class RefusingHub(BaseHTTPRequestHandler):
    """A model's name is the error code that it is refused with."""

    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", self.path.split("/")[2])
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with HTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("model", "offline", "said"),
    [
        ("me/GatedRepo", "0", "Accept its licence"),
        ("me/RepoNotFound", "0", "Check the spelling"),
        ("me/any", "1", "Check the connection"),
    ],
)
def test_a_model_out_of_reach_exits_with_2(hub, tmp_path, model, offline, said):
    # A process of its own, as the hub's client reads these when it is imported.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
    environment |= {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": offline}
    environment["no_proxy"] = "127.0.0.1"
    command = [sys.executable, LAUNCHER, "--model", model, "--max-samples", "5"]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "Error: model.name: " in done.stderr
    assert said in done.stderr
    assert "Traceback" not in done.stderr
