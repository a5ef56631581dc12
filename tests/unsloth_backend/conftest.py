import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe

import pytest

from tests.conftest import ROOT
from tests.tiny_models import save_tiny_model

# Triton's interpreter takes its time by the token and by the weight.
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.12,
}
_PATIENCE_SECONDS = 900


class GpuProcess:
    """Calling it runs a module-level function under Unsloth, and returns or raises what it did."""

    def __init__(self, folder):
        self.working_folder, self.hub_cache = folder / "work", folder / "hub"
        self.working_folder.mkdir()
        self._log = folder / "log.txt"
        self._connection, theirs = Pipe()
        environment = {
            **os.environ,
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",  # a pool of threads does not survive a fork
            "XDG_CACHE_HOME": str(folder / "cache"),
            "HF_HUB_CACHE": str(self.hub_cache),
            "HF_HUB_OFFLINE": "1",
            "TMPDIR": str(folder),
        }
        module = "tests.unsloth_backend.gpu_process"
        with self._log.open("a") as log, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", module, folder, str(theirs.fileno())],
                cwd=self.working_folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def __call__(self, function, *arguments, **options):
        try:
            self._connection.send_bytes(pickle.dumps((function, arguments, options)))
            if not self._connection.poll(_PATIENCE_SECONDS):
                self.stop()  # or its late answer would be taken for the next one
            result = pickle.loads(self._connection.recv_bytes())
        finally:
            print(self._log.read_text(errors="replace"))  # pytest shows it on a failure
            self._log.write_text("")
        if isinstance(result, Exception):
            raise result
        return result

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


@pytest.fixture(scope="session")
def on_gpu(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("Unsloth and vLLM are installed on Linux only")
    process = GpuProcess(tmp_path_factory.mktemp("gpu"))
    yield process
    process.stop()


@pytest.fixture(scope="session")
def small_qwen(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("small-qwen2"), "qwen2", **SMALL)


@pytest.fixture(scope="session")
def small_llama(tmp_path_factory):
    """Only Llama gets the fused QKV kernel, and only a second layer needs its input's gradient."""
    sizes = SMALL | {"num_hidden_layers": 2}
    return save_tiny_model(tmp_path_factory.mktemp("small-llama"), "llama", **sizes)
