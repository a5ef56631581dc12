import json
import sys

import pytest

from art_unsloth.backends.vllm_server import server_process
from tests.vllm_server.servers import USUAL_OPTIONS, StandIn

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*"]  # where vLLM is installed


@pytest.fixture(scope="session")
def server(tiny_qwen):
    """Its defaults would make every reply the same, if a request left anything to them."""
    defaults = {"temperature": 0.1, "top_k": 1, "top_p": 0.1, "min_p": 0.9}
    defaults |= {"repetition_penalty": 3.0, "eos_token_id": list(range(99))}
    options = [*USUAL_OPTIONS, "--override-generation-config", json.dumps(defaults)]
    with StandIn(tiny_qwen, options) as stand_in:
        yield stand_in


@pytest.fixture
def gpus(gpus_listed):
    """Makes nvidia-smi list GPUs of these sizes in GiB."""
    return lambda *sizes: gpus_listed(*(("RTX", gib, 8.6) for gib in sizes))


@pytest.fixture
def vllm_program(tmp_path_factory, monkeypatch):
    """Puts Python source in the place of the `vllm` program."""
    program = tmp_path_factory.mktemp("programs") / "vllm"
    monkeypatch.setattr(server_process, "find_vllm", lambda: str(program))

    def install(source):
        program.write_text(f"#!{sys.executable}\n{source}")
        program.chmod(0o755)
        return program

    return install
