"""What `check` says about a server, with no weights loaded."""

import pytest

import art_unsloth as au
from art_unsloth.config.loading import assemble
from art_unsloth.preflight.memory.estimates import plan_memory
from art_unsloth.preflight.memory.plan import KNOWN_SHAPES, Load, Target
from tests.runs_on_disk import short_run
from tests.vllm_server.servers import TAKES_ADAPTERS, USUAL_OPTIONS, StandIn, free_port

URL = "grpo.vllm_server_base_url"


def problems(model, **changes):
    return "\n".join(map(str, au.check(short_run(model, **changes)).problems))


@pytest.mark.slow
def test_a_good_server_passes_and_is_left_as_it_was(tiny_qwen, server, tmp_path):
    settings = server.settings | {"grpo__vllm_server_base_url": f"{server.url}/v1/"}
    assert problems(tiny_qwen, **settings, grpo__vllm_adapter_dir=tmp_path) == ""
    assert server.adapters() == [] and list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_all_that_does_not_match_is_named_at_once(tiny_llama, server):
    found = problems(tiny_llama, **server.settings, lora__r=24, model__max_seq_length=600)
    assert "holds another model" in found
    assert problems(tiny_llama, **server.settings, eval__temperature=2.5).startswith("eval.temp")
    assert "--max-model-len 600" in found
    assert "lora.r: " in found and "--max-lora-rank 32" in found


@pytest.mark.slow
def test_a_folder_that_the_server_cannot_see_or_we_cannot_write(tiny_qwen, server, tmp_path):
    settings = server.settings | {"grpo__vllm_adapter_dir": tmp_path / "shared"}
    found = problems(tiny_qwen, **settings, grpo__vllm_server_adapter_dir=tmp_path / "unmounted")
    assert found.startswith("grpo.vllm_adapter_dir: The server cannot see")
    (tmp_path / "shared").rmdir()
    (tmp_path / "shared").touch()
    assert "cannot be written" in problems(tiny_qwen, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "environment", "fix"),
    [
        (USUAL_OPTIONS, {}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        (USUAL_OPTIONS[1:], TAKES_ADAPTERS, "Start it with --enable-lora"),
    ],
)
def test_a_server_that_takes_no_adapters(tiny_qwen, options, environment, fix):
    with StandIn(tiny_qwen, options, environment) as server:
        assert fix in problems(tiny_qwen, **server.settings)


@pytest.mark.slow
def test_the_key_comes_from_the_environment(tiny_qwen, monkeypatch):
    with StandIn(tiny_qwen, environment=TAKES_ADAPTERS | {"VLLM_API_KEY": "x"}) as server:
        for key, said in {"": "wants a key", "wrong": "refuses", "né": "characters"}.items():
            monkeypatch.setenv("VLLM_API_KEY", key)
            assert said in problems(tiny_qwen, **server.settings)
        monkeypatch.setenv("VLLM_API_KEY", "x")
        assert problems(tiny_qwen, **server.settings) == ""
        assert "--max-lora-rank 32" in problems(tiny_qwen, **server.settings, lora__r=24)


def test_an_absent_server_comes_with_the_command_that_starts_it(tiny_qwen):
    url = f"http://127.0.0.1:{free_port()}"
    found = problems(tiny_qwen, grpo__vllm_mode="server", grpo__vllm_server_base_url=url)
    assert found.startswith(f"{URL}: No vLLM server answers")
    assert f"=1 vllm serve {tiny_qwen} --enable-lora --max-lora-rank 8" in found


@pytest.mark.parametrize(
    ("sizes", "said"), [((), "no NVIDIA GPU"), ((8,), "only one GPU"), ((8, 1), "does not fit")]
)
def test_a_server_of_our_own_needs_a_second_gpu_that_holds_it(tiny_qwen, gpus, sizes, said):
    gpus(*sizes)
    found = problems(tiny_qwen, grpo__vllm_mode="server")
    assert found.startswith("grpo.vllm_server_gpu: ") and said in found


def test_the_trainers_gpu_is_not_the_servers(tiny_qwen, gpus):
    gpus(8, 8)
    settings = {"grpo__vllm_mode": "server", "grpo__vllm_server_gpu": 0, "model__backend": "torch"}
    assert "the trainer's" in problems(tiny_qwen, **settings, model__device="auto")
    assert problems(tiny_qwen, **settings, model__device="cpu") == ""


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (
            {URL: "http://sampler:8000", "grpo.vllm_mode": "colocate"},
            "Set grpo.vllm_mode to server",
        ),
        ({URL: "sampler:8000"}, "not an http or https address"),
        ({URL: "http://me:secret@sampler"}, "without a login"),
        ({"grpo.vllm_server_adapter_dir": "/mnt/adapters"}, "Set both"),
        ({"grpo.vllm_server_adapter_dir": "adapters"}, "relative path"),
    ],
)
def test_settings_that_cannot_work_together(settings, said):
    problem = assemble(["smol-demo"], {"grpo.vllm_mode": "server", **settings})[1][0]
    assert problem.key in settings and said in str(problem) and "secret" not in str(problem)


@pytest.mark.parametrize("backend", ["unsloth", "torch"])
def test_the_trainers_plan_holds_nothing_for_sampling(backend):
    own, served = (au.load_config("qwen-7b", {"grpo.vllm_mode": m}) for m in ("colocate", "server"))
    load = Load(KNOWN_SHAPES[own.model.name], Target(backend, "VRAM", 16), 200)
    own, served = plan_memory(own, load), plan_memory(served, load)
    assert "sampling" in {item.phase for item in own.items} - {i.phase for i in served.items}
    assert served.peak_gib <= own.peak_gib and "vLLM" not in served.headline
