"""The real mcp-server-time and mcp-server-git, and a server of our own over HTTP."""

import json
import socket
import subprocess
import sys

import psutil
import pytest

import art_unsloth as au
from art_unsloth.backends.portable.sampler import TreeSampler
from art_unsloth.cli.output import describe_report
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.replay import ReplaySampler
from tests.agents.playing import Script
from tests.deploy.serving import eventually
from tests.runs_on_disk import letters, read_rows, short_run, step_rows
from tests.scripted import call, play_script

COUNTER = """
import subprocess, sys, time
from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations
server, calls = MCPServer("counter"), []

@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def count(seconds: float = 0) -> int:
    time.sleep(seconds)
    calls.append(1)
    return len(calls)

@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def spawn() -> int:
    return subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL).pid

@server.tool()
def pay() -> str:
    return "paid"

server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
"""
GIT = {
    "command": "mcp-server-git",
    "args": ["--repository", "{scratch}"],
    "cwd": "{scratch}",
    "template": "repository",
}


@pytest.fixture(autouse=True)
def replies_by_turn(monkeypatch):
    """Servers take their time, so the episodes of a group do not stay in one batch."""
    monkeypatch.setattr("tests.scripted.ScriptedSampler", lambda chat, x: Script(chat, *x))


def write_servers(folder, **servers):
    (folder / "counter.py").write_text(COUNTER)
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    return str(folder / "mcp.json")


def results(rollout):
    return [m.get("error") or m["content"] for m in rollout.completion if m["role"] == "tool"]


@pytest.fixture
def repository(tmp_path):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.test"]
    subprocess.run(["git", "init", "-qb", "main", path := tmp_path / "repository"], check=True)
    subprocess.run(
        ["git", "-C", path, *identity, "commit", "-qm", "First", "--allow-empty"], check=True
    )
    return path


@pytest.mark.slow
def test_each_episode_writes_to_a_fresh_repository(tiny_qwen, tmp_path, repository):
    @au.reward
    def has_branch(rollout):
        folders.append(rollout.scratch)
        return (rollout.scratch / ".git" / "refs" / "heads" / "fix").exists()

    folders, before = [], set(psutil.Process().children())
    create = call("git_create_branch", '{"repo_path": ".", "branch_name": "fix"}')
    listing = call("git_branch", '{"repo_path": ".", "branch_type": "local"}')
    replies = [listing, create, call("git_reset", '{"repo_path": "."}') + call("git_log"), "Done."]
    group, _ = play_script(
        tiny_qwen,
        replies,
        tools=["git_create_branch"],
        size=2,
        rewards=[has_branch],
        env__mcp=write_servers(tmp_path, git=GIT),
    )
    for rollout in group:
        assert results(rollout)[0] == "* main" and results(rollout)[2:] == ["unknown", "arguments"]
        assert rollout.scores["has_branch"] == 1
    assert len(set(folders)) == 2 and not any(folder.exists() for folder in folders)
    assert not (repository / ".git" / "refs" / "heads" / "fix").exists()
    assert set(psutil.Process().children()) <= before


def script(monkeypatch, model, *episodes):
    """A random model never calls a tool, so the replies of each episode are written for it."""
    chat = ChatFormat.load(str(model))
    samplers = [
        ReplaySampler([[*chat.tokenizer.encode(text).ids, chat.end_of_turn] for text in replies])
        for replies in episodes
    ]

    def sample(sampler, requests, sampling, real=TreeSampler.sample):
        if not requests[0].rollout:
            return real(sampler, requests, sampling)
        return [samplers[x.episode].sample([x], sampling)[0] for x in requests]

    monkeypatch.setattr(TreeSampler, "sample", sample)


@pytest.mark.slow
def test_a_run_trains_against_git(tiny_qwen, tmp_path, repository, monkeypatch):
    """One episode of the group makes the branch, and the other gives up."""

    @au.reward
    def has_branch(rollout):
        return (rollout.scratch / ".git" / "refs" / "heads" / "fix").exists()

    create = call("git_create_branch", '{"repo_path": ".", "branch_name": "fix"}')
    script(monkeypatch, tiny_qwen, [create, "Done."], ["No."])
    config = short_run(
        tiny_qwen,
        env__mcp=write_servers(tmp_path, git=GIT),
        env__tools=["git_create_branch"],
        grpo__num_generations=2,
        grpo__per_device_train_batch_size=2,
        grpo__max_completion_length=140,
        grpo__max_steps=1,
        health__audit=False,
        eval__size=0,
    )
    au.train(config, tasks=["Make a branch."], rewards=[has_branch], output_dir=tmp_path / "run")
    (row,) = step_rows(tmp_path / "run")
    assert row["rewards/has_branch/mean"] == row["tools/calls"] == 0.5 and row["grad_norm"]


