"""A Transformers model in a child process.

Unsloth rewrites Transformers' model classes for its whole process, and has to be imported before
them. A child is out of its reach, and keeps torch out of `check` and the dashboard.
"""

import asyncio
import json
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from art_unsloth.config.schema import JudgeSettings
from art_unsloth.errors import InputError
from art_unsloth.model_files import read_model_json
from art_unsloth.rewards.judges.replies import NoReplyError, Reply
from art_unsloth.types import Message

_CHILD = Path(__file__).with_name("local_child.py")


class LocalModel:
    """Its files are looked for at once, and its weights are loaded by the first request."""

    def __init__(self, kind: str, name: str, device: str) -> None:
        try:
            self.config = read_model_json(name, "config.json")
        except InputError as error:
            raise InputError(error.problems[0].cause, error.problems[0].fix) from error
        if "model_type" not in self.config:
            fix = "Name a Transformers model, by its hub id or its folder."
            raise InputError(f"{name} has no config.json with a model_type.", fix)
        self._name, self._command = name, [sys.executable, "-P", str(_CHILD), kind, name, device]
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    async def request(self, **fields: Any) -> Any:
        return await asyncio.to_thread(self._exchange, fields)

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.wait()

    def _exchange(self, request: dict[str, Any]) -> Any:
        with self._lock:
            process = self._process = self._process or subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,  # it ends when this closes, however this process ends
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,  # out of Ctrl-C's reach, so that the step can be saved
            )
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):  # its last words say why
                print(json.dumps(request), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline() or '{"fatal": "its process was killed"}')
            if "fatal" in answer:
                self.close()
                fix = "Check its name, its device and the free memory."
                raise InputError(f"The model {self._name} does not run: {answer['fatal']}", fix)
        if "error" in answer:
            raise NoReplyError(answer["error"])
        return answer["result"]


class LocalChat:
    def __init__(self, settings: JudgeSettings, kind: str = "chat", **sampling: float) -> None:
        self._model = LocalModel(kind, settings.model or "", settings.device)
        self._options = {"max_tokens": settings.max_tokens, **sampling}
        self.close = self._model.close

    async def complete(self, messages: list[Message], schema: dict[str, Any]) -> Reply:
        return Reply(*await self._model.request(messages=messages, schema=schema, **self._options))
