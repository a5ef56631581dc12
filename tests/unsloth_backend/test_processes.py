"""Two processes, as on two machines with a GPU each, and then `eval` on what they trained."""

import os
import socket

import pytest

import art_unsloth as au
from tests.runs_on_disk import read_rows, step_rows
from tests.unsloth_backend.building import settings

pytestmark = pytest.mark.slow


def spread(completions):
    return [sum(map(ord, reply["content"])) % 97 for (reply,) in completions]


def train(config, folder):
    return au.train(config, tasks=list("abcde"), rewards=[spread], output_dir=folder).summary


def train_in_two(config, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    second = os.fork()
    told = {"RANK": int(not second), "WORLD_SIZE": 2, "MASTER_PORT": port}
    told |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update({name: str(value) for name, value in told.items()})
    if not second:
        try:
            train(config, folder)
        finally:
            os._exit(0)
    summary = train(config, folder)
    os.waitpid(second, 0)
    return summary


def evaluate(folder):
    return au.evaluate(folder, tasks=["z"], rewards=[spread], samples=1)


def test_two_processes_get_the_float16_gradient_of_one(on_gpu, small_qwen, tmp_path):
    def config(accumulation):
        return settings(
            small_qwen,
            grpo__num_generations=2,
            grpo__per_device_train_batch_size=2,
            grpo__gradient_accumulation_steps=accumulation,
            grpo__max_completion_length=4,
            data__system_prompt=".",
            eval__size=0,
        )

    one, two = tmp_path / "one", tmp_path / "two"
    on_gpu(train, config(2), one)
    on_gpu(train_in_two, config(1), two)
    assert read_rows(one / "rollouts.jsonl") == read_rows(two / "rollouts.jsonl")
    (alone,), (shared,) = step_rows(one), step_rows(two)
    assert shared["dead_groups"] == 0
    assert shared["grad_norm"] == pytest.approx(alone["grad_norm"], rel=0.01)
    assert on_gpu(evaluate, two)["eval"]["n"] == 1
