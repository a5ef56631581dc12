"""Whole runs whose rollouts come from a stand-in server."""

import psutil
import pytest

import art_unsloth as au
from art_unsloth.backends.decoding import StepwiseSampler
from art_unsloth.errors import RunError
from tests.conftest import ROOT
from tests.runs_on_disk import letters, read_json, read_rows, short_run, step_rows
from tests.vllm_server.servers import StandIn

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_sampling_in_the_trainer(monkeypatch):
    monkeypatch.delattr(StepwiseSampler, "sample")


def letters_and(event=None, at_rollout=0):
    """The reward, which also makes something happen in the middle of a run."""
    scored = []

    @au.reward
    def letters_as_ever(rollout):
        scored.append(rollout)
        if len(scored) == at_rollout:
            event()
        return letters(rollout)

    return letters_as_ever


def quiet_run(model, server, **changes):
    return short_run(model, eval__size=0, health__audit=False, **server.settings, **changes)


def test_a_run_learns_and_leaves_no_adapter_behind(tiny_qwen, server, tmp_path):
    shared, run = tmp_path / "shared", tmp_path / "run"
    changes = {"grpo__max_steps": 14, "eval__size": 16, "grpo__vllm_adapter_dir": shared}
    changes |= {"eval__temperature": 1}  # a random model's greedy replies are all alike
    au.train(short_run(tiny_qwen, **server.settings, **changes), rewards=[letters], output_dir=run)

    evaluation = read_json(run / "summary.json")["eval"]
    assert evaluation["after"] > 1.5 * evaluation["before"]
    assert max(row["sampler_gap"] for row in step_rows(run)) < 1e-3
    assert server.adapters() == [] and list(shared.iterdir()) == []


@pytest.mark.parametrize("top_p", [0.9, 1.0])
def test_raw_logprobs_raise_no_false_alarm(tiny_qwen, server, tmp_path, top_p):
    config = quiet_run(
        tiny_qwen, server, grpo__temperature=0.7, grpo__top_p=top_p, grpo__max_steps=2
    )
    au.train(config, rewards=[letters], output_dir=tmp_path)
    assert max(row["sampler_gap"] for row in step_rows(tmp_path)) < 1e-3


def test_a_restart_or_a_lasting_outage_changes_nothing_in_the_run(tiny_qwen, tmp_path):
    calm, restarted, stopped = (tmp_path / name for name in ("calm", "restarted", "stopped"))
    with StandIn(tiny_qwen) as server:
        config = quiet_run(tiny_qwen, server, grpo__save_steps=100)
        au.train(config, rewards=[letters_and()], output_dir=calm)

        def restart():
            server.kill()
            server.start()

        au.train(config, rewards=[letters_and(restart, 16)], output_dir=restarted)
        assert "The vLLM server fails" in (restarted / "run.log").read_text()

        config.grpo.vllm_server_timeout = 3
        with pytest.raises(RunError, match="has failed for 3 s"):
            au.train(config, rewards=[letters_and(server.kill, 16)], output_dir=stopped)
    assert [path.name for path in (stopped / "checkpoints").iterdir()] == ["checkpoint-2"]
    with StandIn(tiny_qwen) as elsewhere:
        config = quiet_run(tiny_qwen, elsewhere, grpo__save_steps=100)
        au.train(config, rewards=[letters_and()], resume=stopped)

    for run in (restarted, stopped):
        assert read_rows(run / "rollouts.jsonl") == read_rows(calm / "rollouts.jsonl")
        assert len(step_rows(run)) == 4


def test_the_guard_stops_a_server_that_ignores_the_adapter(tiny_qwen, tmp_path):
    with (
        StandIn(tiny_qwen, deaf=True) as server,
        pytest.raises(RunError, match=r"(?s)not using the adapter.*the server holds"),
    ):
        au.train(quiet_run(tiny_qwen, server), rewards=[letters], output_dir=tmp_path)
    assert not (tmp_path / "rollouts.jsonl").exists()


def test_a_run_starts_its_own_server_and_ends_it(tiny_qwen, gpus, vllm_program, tmp_path):
    gpus(8, 8)
    noted = tmp_path / "started"
    vllm_program(
        f"import os, sys; sys.path.insert(0, {str(ROOT)!r})\n"
        f"print(os.getpid(), os.environ['CUDA_VISIBLE_DEVICES'], file=open({str(noted)!r}, 'w'))\n"
        "from tests.vllm_server.stand_in import serve\n"
        "serve(sys.argv[1:])"
    )
    config = short_run(tiny_qwen, grpo__vllm_mode="server", grpo__max_steps=1, eval__size=0)
    au.train(config, rewards=[letters], output_dir=tmp_path / "run")
    pid, gpu = noted.read_text().split()
    assert gpu == "1" and not psutil.pid_exists(int(pid))
    assert step_rows(tmp_path / "run")[0]["sampler_gap"] < 1e-3
