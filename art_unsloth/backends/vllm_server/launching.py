"""Starting stock `vllm serve`, for training and for `serve`. Nothing here loads torch."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from art_unsloth.backends.hardware import Gpu
from art_unsloth.children import is_healthy
from art_unsloth.config import Config
from art_unsloth.errors import InputError, RunError
from art_unsloth.extras import install_command
from art_unsloth.model_files import name_and_revision

KEY_VARIABLE = "VLLM_API_KEY"
# Unless this is 0, vLLM compiles FlashInfer's sampler as it starts, and dies without a CUDA
# toolkit. A request with a seed never uses that sampler.
SAMPLER_VARIABLE = "VLLM_USE_FLASHINFER_SAMPLER"
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_START_SECONDS = 3600  # a first start downloads the model and compiles its kernels
_LOG_BYTES = 2**16
_LOG_LINES = 12
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class VllmServer:
    url: str  # without /v1
    key: str | None = field(repr=False)
    _keeper: "subprocess.Popen[bytes]"
    _log: IO[bytes]

    def is_running(self) -> bool:
        return self._keeper.poll() is None

    def wait(self) -> None:
        """Returns when the server ends by itself."""
        self._keeper.wait()

    def log_end(self) -> str:
        """Its last lines, after the first error: the engine's is far above the server's own."""
        size = os.fstat(self._log.fileno()).st_size
        text = os.pread(self._log.fileno(), _LOG_BYTES, max(0, size - _LOG_BYTES))
        lines = [line for line in text.decode(errors="replace").splitlines() if line.strip()]
        earlier = [line for line in lines[:-_LOG_LINES] if "Error: " in line]
        said = "\n".join(f"    {line[:400]}" for line in (*earlier[:1], *lines[-_LOG_LINES:]))
        return said.replace(self.key, "[key]") if self.key else said


def lora_buffer_rank(rank: int) -> int:
    """The smallest of the ranks that vLLM takes which holds this one."""
    return next(each for each in _LORA_RANKS if each >= rank)


def engine_options(config: Config, context_length: int, gpu: Gpu | None = None) -> list[str]:
    """What makes vLLM hold the model as the trainer does, with room for its adapter.

    `GPU` is the one that it will run on, if that is in this machine.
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
    """Yields once it is healthy. It ends with the block or with this process, however that ends.

    Port 0 takes a free one. `environment` is laid over this process's own.
    """
    port = _free_port(host, port)
    command = [find_vllm(), "serve", model, "--host", host, "--port", str(port), *options]
    # Any user of the machine can read a process's arguments, so the key stays out of them.
    variables = {SAMPLER_VARIABLE: "0", **os.environ, "PATH": _search_path(), **(environment or {})}
    variables[KEY_VARIABLE] = key or ""
    # vLLM imports modules of ours, and a checkout is not installed.
    search = (os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3]))
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, search))
    keeper = [sys.executable, "-I", str(Path(__file__).with_name("keeper.py")), str(os.getpid())]
    near = _LOOPBACK_FOR.get(host, host)
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [*keeper, *command],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C is ours to act on
        ) as process,
    ):
        try:
            address = f"[{near}]" if ":" in near else near
            server = VllmServer(f"http://{address}:{port}", key, process, log)
            _wait_until_healthy(server, near, port)
            yield server
        finally:
            process.terminate()


def _search_path() -> str:
    """This Python's own programs come first, also when its environment is not activated."""
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])


def _free_port(host: str, port: int) -> int:
    """On a port that is taken, another server's health would pass for this one's."""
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