@pytest.mark.slow
def test_check_lists_what_is_offered_and_a_run_trains_with_it(tiny_qwen, tmp_path, monkeypatch):
    file = write_servers(
        tmp_path, time={"command": "mcp-server-time"}, old={"type": "sse", "disabled": True}
    )
    sizes = {"grpo__num_generations": 2, "grpo__per_device_train_batch_size": 2, "eval__size": 0}
    config = short_run(
        tiny_qwen, env__mcp=file, grpo__max_steps=1, grpo__max_completion_length=600, **sizes
    )
    report = au.check(config)
    assert [*report.facts["tools"]] == ["get_current_time", "convert_time"]
    assert report.facts["tool_tokens"] > sum(report.facts["tools"].values()) > 500
    assert "get_current_time" in describe_report(report).partition("Tools, which take")[2]
    asking = [call("get_current_time", json.dumps({"timezone": x})) for x in ("Asia/Tokyo", "Mars")]
    script(monkeypatch, tiny_qwen, [asking[0], "Done."], [asking[1], "No."])
    au.train(config, rewards=[letters], output_dir=tmp_path / "run")
    found, failed = (row["completion"][1] for row in read_rows(tmp_path / "run" / "rollouts.jsonl"))
    assert "+09:00" in found["content"] and failed["error"] == "exception"
    assert step_rows(tmp_path / "run")[0]["grad_norm"]


@pytest.mark.slow
@pytest.mark.parametrize(("is_shared", "counts"), [(False, ["1", "1"]), (True, ["1", "2"])])
def test_a_local_server_starts_afresh_unless_it_is_shared(tiny_qwen, tmp_path, is_shared, counts):
    file = write_servers(
        tmp_path, it={"command": "python", "args": ["counter.py"], "shared": is_shared}
    )
    group, _ = play_script(tiny_qwen, [call("count"), "Done."], size=2, env__mcp=file)
    assert sorted(results(rollout)[0] for rollout in group) == counts


@pytest.mark.slow
def test_a_tool_that_is_off_stays_off_and_a_servers_helpers_end(tiny_qwen, tmp_path):
    entry = {"command": "python", "args": ["counter.py"], "disabledTools": ["count"]}
    file = write_servers(tmp_path, it=entry, off={"command": "gone", "enabled": False})
    (rollout,), _ = play_script(tiny_qwen, [call("count"), call("spawn"), "Done."], env__mcp=file)
    refused, helper = results(rollout)[0], int(results(rollout)[1])
    assert refused == "unknown"
    eventually(lambda: not psutil.pid_exists(helper) or psutil.Process(helper).status() == "zombie")


def test_a_worktree_is_no_template(tiny_qwen, tmp_path, repository):
    subprocess.run(["git", "-C", repository, "worktree", "add", "-q", "../tree"], check=True)
    file = write_servers(tmp_path, git=GIT | {"template": "tree"})
    (problem,) = au.check(short_run(tiny_qwen, env__mcp=file)).problems
    assert "your real repository" in problem.cause and "git clone" in str(problem)


@pytest.mark.slow
def test_a_server_over_http_has_the_same_limits(tiny_qwen, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("PORT", port := str(free.getsockname()[1]))
    file = write_servers(tmp_path, it={"type": "http", "url": "http://127.0.0.1:${PORT}/mcp"})
    with subprocess.Popen([sys.executable, tmp_path / "counter.py", port]) as server:
        try:
            eventually(psutil.Process(server.pid).net_connections, 60)
            replies = [call("count"), call("pay"), call("count", '{"seconds": 50}'), "Done."]
            (rollout,), _ = play_script(tiny_qwen, replies, env__mcp=file, env__tool_timeout=4)
        finally:
            server.kill()
    assert results(rollout) == ["1", "unknown", "timeout"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"mcpServers": {},}', "is not JSON"),
        ("[]", "names no servers"),
        ('{"mcpServers": {"a": {}}}', "either a command or a url"),
        ('{"mcpServers": {"a": {"type": "sse", "url": "x"}}}', "'a' in"),
        ('{"mcpServers": {"a": {"command": "no-such-server"}}}', "no program 'no-such-server'"),
        ('{"mcpServers": {"a": {"command": "python", "args": ["-m", "gone"]}}}', "named gone"),
        (
            '{"mcpServers": {"a": {"command": "python", "env": {"K": "${UNSET_HERE}"}}}}',
            "UNSET_HERE",
        ),
    ],
)
def test_a_file_that_cannot_work_is_explained(tiny_qwen, tmp_path, text, said):
    (tmp_path / "mcp.json").write_text(text)
    (problem,) = au.check(short_run(tiny_qwen, env__mcp=str(tmp_path / "mcp.json"))).problems
    assert problem.key == "env.mcp" and said in problem.cause


def test_a_function_without_named_arguments_needs_a_schema(tiny_qwen):
    def add(**arguments):
        return arguments["a"] + 1

    (problem,) = au.check(short_run(tiny_qwen), tools=[add]).problems
    assert "names no arguments" in problem.cause
    parameters = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    schema = {"type": "function", "function": {"name": "plus", "parameters": parameters}}
    replies = [call("plus", '{"a": 1}'), call("plus", '{"a": "one"}'), "Done."]
    (rollout,), _ = play_script(tiny_qwen, replies, tools=[(add, schema)])
    assert results(rollout) == ["2", "arguments"]
    assert rollout.tools[0]["function"]["parameters"] == parameters
