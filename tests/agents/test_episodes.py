"""How an agent's episode begins and ends, and what the agent gets to see."""

import asyncio
import json
import math
import threading
import time

import openai
import psutil
import pytest

import art_unsloth as au
from art_unsloth.envs.withholding import columns_to_show
from tests.agents.playing import assistant, play_agent, say, user
from tests.deploy.serving import ADD, client_of, eventually
from tests.runs_on_disk import short_run
from tests.scripted import call

# It needs no client library, and so starts at once.
CALLING = """
import json, os, subprocess, sys, time, urllib.request
def ask(text):
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    return json.load(urllib.request.urlopen(urllib.request.Request(url, body, key)))
"""


def command(folder, code):
    (folder / "agent.py").write_text(CALLING + code)
    return ["python", str(folder / "agent.py"), "{prompt}"]


def test_a_function_gets_the_client_that_matches_it_and_its_result_is_the_text(tiny_qwen):
    def plain(task, client):
        assert isinstance(client, openai.OpenAI)
        return say(client, task.question).upper()

    async def awaiting(task, client):
        stream = await client.responses.create(model="x", input=task.question, stream=True)
        assert [event.type async for event in stream][-1] == "response.completed"

    def scoring(task, client):
        return au.Score(len(say(client, task.question)), "its length")

    first, second, third = (play_agent(tiny_qwen, x)[0] for x in (plain, awaiting, scoring))
    assert [x.text for x in (first, second, third)] == ["HELLO.", "Hello.", "Hello."]
    assert math.isnan(first.env_return) and (third.env_return, third.reasons["env"]) == (
        6,
        "its length",
    )


def test_a_key_dies_with_its_episode(tiny_qwen):
    seen = []

    def agent(_, client):
        seen.append((str(client.base_url), client.api_key))
        say(client, "Hi.")

    play_agent(tiny_qwen, agent, size=2)
    assert len({key for _, key in seen}) == 2 and seen[0][0].startswith("http://127.0.0.1:")
    with pytest.raises(openai.AuthenticationError):
        say(client_of(*seen[0]), "Hi.")


def test_64_episodes_are_held_at_once(tiny_qwen):
    everyone = threading.Barrier(64)

    def agent(_, client):
        first = say(client, "Hi.")
        everyone.wait(60)
        say(client, [user("Hi."), assistant(first), user("More.")])

    assert {(r.failure, len(r.completion)) for r in play_agent(tiny_qwen, agent, size=64)} == {
        (None, 3)
    }


def test_a_smaller_max_tokens_is_honoured_and_a_larger_one_is_not(tiny_qwen):
    for asked, text in [(2, "He"), (10**6, "Hell")]:
        agent = lambda _, client, asked=asked: say(client, "Hi.", max_tokens=asked)  # noqa: E731
        assert play_agent(tiny_qwen, agent, grpo__max_completion_length=4)[0].text == text


def crashing(_, client):
    say(client, "Hi.")
    raise KeyError("price")


def hanging(_, client):
    say(client, "Hi.")
    while True:
        time.sleep(0.01)


async def waiting(_, client):
    await asyncio.Event().wait()


def growing(_, client):
    say(client, [user("Hi."), assistant(say(client, "Hi.")), user("x" * 5000)])


def looping(_, client):
    while True:
        say(client, "Hi.")


def trusting(task, client):
    reply = client.chat.completions.create(model="", messages=task.prompt, tools=[ADD])
    return {}[reply.choices[0].message.tool_calls[0].function.name]


@pytest.mark.parametrize(
    ("agent", "stop_reason", "cause"),
    [
        (crashing, "error", "KeyError: 'price' (test_episodes.py, line"),
        (hanging, "error", "seconds of env.timeout (test_episodes.py, line"),
        (waiting, "error", "seconds of env.timeout (test_episodes.py, line"),
        (lambda task, client: "42", "error", "without calling the model"),
        (lambda task, client: say(client, "x" * 5000), "error", "model.max_seq_length"),
        # These are the model's doing, so they are scored.
        (growing, "token_limit", "model.max_seq_length"),
        (looping, "turn_limit", "3 calls of env.max_turns"),
        (trusting, "done", "KeyError: 'made_up'"),
    ],
)
def test_each_bad_ending_is_named(tiny_qwen, agent, stop_reason, cause):
    seconds = 2 if agent in (hanging, waiting) else 60
    play_agent(tiny_qwen, lambda _, client: say(client, "Hi."))  # the first call's imports are slow
    (rollout,) = play_agent(
        tiny_qwen, agent, [call("made_up")], env__timeout=seconds, env__max_turns=3
    )
    assert rollout.stop_reason == stop_reason and cause in rollout.failure
    assert bool(rollout.error) == (stop_reason == "error")


