"""Runs llama.cpp's server on the loopback address, behind a key that only we know."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from art_unsloth.children import dying_with_parent, is_healthy
from art_unsloth.errors import InputError

_START_SECONDS = 600


@dataclass(frozen=True)
class LlamaServer:
    url: str  # without /v1
    key: str
    is_running: Callable[[], bool]


def find_program(name: str) -> str:
    if not (program := shutil.which(name)):
        raise InputError(
            f"{name} is not on PATH.",
            "Install llama.cpp: `conda install -c conda-forge llama.cpp`, "
            "`brew install llama.cpp`, or a build from https://github.com/ggml-org/llama.cpp/releases.",
        )
    return program


@contextmanager
def llama_server(model: Path, options: Sequence[object] = ()) -> Iterator[LlamaServer]:
    """On Linux the server also dies with the thread that started it, even after kill -9."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, key = free.getsockname()[1], secrets.token_hex(16)
    command = [find_program("llama-server"), "-m", model, "--host", "127.0.0.1", "--port", port]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_ARG_")}
    # By default it caches up to 8 GiB of prompts. Older releases would refuse this as a flag.
    environment |= {"LLAMA_ARG_CACHE_RAM": "0", "LLAMA_API_KEY": key}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [*map(str, (*command, *options))],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            preexec_fn=dying_with_parent(),
        ) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not is_healthy("127.0.0.1", port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    said = " ".join(log.read().decode(errors="replace").splitlines()[-4:])
                    fix = "Check that the file is a whole GGUF model, and that it fits the memory."
                    raise InputError(f"llama-server did not start with {model}: {said}", fix)
                time.sleep(0.05)
            yield LlamaServer(f"http://127.0.0.1:{port}", key, lambda: process.poll() is None)
        finally:
            process.kill()
