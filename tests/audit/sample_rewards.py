"""Rewards as people write them: some broken, some sound."""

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