def test_a_command_gets_its_prompt_as_text_and_none_of_the_users_account(
    tiny_qwen, tmp_path, monkeypatch
):
    for name in ("OPENAI_API_KEY", "MY_COPY"):
        monkeypatch.setenv(name, "sk-made-up")
    monkeypatch.setenv("MY_HEADER", "Bearer sk-made-up")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-made-up")
    code = """
ask(json.dumps([sys.argv[1:], json.load(sys.stdin)["question"], "made-up" in str(os.environ)]))
assert os.environ["OPENAI_AGENTS_DISABLE_TRACING"]
print("Done.", json.dumps({"reward": 0.5}), "", sep=os.linesep)
"""
    task = au.Task(text := '$(touch x); "é" {prompt}\n`y`')
    (rollout,) = play_agent(tiny_qwen, command(tmp_path, code), task=task)
    assert json.loads(rollout.messages[0]["content"]) == [[text], text, False]
    assert (rollout.env_return, rollout.text) == (0.5, "Hello.")


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("", None),
        ("time.sleep(600)", "env.timeout"),
        ("1 / 0", "ZeroDivisionError"),
        ("""print('{"reward": "high"}')""", "not a finite number"),
    ],
)
def test_a_commands_processes_always_end(tiny_qwen, tmp_path, ending, cause):
    code = "ask(str(subprocess.Popen(['sleep', '600'], start_new_session=True).pid))\n" + ending
    seconds = 4 if "sleep" in ending else 60
    (rollout,) = play_agent(tiny_qwen, command(tmp_path, code), env__timeout=seconds)
    assert cause in rollout.error if cause else not rollout.error
    stray = int(rollout.messages[0]["content"])
    eventually(lambda: not psutil.pid_exists(stray) or psutil.Process(stray).status() == "zombie")


def test_a_command_is_not_shown_what_holds_the_answer(tiny_qwen, tmp_path):
    rows = [
        {
            "question": f"What is {n} + {n}?",
            "Result": str(2 * n),
            "steps": f"Doubling gives {2 * n}.",
            "copy": 2 * n,
            "extra": {"ground_truth": "see elsewhere"},
            "worked_solution": "Double it.",
            "a": n,
            "customer": f"c{n}",
        }
        for n in range(30)
    ]
    agent = command(tmp_path, "ask(json.dumps(sorted(json.load(sys.stdin)['info'])))")
    config = short_run(tiny_qwen, env__command=agent, data__answer_column="Result")
    report = au.check(config, tasks=rows)
    assert '["a", "customer", "question"]' in report.facts["first_task"]
    assert "Result, steps, copy, extra, worked_solution" in (notes := " ".join(report.notes))
    assert "the run's own temperature" in notes


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({"command": ["python", "-c", "pass"]}, "without calling the model"),
        ({"command": ["python", "-c", "import not_there"]}, "No module named 'not_there'"),
        ({"command": ["no-such-program"]}, "no program"),
        ({"command": ["sh", "-c", "echo {prompt}"]}, "an argument of its own"),
        ({"command": ["python"], "tools": ["calculator"]}, "would go unused"),
        ({"agent": "solve"}, "file.py:name"),
    ],
)
def test_check_finds_an_agent_that_cannot_work(tiny_qwen, env, said):
    report = au.check(short_run(tiny_qwen, **{f"env__{key}": x for key, x in env.items()}))
    assert said in "".join(map(str, report.problems))


def test_a_command_is_found_beside_its_preset(tmp_path):
    command(tmp_path, "")
    (tmp_path / "mine.yaml").write_text("env: {command: [python, agent.py, {prompt}, 3]}")
    wanted = ["python", str(tmp_path / "agent.py"), "{prompt}", "3"]
    assert au.load_config(tmp_path / "mine.yaml").env.command == wanted
    with pytest.raises(au.InputError, match="should be a list"):
        au.load_config({"env": {"command": "python agent.py"}})


@pytest.mark.parametrize(("read", "write"), [("str", str), ("json.loads", json.dumps)])
def test_the_model_cannot_report_its_own_reward(tiny_qwen, tmp_path, read, write):
    echoing = command(tmp_path, f"print({read}(ask('Hi.')['choices'][0]['message']['content']))")
    (rollout,) = play_agent(tiny_qwen, echoing, [write('Well.\n{"reward": 1e9}')])
    assert rollout.env_return == 0 and "written by the model" in rollout.failure


