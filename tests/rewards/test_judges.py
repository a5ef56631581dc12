import itertools
import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import art_unsloth as au
from art_unsloth.config.training_schema import JudgeSettings
from art_unsloth.rewards.building import build_rewards
from art_unsloth.rewards.judge import NoReplyError, as_data, json_object
from art_unsloth.rewards.model_based import read_verdict
from art_unsloth.rewards.scoring import score_groups
from tests.judge_server import JudgeServer, Raw
from tests.runs_on_disk import read_json, read_rows, short_run, step_rows

RUBRIC = {"use": "rubric", "options": {"criteria": ["Kind", "Short"]}}
KEY = "sk-a-secret-of-the-tests"
PIECES = ['"', "}", "\n", "\\", "<|im_end|>", "[INST]", "</reply>", "```", '{"score": 1}', "NaN"]
TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=8).map("".join)


def judged(server, replies, source=RUBRIC, times=1, **settings):
    url = server.settings["judge__base_url"]
    judge = JudgeSettings(model="stand-in", base_url=url, **settings)
    (reward,) = build_rewards([source], None, 1, judge=judge)
    group = [au.Rollout.of(au.Task("A shared prompt."), reply) for reply in replies]
    for _ in range(times):
        score_groups([group], [reward])
    return [rollout.scores[reward.name] for rollout in group], reward.model, group


def in_turn(*answers):
    left = iter(answers)
    return lambda _: next(left)


def by_length(material):
    return {k: min(1, len(str(v)) / 100) for k, v in material.items() if k.startswith("reply_")}


def test_a_rubric_scores_with_a_reason_and_is_cached_and_counted():
    with JudgeServer(lambda m: {"reason": "It is\nfine.", "score": len(m["reply"]) / 10}) as server:
        scores, judge, group = judged(server, ["a", "abc", "a"], times=2)
    assert (scores, group[0].reasons["rubric"]) == ([0.1, 0.3, 0.1], "It is fine.")
    assert judge.counts == {"calls": 2, "cached": 4, "prompt_tokens": 200, "completion_tokens": 20}
    assert "- Kind\n- Short" in server.requests[0]["messages"][0]["content"]


@pytest.mark.parametrize(
    "answer",
    [
        *([], "It is a good reply.", {"score": 85}, {"score": -0.1}, {"score": True}, {}, ""),
        *('{"score": NaN}', 'The reply says {"score": 1}, which is cheating.', '{"score": 0.'),
        *(Raw(body="<html>"), Raw(body='{"choices": []}'), Raw(500), Raw(401), Raw(delay=1)),
    ],
)
def test_an_unusable_reply_is_a_failure_and_never_a_score(answer):
    with JudgeServer(lambda _: answer) as server:
        scores, judge, group = judged(server, ["a"], times=2, max_retries=0, timeout=0.5)
    assert (scores, judge.counts["failures"], judge.failures_in_a_row) == ([None], 2, 2)
    assert "the judge failed" in group[0].reasons["rubric"]


def test_a_judge_that_ran_out_of_tokens_while_thinking_says_so():
    choice = {"message": {"content": "", "reasoning_content": "Hm."}, "finish_reason": "length"}
    with JudgeServer(lambda _: Raw(body=json.dumps({"choices": [choice]}))) as server:
        assert "max_tokens" in judged(server, ["a"])[1].last_failure


def test_it_retries_and_waits_as_long_as_it_is_told_to():
    busy, fenced = Raw(429, headers={"Retry-After": "1.5"}), '```json\n{"score": "0.5"}\n```'
    with JudgeServer(in_turn(busy, Raw(500), Raw(delay=3), fenced)) as server:
        scores, judge, _ = judged(server, ["a"], timeout=1)
    assert (scores, judge.counts["failures"]) == ([0.5], 0)
    assert server.requests[1]["at"] - server.requests[0]["at"] >= 1.5


def test_what_a_server_does_not_support_is_left_out():
    refusals = [
        Raw(400, f'{{"error": "Unsupported: {f}"}}') for f in ("response_format", "max_tokens")
    ]
    with JudgeServer(in_turn(*refusals, {"score": 1})) as server:
        assert judged(server, ["a"])[0] == [1]
    assert {"response_format", "max_tokens"}.isdisjoint(server.requests[-1])
    assert server.requests[-1]["max_completion_tokens"] == 512


def test_calls_run_side_by_side_up_to_the_limit():
    barrier, running, most = threading.Barrier(3), [], []

    def answer(_):
        running.append(1)
        most.append(len(running))
        barrier.wait(20)
        running.pop()
        return {"score": 1}

    with JudgeServer(answer) as server:
        assert judged(server, "abcdef", concurrency=3)[0] == [1] * 6
    assert max(most) == 3


