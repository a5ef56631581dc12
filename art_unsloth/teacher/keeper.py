"""The process behind `SharedChat`. Its arguments are a listening socket and the model's fields."""

import asyncio
import json
import os
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from art_unsloth.errors import InputError
from art_unsloth.rewards.judges.endpoint import Endpoint
from art_unsloth.rewards.judges.judge import Judge
from art_unsloth.rewards.judges.local import LocalChat
from art_unsloth.rewards.judges.replies import Chat, NoReplyError
from art_unsloth.teacher.config import LLMRewardConfig
from art_unsloth.teacher.llama_server import Server, llama_server
from art_unsloth.teacher.models import judge_settings
from art_unsloth.teacher.question import read_score

_LONGEST_LINE = 2**28
_FIRST_CLIENT_SECONDS = 30


class Keeper:
    def __init__(self, cfg: LLMRewardConfig, cleanup: ExitStack) -> None:
        self._cfg, self._cleanup = cfg, cleanup
        self._judge: Judge | None = None
        self._server: Server | None = None
        self._answering: dict[asyncio.StreamWriter, asyncio.Task[None]] = {}
        self._clients, self._is_deserted = 0, asyncio.Event()

    async def serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_unix_server(self._attend, sock=listener, limit=_LONGEST_LINE)
        asyncio.get_running_loop().call_later(_FIRST_CLIENT_SECONDS, self._end_if_alone)
        await self._is_deserted.wait()
        server.close()
        self._cleanup.close()  # here, as the loop would wait for a call that is still running

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._is_deserted.is_set():
            writer.close()
            return
        self._clients += 1
        writer.write(b"+")
        # Answered on the side, so that a client's death is noticed during a long call too.
        with suppress(OSError):
            while (line := await reader.readline()).endswith(b"\n"):
                if "leave" in (request := json.loads(line)):
                    break
                self._answering[writer] = asyncio.create_task(self._answer(request, writer))
        self._clients -= 1
        self._end_if_alone()
        _send(writer, ending=None if self._clients else os.getpid())
        writer.close()
        self._answering.pop(writer, None)

    def _end_if_alone(self) -> None:
        if not self._clients:
            self._is_deserted.set()

    async def _answer(self, request: dict[str, Any], writer: asyncio.StreamWriter) -> None:
        try:
            if self._server and not self._server.is_running():  # as when memory ran out
                self._cleanup.close()
                self._judge = self._server = None
            self._judge = self._judge or Judge(self._load())
            _send(writer, text=await self._judge.ask(**request, read=_usable))
        except InputError as error:
            _send(writer, fatal=[error.problems[0].cause, error.problems[0].fix])
        except Exception as error:
            _send(writer, error=str(error) if isinstance(error, NoReplyError) else repr(error))

    def _load(self) -> Chat:
        cfg = self._cfg
        if cfg.backend == "qwen2_5_vl":
            settings = judge_settings(cfg, str(cfg.vlm_model_dir))
            model = LocalChat(settings, "vision", temperature=cfg.temperature, top_p=cfg.top_p)
            self._cleanup.callback(model.close)
            return model
        threads = min(cfg.n_threads, os.cpu_count() or 1)  # more than the cores is far slower
        layers = 999 if cfg.n_gpu_layers < 0 else cfg.n_gpu_layers
        options = ("-c", cfg.n_ctx, "-t", threads, "-ngl", layers, "--parallel", 1)
        server = self._cleanup.enter_context(llama_server(Path(cfg.model_path), options))
        self._server = server
        return Endpoint(judge_settings(cfg, "teacher", f"{server.url}/v1"), cfg.top_p, server.key)


def _usable(verdict: dict[str, Any]) -> str:
    read_score(verdict)
    return json.dumps(verdict)


def _send(writer: asyncio.StreamWriter, **fields: Any) -> None:
    writer.write(json.dumps(fields).encode() + b"\n")


if __name__ == "__main__":
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"127.0.0.1,{os.environ.get('no_proxy', '')}"
    with ExitStack() as _cleanup:
        _keeper = Keeper(LLMRewardConfig(**json.loads(sys.argv[2])), _cleanup)
        asyncio.run(_keeper.serve(socket.socket(fileno=int(sys.argv[1]))))
