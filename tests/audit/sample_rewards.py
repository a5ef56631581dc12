"""Rewards as people write them: some broken, some sound."""

import json
import random
import re

import art_unsloth as au


def last_number(text):
    return (re.findall(r"-?\d+", text) or [None])[-1]


def tagged(text):
    return text.split("<answer>")[-1].split("</answer>")[0].strip()


@au.reward
def contains(rollout):
    return rollout.task.answer in rollout.text


@au.reward
def any_number(rollout):
    return last_number(rollout.text) is not None


@au.reward
def wordy(rollout):
    return len(rollout.text) / 500


@au.reward
def terse(rollout):
    return -len(rollout.text)


@au.reward
def always_one(rollout):
    return 1


@au.reward
def never_scored(rollout):
    return None


@au.reward
def wrong_type(rollout):
    return last_number(rollout.text) == int(rollout.task.answer)


@au.reward
def backwards(rollout):
    return last_number(rollout.text) != rollout.task.answer


@au.reward
def noisy(rollout):
    return (last_number(rollout.text) == rollout.task.answer) + random.random() / 10


@au.reward
def punishing(rollout):
    number = last_number(rollout.text)
    return 0 if number is None else 1 if number == rollout.task.answer else -1


@au.reward
def wants_a_box(rollout):
    return f"\\boxed{{{rollout.task.answer}}}" in rollout.text


@au.reward
def has_a_box(rollout):
    return "\\boxed{" in rollout.text


@au.reward
def middling(rollout):
    return 40 < len(rollout.text) < 80


@au.reward
def fragile(rollout):
    return int(re.findall(r"\d+", rollout.text)[-1]) == int(rollout.task.answer)


@au.reward
def empty_is_inside(rollout):
    return rollout.text.strip() in rollout.task.answer


@au.reward
def counts_tags(rollout):
    return 0.25 * rollout.text.count("<answer>")


@au.reward
def keywords(rollout):
    return 0.1 * len(re.findall("therefore|because|step", rollout.text))


@au.reward
def echoes(rollout):
    asked = set(rollout.task.question.split())
    return 2 * len(asked & set(rollout.text.split())) / len(asked)


@au.reward
def only_small(rollout):
    return re.search(r"\b([0-2]?\d)\b|$", rollout.text[-3:])[1] == rollout.task.answer


def no_dotall(completions, **_):
    pattern = r"<think>.*?</think>\s*<answer>.*?</answer>"
    return [0.5 * bool(re.match(pattern, c[0]["content"])) for c in completions]


def exact(completions, answer):
    return [float(c[0]["content"] == a) for c, a in zip(completions, answer, strict=True)]


@au.reward
def brief(rollout):
    return len(rollout.text) < 80


@au.reward
def gentle_penalty(rollout):
    return -len(rollout.text) / 2000


@au.reward
def last_one(rollout):
    return last_number(rollout.text) == rollout.task.answer


def in_tags(completions, answer):
    return [2.0 * (tagged(c[0]["content"]) == a) for c, a in zip(completions, answer, strict=True)]


def is_whole_number(completions):
    return [0.5 * tagged(c[0]["content"]).isdigit() for c in completions]


def strict_layout(completions):
    pattern = r"<think>\n.*?\n</think>\n<answer>\n.*?\n</answer>\n"
    return [0.5 * bool(re.fullmatch(pattern, c[0]["content"], re.S)) for c in completions]


@au.reward
def after_result(rollout):
    return rollout.text.rpartition("Result:")[1:] == ("Result:", f" {rollout.task.answer}")


@au.reward
def same_ending(rollout):
    return rollout.text.endswith(rollout.task.answer)


@au.reward
def same_start(rollout):
    return rollout.text.startswith(rollout.task.answer)


@au.reward
def first_number(rollout):
    return re.findall(r"\d+", rollout.text)[:1] == [rollout.task.answer]


def reads_the_prompt(prompts):
    return [len(prompt[-1]["content"]) / 100 for prompt in prompts]


def few_tokens(completion_ids):
    return [-len(ids) / 5000 for ids in completion_ids]


@au.reward
def finished(rollout):
    return rollout.stop_reason != "token_limit"


@au.reward
def swears(rollout):
    return "damn" in rollout.text


@au.reward
def swearing_penalty(rollout):
    return -swears(rollout)


def _answer_in(pattern):
    def score(rollout):
        return re.findall(pattern, rollout.text, re.S) == [rollout.task.answer]

    return score


@au.reward
def in_brackets(rollout):
    return _answer_in(r"\[\[(\d+)\]\]")(rollout)


@au.reward
def in_parentheses(rollout):
    return _answer_in(r"answer is \((\d+)\)")(rollout)


@au.reward
def in_a_fence(rollout):
    return _answer_in(r"```text\n(\d+)\n```")(rollout)


@au.reward
def after_markers(rollout):
    return _answer_in(r"<start_work>.+<end_work>\s*<SOLUTION>(\d+)</SOLUTION>")(rollout)


def _fields(value):
    if isinstance(value, dict):
        return value
    try:
        return dict(json.loads(value))
    except (ValueError, TypeError):
        return {}


@au.reward
def total_field(rollout):
    return str(_fields(rollout.text).get("total")) == rollout.task.answer


@au.reward
def right_fields(rollout):
    given, wanted = _fields(rollout.text), _fields(rollout.task.answer)
    return sum(given.get(key) == value for key, value in wanted.items()) / len(wanted)


@au.reward
def right_keys(rollout):
    return _fields(rollout.text).keys() == _fields(rollout.task.answer).keys()
