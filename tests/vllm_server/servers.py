"""Stand-in servers as processes of their own. vLLM is imported once, and each is a fork."""

import multiprocessing
import os
import socket
import time
from contextlib import suppress

import httpx

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.vllm_server.stand_in"])
USUAL_OPTIONS = ("--enable-lora", "--max-model-len", "512")
TAKES_ADAPTERS = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


def _serve(command_line, environment, ignores_adapters):
    from tests.vllm_server import stand_in

    os.environ.update(environment)
    stand_in.serve(command_line, ignores_adapters)


def parsed_by_vllm(command_line, names):
    ours, theirs = _FORKS.Pipe()
    process = _FORKS.Process(target=_send_parsed, args=(command_line, names, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        process.join()


def _send_parsed(command_line, names, pipe):
    from tests.vllm_server import stand_in

    parsed = vars(stand_in.parse(command_line))
    pipe.send({name: parsed[name] for name in names})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class StandIn:
    def __init__(self, model, options=USUAL_OPTIONS, environment=TAKES_ADAPTERS, deaf=False):
        """A `deaf` one takes adapters, and samples the base model all the same."""
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command_line = ["serve", str(model), "--host", "127.0.0.1", "--port", str(port), *options]
        self._arguments = (command_line, environment, deaf)

    def __enter__(self):
        self.start()
        self.wait()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self.process = _FORKS.Process(target=_serve, args=self._arguments, daemon=True)
        self.process.start()

    def wait(self):
        while self.process.is_alive():
            with suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/health", trust_env=False).raise_for_status()
            time.sleep(0.05)
        raise AssertionError("the stand-in did not start")

    def kill(self):
        self.process.kill()
        self.process.join()

    def adapters(self):
        gpus = httpx.get(f"{self.url}/v1/models", trust_env=False).json()["data"]
        return [gpu["id"] for gpu in gpus if gpu["parent"]]

    @property
    def settings(self):
        return {"grpo__vllm_mode": "server", "grpo__vllm_server_base_url": self.url}
