"""Whole runs with agents that know nothing of this package."""

import json
import os
import subprocess
import sys
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

import art_unsloth as au
from art_unsloth.backends.portable.sampler import TreeSampler
from art_unsloth.backends.trainer import EpisodeTrainer
from art_unsloth.cli.planning import describe_probe
from art_unsloth.deploy.serve.portable_engine import PortableEngine
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.training.evaluation.held_out import evaluate
from tests.agents.playing import Script, say, trained_ids
from tests.conftest import ROOT
from tests.deploy.serving import front, served_from
from tests.judge_server import JudgeServer, Raw
from tests.runs_on_disk import letters, read_rows, short_run, step_rows

EXAMPLES = ROOT / "examples" / "own_agents"
SOLVE = f"{EXAMPLES / 'with_openai.py'}:solve"


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["openai", "agents_sdk", "langgraph", "pydantic_ai"])
def test_each_framework_trains_on_the_ids_that_were_sampled(
    framework, tiny_qwen, tmp_path, monkeypatch
):
    calling = '<tool_call>{"name":"calculator",  "arguments":{ "expression":"6*7"}}</tool_call>'
    script, batches = Script(ChatFormat.load(str(tiny_qwen)), calling * 2, "Answer: 42"), []

    def sample(sampler, requests, sampling, real=TreeSampler.sample):
        return (
            script.sample(requests, sampling)
            if requests[0].rollout
            else real(sampler, requests, sampling)
        )

    def update(trainer, groups, real=EpisodeTrainer.update):
        batches.append(groups)
        return real(trainer, groups)

    monkeypatch.setattr(TreeSampler, "sample", sample)
    monkeypatch.setattr(EpisodeTrainer, "update", update)
    config = short_run(
        tiny_qwen,
        env__command=["python", str(EXAMPLES / f"with_{framework}.py"), "{prompt}"],
        grpo__num_generations=2,
        grpo__per_device_train_batch_size=2,
        grpo__max_completion_length=300,
        grpo__max_steps=2,
        eval__size=0,
    )
    by_place = au.group_reward(lambda group: [0, 1], name="place")
    au.train(
        config,
        tasks=[au.Task("6 times 7?", "42")],
        rewards=["correctness", by_place],
        output_dir=tmp_path,
    )
    (first,), (second,) = batches
    row = step_rows(tmp_path)[1]
    for rollout in first + second:
        assert not rollout.failure and not rollout.breaks
        assert trained_ids(rollout) == script.drawn[0] + script.drawn[-1]
        assert [m["content"] for m in rollout.completion if m["role"] == "tool"] == ["42", "42"]
    assert (row["episodes/segments"], row["rewards/correctness/mean"]) == (1, 1)


def test_a_run_resumes_is_evaluated_and_then_serves_the_same_agent(tiny_qwen, tmp_path):
    def train(name, steps, **options):
        config = short_run(tiny_qwen, env__agent=SOLVE, grpo__max_steps=steps)
        return au.train(
            config, rewards=[letters], **{options.get("as_", "output_dir"): tmp_path / name}
        )

    whole, _ = train("whole", 2), train("broken", 1)
    resumed = train("broken", 2, as_="resume")
    torch.testing.assert_close(
        *(load_file(x.adapter / "adapter_model.safetensors") for x in (whole, resumed))
    )
    assert whole.summary["eval"]["metric"] == "total" and not whole.summary["alarms"]
    assert (
        au.evaluate(whole.folder, rewards=[letters])["rewards"]["letters"]["after"]
        == whole.summary["eval"]["after"]
    )

    (row, *_) = json.loads((whole.folder / "evaluations" / "step-2.json").read_text())
    served = served_from(whole.folder, 900)
    assert served.base_name == f"{tiny_qwen}-base"
    with closing(PortableEngine(served)) as engine, front(served, engine) as client:
        printed = subprocess.check_output(
            [sys.executable, EXAMPLES / "with_openai.py", row["prompt"][-1]["content"]],
            env=os.environ | {"OPENAI_BASE_URL": str(client.base_url), "OPENAI_API_KEY": "none"},
        )
    assert printed.decode().startswith(row["completion"][0]["content"].rstrip("\ufffd"))


def test_an_agents_own_reward_trains_and_probe_shows_where_its_history_broke(tiny_qwen, tmp_path):
    def solve(task, client):
        notes = say(client, task.question, max_tokens=4)
        return au.Score(sum(map(str.isalpha, say(client, f"Notes: {notes}", max_tokens=4))))

    config, tasks = short_run(tiny_qwen, grpo__max_steps=1), [f"Task {n}" for n in range(20)]
    summary = au.train(config, tasks=tasks, agent=solve, output_dir=tmp_path).summary
    (row,) = step_rows(tmp_path)
    assert summary["eval"]["metric"] == "env" and row["episodes/segments"] == 2 and row["grad_norm"]
    assert "Notes: " in read_rows(tmp_path / "rollouts.jsonl")[0]["breaks"][0]
    found = au.probe(config, tasks=tasks, agent=solve)
    assert [each["count"] for each in found["breaks"]] == [48]
    assert "message 1 was the user's 'Task " in describe_probe(found)
    with pytest.raises(au.InputError, match="handed over as a Python object"):
        au.evaluate(tmp_path)


def test_a_teacher_plays_the_agent_for_a_warm_start(tiny_qwen, tmp_path):
    def answer(_):
        *_, last = server.current.body["messages"]
        message = {"content": f"Answer: {last['content']}"}
        if last["role"] == "user":
            function = {
                "name": "calculator",
                "arguments": json.dumps({"expression": last["content"]}),
            }
            message = {"content": None, "tool_calls": [{"id": "a", "function": function}]}
        return Raw(body=json.dumps({"choices": [{"message": message}]}))

    tasks = [au.Task(f"{n} * 100", 100 * n) for n in range(11, 15)]
    with JudgeServer(answer) as server:
        teacher = {"model": "big", "base_url": server.settings["judge__base_url"]}
        config = short_run(
            tiny_qwen,
            env__agent=SOLVE,
            sft__teacher=teacher | {"cache": str(tmp_path / "cache")},
            sft__max_steps=2,
            grpo__max_completion_length=120,
            eval__size=0,
        )
        result = au.train(config, tasks=tasks, output_dir=tmp_path / "run")
    usage = result.summary["rescue"]["teacher"]
    assert (usage["accepted"], usage["calls"]) == (4, 8)
    assert "Supervised training on 4 transcripts" in (result.folder / "run.log").read_text()


def test_in_an_evaluation_a_spoilt_episode_does_not_beat_a_wrong_answer(tiny_qwen):
    def solve(task, client):
        for _ in range(int(task.question)):
            say(client, "Hi.", max_tokens=1)
        return au.Score(-1)

    config, tasks = short_run(tiny_qwen, env__max_turns=2), [au.Task("1"), au.Task("3")]
    job = au.check(config, tasks=["2"], eval_tasks=tasks, agent=solve).require_job()
    assert [row["scores"]["env"] for row in evaluate(job, Script(job.chat, "a"))] == [-1, -1]