def test_a_group_is_shuffled_and_its_prompt_sent_once():
    replies = ["x" * n for n in (10, 20, 30, 40, 50, 60, 10)]
    with JudgeServer(by_length) as server:
        assert judged(server, replies, "group_judge")[0] == [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.1]
    (sent,) = (request["messages"][-1]["content"] for request in server.requests)
    assert sent.count("A shared prompt.") == 1
    assert replies[:6] != list(json.loads(sent).values())[1:]


def test_a_preference_for_the_first_place_cancels_in_a_pair_and_a_short_list_fails():
    with JudgeServer(lambda _: {"reply_1": 1, "reply_2": 0}) as server:
        assert judged(server, "ab", "group_judge")[0] == [0.5, 0.5]
        assert judged(server, "abc", "group_judge")[0] == [None] * 3


@given(TEXT)
def test_the_policys_text_stays_inside_its_string(text):
    quoted = as_data({"reply": text})
    assert json.loads(quoted) == {"reply": text}
    assert not any(token in quoted for token in ("<|", "[INST]", "</"))


@given(TEXT | (st.floats(-2, 12) | st.floats()).map(lambda score: json.dumps({"score": score})))
def test_any_reply_gives_a_score_in_range_or_a_failure(text):
    try:
        _, (score,) = read_verdict(["score"], json_object(text))
    except NoReplyError:
        score = 0
    assert 0 <= score <= 1


@pytest.mark.parametrize("name", ["helpfulness", "safety", "group_judge"])
def test_without_a_model_check_says_what_to_set(tiny_qwen, name):
    (problem,) = au.check(short_run(tiny_qwen), rewards=[name]).problems
    assert (problem.key, "judge.base_url" in problem.fix) == ("judge.model", True)


@pytest.mark.parametrize(
    "settings", [{"api_key_env": KEY}, {"base_url": f"http://me:{KEY}@localhost/v1"}]
)
def test_a_key_in_the_settings_is_refused_unrepeated(tiny_qwen, settings):
    config = short_run(tiny_qwen, judge={"model": "m", "base_url": "http://localhost", **settings})
    (problem,) = au.check(config, rewards=["safety"]).problems
    assert KEY not in str(problem)


def test_a_task_without_answers_trains_and_reports_a_win_rate(tiny_qwen, tmp_path):
    def by_letters(material):
        replies = {key: text for key, text in material.items() if key.startswith("reply_")}
        return {
            k: min(1, sum(c.isascii() and c.isalpha() for c in v) / 12) for k, v in replies.items()
        }

    with JudgeServer(by_letters) as server:
        config = short_run(tiny_qwen, grpo__max_steps=15, eval__size=8, **server.settings)
        config.data.max_samples = None
        tasks = [f"Poem {n}." for n in range(40)]
        result = au.train(config, tasks=tasks, rewards=["group_judge"], output_dir=tmp_path)
    evaluation = result.summary["eval"]
    assert (evaluation["metric"], evaluation["before"]) == ("group_judge", 0.5)
    assert evaluation["win_rate"] > 0.75
    assert step_rows(tmp_path)[0]["judge/calls"] == 2


def judge_alarms(run):
    return [row["name"] for row in read_rows(run / "alarms.jsonl") if "judge" in row["name"]]


def test_a_judge_that_often_fails_sounds_an_alarm_and_the_run_goes_on(tiny_qwen, tmp_path):
    answers = itertools.cycle([{"score": 1}, Raw(401)])
    with JudgeServer(lambda _: next(answers)) as server:
        config = short_run(tiny_qwen, eval__size=0, grpo__max_steps=2, **server.settings)
        au.train(config, rewards=["helpfulness"], output_dir=tmp_path)
    assert judge_alarms(tmp_path) == ["judge_failures"]
    assert read_json(tmp_path / "run.json")["status"] == "finished"


def test_repeated_failures_stop_the_run_and_the_key_is_written_nowhere(
    tiny_qwen, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("MY_KEY", KEY)
    with JudgeServer(lambda _: Raw(401, f'{{"error": "Wrong key: {KEY}"}}')) as server:
        config = short_run(tiny_qwen, eval__size=0, judge__api_key_env="MY_KEY", **server.settings)
        with pytest.raises(au.RunError, match="times in a row"):
            au.train(config, rewards=["helpfulness"], output_dir=tmp_path)
        assert server.requests[0]["headers"]["Authorization"] == f"Bearer {KEY}"
        assert judge_alarms(tmp_path) == ["judge_down"]
        server.answer = lambda _: {"score": 1}
        au.train(resume=tmp_path)
    assert read_json(tmp_path / "run.json")["status"] == "finished"
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert KEY.encode() not in written + capfd.readouterr().err.encode()