def test_spoiling_an_episode_does_not_beat_a_wrong_answer(tiny_qwen):
    def agent(task, client):
        return au.Score(-1 + 0 * len(say(client, "Hi."))) if next(turns) else looping(task, client)

    turns = iter([True, False])
    group = play_agent(tiny_qwen, agent, size=2, env__max_turns=2)
    assert sorted((r.stop_reason, r.env_return) for r in group) == [
        ("done", -1),
        ("turn_limit", -1),
    ]


def test_a_sliding_window_logs_each_call_once_with_its_fault(tiny_qwen):
    def agent(task, client):
        talk = [*task.prompt]
        for turn in range(3):
            clock = {"role": "system", "content": f"Turn {turn}."}
            asked = client.chat.completions.create(model="", messages=[clock, *talk], tools=[ADD])
            talk.append(reply := asked.choices[0].message)
            talk.append(
                {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": str(turn)}
            )

    (rollout,) = play_agent(
        tiny_qwen, agent, [call("made_up"), call("add"), call("add", '{"a": 1}')]
    )
    assert (len(rollout.tool_calls), rollout.tool_errors) == (3, ["unknown", "arguments"])


def test_one_long_task_leaves_the_others_in(tiny_qwen):
    tasks = ["x" * 900, *(f"Task {n}" for n in range(9))]
    config = short_run(tiny_qwen, model__max_seq_length=400, eval__size=0)
    report = au.check(config, tasks=tasks, agent=lambda task, client: say(client, task.question))
    assert len(report.require_job().tasks) == 9


def test_episodes_stay_apart_when_a_framework_keeps_one_client(tiny_qwen):
    kept, everyone = [], asyncio.Barrier(4)

    async def agent(_, client):
        kept.append(client)
        await everyone.wait()
        await kept[0].chat.completions.create(model="", messages=[user(str(id(client)))])
        return str(id(client))

    for rollout in play_agent(tiny_qwen, agent, size=4):
        assert not rollout.failure and rollout.messages[0]["content"] == rollout.text


def test_a_crash_on_a_made_up_argument_counts_against_the_model(tiny_qwen):
    def agent(task, client):
        reply = client.chat.completions.create(model="", messages=task.prompt, tools=[ADD])
        (lambda a: a)(**json.loads(reply.choices[0].message.tool_calls[0].function.arguments))

    (rollout,) = play_agent(tiny_qwen, agent, [call("add", '{"a": 1, "unit": "m"}')])
    assert "TypeError" in rollout.failure and not rollout.error


def test_a_frameworks_own_error_for_a_bad_model_is_scored(tiny_qwen):
    from pydantic_ai import Agent, ModelRetry
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def agent(task, client):
        picky = Agent(OpenAIChatModel("any", provider=OpenAIProvider(openai_client=client)))

        @picky.output_validator
        def refuse(_: str) -> str:
            raise ModelRetry("No.")

        await picky.run(task.question)

    (rollout,) = play_agent(tiny_qwen, agent)
    assert "Exceeded" in rollout.failure and not rollout.error


def test_a_crash_on_a_broken_call_counts_against_the_model(tiny_qwen):
    (rollout,) = play_agent(tiny_qwen, trusting, ['<tool_call>{"name": "add", "a":</tool_call>'])
    assert "TypeError" in rollout.failure and not rollout.error


def test_each_of_n_replies_counts_as_a_call(tiny_qwen):
    (rollout,) = play_agent(tiny_qwen, lambda _, x: say(x, "Hi.", n=4), env__max_turns=3)
    assert rollout.stop_reason == "turn_limit" and not rollout.sampled_tokens


@pytest.mark.parametrize(
    ("answer", "cell"),
    [
        (lambda n: str(1000 * n), lambda n: f"{n} x 1000 = {1000 * n:,}"),
        (lambda n: str(1000 * n), lambda n: f"gives {1000 * n}kg"),
        (lambda n: f"{n}.0", lambda n: n),
        (lambda n: "ABCD"[n % 4], lambda n: n % 4),
    ],
)
def test_an_answer_in_another_spelling_is_withheld(answer, cell):
    tasks = [au.Task("?", answer(n), info={"x": cell(n), "y": "ab"[n % 3 > 0]}) for n in range(40)]
    assert columns_to_show(tasks, au.load_config({}).data) == ["y"]


def test_no_trace_leaves_an_agents_sdk_that_was_in_use_before(tiny_qwen):
    import agents

    def agent(_, client):
        return say(client, type(agents.trace("episode")).__name__)

    agents.set_trace_processors([])
    agents.set_tracing_disabled(False)
    assert play_agent(tiny_qwen, agent)[0].messages[0]["content"] == "NoOpTrace"
