"""A stand-in for the W&B server on loopback, enough for the real client."""

import gzip
import json
import os
import re
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

API_KEY = "k" * 40
ENTITY = "tester"


def isolate_wandb(monkeypatch, home, url):
    """Log out, and point every address and folder of the client at `url` and `home`."""
    for name in list(os.environ):
        if name.startswith("WANDB_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    home.mkdir(exist_ok=True)
    monkeypatch.chdir(home)  # the client also reads ./wandb/settings
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("NETRC", str(home / ".netrc"))
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(home / kind.lower()))
    monkeypatch.setenv("WANDB_BASE_URL", url)
    monkeypatch.setenv("WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL", url)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


@dataclass
class StoredRun:
    fields: dict = field(default_factory=dict)  # as last upserted: displayName, tags, config...
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    exit_code: int | None = None


class WandbServer(ThreadingHTTPServer):
    """Use it in a `with` block. Set `status` to refuse requests, or `hangs` to answer none."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = defaultdict(StoredRun)
        self.paths = []  # of every request
        self.pages = []  # the range of `_step` of every request for history
        self.status = 200
        self.hangs = False
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def answer(self, path, body):
        if path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
            return {"data": self.graphql(operation, request.get("variables") or {})}
        if match := re.fullmatch(r"/files/.+/(.+)/file_stream", path):
            self.stream(self.runs[match[1]], json.loads(body))
        elif match := re.fullmatch(r"/upload/(.+?)/(.+)", path):
            self.runs[match[1]].files[match[2]] = body
        return {}

    def stream(self, run, update):
        files = update.get("files", {})
        if chunk := files.get("wandb-history.jsonl"):
            rows = [json.loads(line) for line in chunk["content"]]
            run.history[chunk["offset"] : chunk["offset"] + len(rows)] = rows
        if chunk := files.get("wandb-summary.json"):
            run.summary = json.loads(chunk["content"][-1])
        run.exit_code = update.get("exitcode", run.exit_code)

    def graphql(self, operation, variables):
        match operation:
            case "Viewer":
                return {"viewer": {"id": "1", "entity": ENTITY, "username": ENTITY}}
            case "RunResumeStatus":
                known = variables["name"] in self.runs
                return {"model": {"bucket": self.bucket(variables["name"]) if known else None}}
            case "UpsertBucket":
                name = variables.get("name") or variables["id"]
                self.runs[name].fields |= {k: v for k, v in variables.items() if v is not None}
                return {"upsertBucket": {"bucket": self.bucket(name)}}
            case "CreateRunFiles":
                files = [
                    {"name": name, "uploadUrl": f"{self.url}/upload/{variables['run']}/{name}"}
                    for name in variables["files"]
                ]
                return {"createRunFiles": {"uploadHeaders": [], "files": files}}
            case "ArtifactType":
                return {"project": None}
            case "CreateArtifact":  # "already here", so a table is uploaded once, as a run file
                return {"createArtifact": {"artifact": {"id": "1", "state": "COMMITTED"}}}
            case "Run" | "RunHistoryKeys" | "RunParquetHistory" | "HistoryPage":
                name = variables.get("name") or variables.get("runName") or variables["run"]
                known = name in self.runs
                return {
                    "project": {"run": self.read(operation, name, variables) if known else None}
                }
        return {}

    def read(self, operation, name, variables):
        """What `wandb.Api` asks of a run whose history has not been exported to Parquet."""
        rows = list(self.runs[name].history)
        match operation:
            case "RunHistoryKeys":
                return {"historyKeys": {"lastStep": rows[-1]["_step"]} if rows else None}
            case "RunParquetHistory":
                live = [{"_step": row["_step"]} for row in rows]
                return {"parquetHistory": {"parquetUrls": [], "liveData": live}}
            case "HistoryPage":
                page = range(variables["minStep"], variables["maxStep"])
                self.pages.append(page)
                return {"history": [json.dumps(row) for row in rows if row["_step"] in page]}
        return {"id": name, "name": name, "projectId": "1", "state": "running"}

    def bucket(self, name):
        run = self.runs[name]
        return {
            "id": name,
            "name": name,
            "displayName": run.fields.get("displayName"),
            "project": {"name": run.fields.get("project"), "entity": {"name": ENTITY}},
            "config": run.fields.get("config", "{}"),
            "wandbConfig": '{"t": 1}',  # its presence tells the client that the run has started
            "summaryMetrics": json.dumps(run.summary),
            "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
            "historyLineCount": len(run.history),
            "eventsTail": "[]",
            "eventsLineCount": 0,
            "logLineCount": 0,
        }


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        server = self.server
        server.paths.append(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        if server.hangs:
            server.closing.wait()
            return
        status = server.status
        answer = server.answer(self.path, body) if status == 200 else {"error": "refused"}
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass
