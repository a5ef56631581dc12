"""Starting stock `vllm serve`, for training and for `serve`. Nothing here loads torch."""

import os
import shutil
import signal
import socket
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import psutil

from art_unsloth.backends.hardware import Gpu
from art_unsloth.children import Child, is_healthy
from art_unsloth.config import Config
from art_unsloth.errors import InputError, RunError, describe
from art_unsloth.extras import install_command
from art_unsloth.model_files import name_and_revision

KEY_VARIABLE = "VLLM_API_KEY"
# Unless this is 0, vLLM compiles FlashInfer's sampler as it starts, and dies without a CUDA
# toolkit. A request with a seed never uses that sampler.
SAMPLER_VARIABLE = "VLLM_USE_FLASHINFER_SAMPLER"
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_START_SECONDS = 3600  # a first start downloads the model and compiles its kernels
_STOP_SECONDS = 10
_LOG_BYTES = 2**16
_LOG_LINES = 12
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class VllmServer:
    url: str  # without /v1
    key: str | None = field(repr=False)
    _child: Child
    _log: IO[bytes]

    def is_running(self) -> bool:
        return self._child.process.poll() is None

    def log_end(self) -> str:
        """The log's first error and last lines. The engine's error comes far above the server's."""
        size = os.fstat(self._log.fileno()).st_size
        text = os.pread(self._log.fileno(), _LOG_BYTES, max(0, size - _LOG_BYTES))
        lines = [line for line in text.decode(errors="replace").splitlines() if line.strip()]
        earlier = [line for line in lines[:-_LOG_LINES] if "Error: " in line]
        said = "\n".join(f"    {line[:400]}" for line in (*earlier[:1], *lines[-_LOG_LINES:]))
        return said.replace(self.key, "[key]") if self.key else said


def lora_buffer_rank(rank: int) -> int:
    """The smallest value of --max-lora-rank that vLLM accepts and that holds this rank."""
    return next(each for each in _LORA_RANKS if each >= rank)


def engine_options(config: Config, context_length: int, gpu: Gpu | None = None) -> list[str]:
    """The options that make vLLM load the model as the trainer does, with room for its adapter.

    `gpu` is the GPU that vLLM will run on, if that is in this machine.
    """
    model = config.model
    options = ["--enable-lora", "--max-lora-rank", str(lora_buffer_rank(config.lora.r))]
    options += ["--max-model-len", str(context_length)]
    if revision := name_and_revision(model.source)[1]:
        options += ["--revision", revision, "--tokenizer-revision", revision]
    # vLLM's LoRA kernels take 16-bit types only.
    options += ["--dtype", "auto" if model.dtype == "float32" else model.dtype]
    if model.load_in_4bit:
        options += ["--quantization", "bitsandbytes"]
        if gpu and not gpu.has_bfloat16:
            options += ["--worker-extension-cls", f"{__package__}.float16_worker.Extension"]
    if model.gpu_memory_utilization is not None:
        options += ["--gpu-memory-utilization", str(model.gpu_memory_utilization)]
    return options


def find_vllm() -> str:
    if not (program := shutil.which("vllm", path=_search_path())):
        raise InputError("vLLM is not installed.", f"Run `{install_command('gpu')}`.")
    return program


@contextmanager
def vllm_serve(
    model: str,
    options: Sequence[str],
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    key: str | None = None,
    environment: Mapping[str, str] | None = None,
) -> Iterator[VllmServer]:
    """Yields the server once it is healthy. It ends with the block, or if this process is killed.

    Port 0 picks a free port. `environment` is added to this process's variables.
    """
    port = _free_port(host, port)
    command = [find_vllm(), "serve", model, "--host", host, "--port", str(port), *options]
    # Any user of the machine can read a process's arguments, so the key stays out of them.
    variables = {SAMPLER_VARIABLE: "0", **os.environ, "PATH": _search_path(), **(environment or {})}
    variables[KEY_VARIABLE] = key or ""
    # vLLM imports modules of ours, and a checkout is not installed.
    search = (os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3]))
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, search))
    near = _LOOPBACK_FOR.get(host, host)
    address = f"[{near}]" if ":" in near else near
    with tempfile.TemporaryFile() as log, closing(Child(variables, log)) as child:
        child.submit(_run_server, command)
        server = VllmServer(f"http://{address}:{port}", key, child, log)
        try:
            _wait_until_healthy(server, near, port)
            yield server
        finally:
            if server.is_running():  # let vLLM clean up, before closing the child kills it
                with suppress(psutil.Error, subprocess.TimeoutExpired):
                    for process in psutil.Process(child.process.pid).children():
                        process.terminate()
                        child.process.wait(_STOP_SECONDS)


def _run_server(command: list[str]) -> None:
    """Runs in the child. vLLM's engine holds the GPU, and must not outlive its server."""
    try:
        subprocess.run(command)
    except OSError as error:
        print(describe(error), flush=True)
    os.killpg(0, signal.SIGKILL)


def _search_path() -> str:
    """This Python's own programs come first, also when its environment is not activated."""
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])


def _free_port(host: str, port: int) -> int:
    """Refuses a port in use, where another server would answer our health check."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as listener:
            return int(listener.getsockname()[1])
    except (OSError, OverflowError) as error:
        cause = f"vLLM cannot listen on port {port} of {host}: {error}"
        raise InputError(cause, "Choose another port or host.") from error


def _wait_until_healthy(server: VllmServer, host: str, port: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not is_healthy(host, port):
        if not server.is_running() or time.monotonic() > deadline:
            late = f" within {_START_SECONDS // 60} minutes" if server.is_running() else ""
            raise RunError(
                f"`vllm serve` did not start{late}. Its log ends:\n{server.log_end()}",
                "If it lacks memory, close other programs on its GPU, or change "
                "model.gpu_memory_utilization or model.max_seq_length. Otherwise run `doctor`.",
            )
        time.sleep(0.1)
