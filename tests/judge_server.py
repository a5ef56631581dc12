"""An OpenAI-compatible endpoint on loopback, which answers as a test tells it to."""

import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Raw:
    status: int = 200
    body: str = "{}"
    headers: dict = field(default_factory=dict)
    delay: float = 0


class JudgeServer(ThreadingHTTPServer):
    """`answer` gets the material, and returns a verdict, the reply's text or a Raw response."""

    request_queue_size = 128

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.requests = answer, []
        self.current = threading.local()  # its `body` is the request that `answer` is called for
        url = f"http://127.0.0.1:{self.server_port}/v1"
        self.settings = {"judge__model": "stand-in", "judge__base_url": url}
        self.options = ["--set=judge.model=stand-in", f"--set=judge.base_url={url}"]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that timed out has hung up."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({**body, "at": time.monotonic(), "headers": self.headers})
        self.server.current.body = body
        asked = body["messages"][-1]["content"]  # plain text asks only whether the judge is there
        answer = self.server.answer(json.loads(asked) if asked.startswith("{") else {})
        if not isinstance(answer, Raw):
            message = {"content": answer if isinstance(answer, str) else json.dumps(answer)}
            usage = {"prompt_tokens": 100, "completion_tokens": 10}
            answer = Raw(body=json.dumps({"choices": [{"message": message}], "usage": usage}))
        time.sleep(answer.delay)
        self.send_response(answer.status)
        for name, value in {"Content-Type": "application/json", **answer.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer.body.encode())

    def log_message(self, *_):
        pass
