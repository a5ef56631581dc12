"""A stand-in for the Hugging Face hub on loopback, for the real clients in this process."""

import functools
import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants
from huggingface_hub.utils import _http

COMMIT = "a" * 40


@contextmanager
def stand_in_hub(monkeypatch, cache):
    """Every repository has the `files`. Set `refusal` to a status and headers to get none."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.files, hub.refusal, hub.url = {}, None, f"http://127.0.0.1:{hub.server_port}"
        hub.commits, hub.upload = {}, functools.partial(_upload, hub)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(_http, "_GLOBAL_CLIENT", None)  # one that has not read the proxies yet
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


def _upload(hub, folder):
    """Makes its files those of the main branch. Returns the commit, which stays reachable."""
    hub.files = {file.name: file.read_bytes() for file in folder.iterdir()}
    hub.commits[commit := f"{len(hub.commits) + 1:040}"] = hub.files
    return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        *_, revision, name = self.path.partition("?")[0].split("/")
        commits = self.server.commits
        commit = revision if revision in commits else max(commits, default=COMMIT)
        body = commits.get(commit, self.server.files).get(name, "")
        body = body.encode() if isinstance(body, str) else body
        tag = hashlib.sha256(body).hexdigest()[:32]
        found = (200, {"ETag": tag}) if body else (404, {"X-Error-Code": "EntryNotFound"})
        status, headers = self.server.refusal or found
        self.send_response(status)
        for key, value in {**headers, "X-Repo-Commit": commit, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
