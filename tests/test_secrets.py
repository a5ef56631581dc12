"""Keys and passwords go only where the user sent them."""

import json
import socket

import gymnasium
import httpx2
import pytest

import art_unsloth as au
from art_unsloth.cli import main
from art_unsloth.teacher import LLMRewardConfig, LLMRewardWrapper
from tests.judge_server import JudgeServer
from tests.runs_on_disk import short_run, write_csv
from tests.wandb_server import API_KEY, WandbServer, isolate_wandb

VARIABLES = ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY")


@pytest.fixture(autouse=True)
def account(monkeypatch):
    for name in VARIABLES:
        monkeypatch.setenv(name, f"secret-{name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: secret-header")


def score_one(tmp_path, *options):
    file = write_csv(tmp_path / "a.csv", ["Hi?,Hello."], "prompt,completion")
    main(["score", "--input", str(file), "--set=rewards=helpfulness", *options])


def secrets_in(headers):
    return {value.removeprefix("Bearer ") for value in headers.values() if "secret" in value}


@pytest.mark.parametrize("named", [None, "OPENAI_API_KEY"])
def test_another_endpoint_gets_only_the_key_that_is_named(tmp_path, named):
    with JudgeServer(lambda _: {"score": 1}) as server:
        score_one(tmp_path, *server.options, f"--set=judge.api_key_env={named or 'null'}")
    (request,) = server.requests
    assert secrets_in(request["headers"]) == ({f"secret-{named}"} if named else set())


def test_nor_does_a_teachers_endpoint_get_any():
    with JudgeServer(lambda _: {"score": 1}) as server:
        url = server.settings["judge__base_url"]
        teacher = LLMRewardConfig(True, "openai", call_every=1, model="any", base_url=url)
        with LLMRewardWrapper(gymnasium.make("CartPole-v1"), teacher) as game:
            game.reset(seed=0)
            game.step(0)
    assert [secrets_in(request["headers"]) for request in server.requests] == [set()]


@pytest.mark.parametrize(
    ("url", "is_openai"),
    [
        ("https://api.openai.com/v1", True),
        ("https://eu.api.openai.com/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://myapi.openai.com/v1", False),
    ],
)
def test_openai_itself_gets_the_key_and_the_organisation(tmp_path, monkeypatch, url, is_openai):
    sent = []

    async def answer_here(_client, request, **_):
        """In place of the network."""
        sent.append(request.headers)
        reply = {"choices": [{"message": {"content": '{"score": 1}'}}]}
        return httpx2.Response(200, json=reply, request=request)

    monkeypatch.setattr(httpx2.AsyncClient, "send", answer_here)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It left the mock."))
    score_one(tmp_path, "--set=judge.model=any", f"--set=judge.base_url={url}")
    wanted = {"secret-OPENAI_API_KEY", "secret-OPENAI_ORG_ID"}
    assert secrets_in(sent[0]) >= wanted if is_openai else not secrets_in(sent[0])


class Login(au.Env):
    def __init__(self, database):
        self.database = database


@au.reward
def paid(rollout, token):
    return len(rollout.text)


@pytest.mark.slow
@pytest.mark.parametrize("is_asked", [False, True])
def test_options_leave_the_machine_only_when_asked(tiny_qwen, tmp_path, monkeypatch, is_asked):
    config = short_run(
        tiny_qwen,
        env__use=f"{__file__}:Login",
        env__options={"database": {"login": "hunter-one"}},
        rewards=[{"use": f"{__file__}:paid", "options": {"token": "hunter-two"}}],
        grpo__max_steps=1,
        wandb__mode="auto",
        wandb__log_options=is_asked,
    )
    with WandbServer() as server:
        isolate_wandb(monkeypatch, tmp_path / "home", server.url)
        monkeypatch.setenv("WANDB_API_KEY", API_KEY)
        run = au.train(config, output_dir=tmp_path / "run")
    (logged,) = server.runs.values()
    sent = json.dumps(vars(logged), default=str)
    assert "database" in sent
    assert ["hunter-one" in sent, "hunter-two" in sent] == [is_asked] * 2
    out = au.export(run.folder, "adapter", tmp_path / "out").path
    assert not any(
        b"hunter" in f.read_bytes() for f in (*out.iterdir(), run.folder / "summary.json")
    )
