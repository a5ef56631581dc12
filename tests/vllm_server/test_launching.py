"""Starting `vllm serve`, and ending it however its starter ends."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest

import art_unsloth as au
from art_unsloth.backends.vllm_server.connection import Connection, sampler_options
from art_unsloth.backends.vllm_server.server_process import vllm_serve
from art_unsloth.errors import InputError, RunError
from tests.conftest import ROOT
from tests.vllm_server.servers import parsed_by_vllm

# Like vLLM it has an engine for a child, and this one does not end when it is asked to.
WITH_AN_ENGINE = """
import http.server, json, os, subprocess, sys
engine = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"])
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": sys.argv[2], "max_model_len": 99}]}).encode())
names = ("VLLM_API_KEY", "CUDA_VISIBLE_DEVICES", "VLLM_USE_FLASHINFER_SAMPLER")
seen = {name: os.environ.get(name) for name in names}
with open(sys.argv[0] + ".json", "w") as note:
    json.dump({"arguments": sys.argv[1:], "pids": [os.getpid(), engine.pid], **seen}, note)
port = int(sys.argv[sys.argv.index("--port") + 1])
http.server.HTTPServer(("127.0.0.1", port), Handler).serve_forever()
"""


def noted(program):
    return json.loads(program.with_suffix(".json").read_text())


def all_end(pids):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 15
    while any(map(is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(is_alive, pids))


@pytest.mark.slow
def test_vllm_takes_the_command_line_and_the_key_is_not_in_it(vllm_program):
    program = vllm_program(WITH_AN_ENGINE)
    changes = {"lora.r": 24, "model.dtype": "float16", "model.gpu_memory_utilization": 0.6}
    with vllm_serve("a/b", sampler_options(au.load_config("qwen-7b", changes), 700), key="hush"):
        seen = noted(program)
    assert seen["VLLM_API_KEY"] == "hush" and "hush" not in " ".join(seen["arguments"])
    assert seen["VLLM_USE_FLASHINFER_SAMPLER"] == "0"  # or it would need a CUDA toolkit
    assert all_end(seen["pids"])
    wanted = {
        "model_tag": "a/b",
        "host": "127.0.0.1",
        "enable_lora": True,
        "max_lora_rank": 32,
        "quantization": "bitsandbytes",
        "dtype": "float16",
        "max_model_len": 700,
        "gpu_memory_utilization": 0.6,
        "generation_config": "vllm",
        "logprobs_mode": "raw_logprobs",
    }
    assert parsed_by_vllm(seen["arguments"], list(wanted)) == wanted


def test_the_server_and_its_engine_end_with_a_starter_that_is_killed(vllm_program):
    program = vllm_program(WITH_AN_ENGINE)
    source = (
        "import sys\nfrom art_unsloth.backends.vllm_server import server_process\n"
        f"server_process.find_vllm = lambda: {str(program)!r}\n"
        "with server_process.vllm_serve('model', []):\n"
        "    print('torch' in sys.modules, flush=True)\n    input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], cwd=ROOT, **pipes) as starter:
        assert starter.stdout.readline() == b"False\n"
        starter.kill()
    assert all_end(noted(program)["pids"])


def test_a_failed_start_shows_the_first_error_and_the_end_of_the_log(vllm_program):
    vllm_program(
        "import os\nprint('ValueError: no room for the KV cache', *range(50), sep='\\n')\n"
        "raise SystemExit('gave up with ' + os.environ['VLLM_API_KEY'])"
    )
    with pytest.raises(RunError) as failure, vllm_serve("model", [], key="hush"):
        pass
    assert "no room for the KV cache" in str(failure.value)
    assert "gave up with [key]" in str(failure.value)


def test_a_server_is_asked_to_end_before_it_is_killed(vllm_program):
    on_term = "lambda *_: sys.exit(open(sys.argv[0] + '.ended', 'w').close())"
    program = vllm_program(f"import signal\nsignal.signal(15, {on_term}){WITH_AN_ENGINE}")
    with vllm_serve("model", []):
        pass
    assert program.with_suffix(".ended").exists() and all_end(noted(program)["pids"])


def test_a_port_that_is_taken_is_refused():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(InputError, match="cannot listen"),
        vllm_serve("model", [], port=taken.getsockname()[1]),
    ):
        pass


def test_a_runs_own_server_is_started_again_on_its_gpu(vllm_program, gpus, monkeypatch):
    gpus(*[16] * 8)
    program = vllm_program(WITH_AN_ENGINE)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    with ExitStack() as cleanup:
        server = Connection(au.load_config("qwen-7b", {"grpo.vllm_mode": "server"}), 64, cleanup)
        first = noted(program)
        psutil.Process(first["pids"][0]).kill()
        assert all_end(first["pids"])
        server.patiently(lambda: server.client.ask("/health"))
        second = noted(program)
    assert second["pids"] != first["pids"] and all_end(second["pids"])
    assert first["CUDA_VISIBLE_DEVICES"] == second["CUDA_VISIBLE_DEVICES"] == "7"


@pytest.mark.parametrize(("capability", "is_fixed"), [(7.5, True), (8.6, False)])
def test_a_server_on_a_gpu_without_bfloat16_gets_the_float16_worker(
    vllm_program, gpus_listed, capability, is_fixed
):
    gpus_listed(("the trainer's", 24, 8.9), ("the server's", 16, capability))
    program = vllm_program(WITH_AN_ENGINE)
    with ExitStack() as cleanup:
        Connection(au.load_config("qwen-7b", {"grpo.vllm_mode": "server"}), 64, cleanup)
        server = psutil.Process(noted(program)["pids"][0])
        assert ("--worker-extension-cls" in server.cmdline()) == is_fixed
        assert str(ROOT) in server.environ()["PYTHONPATH"].split(os.pathsep)
