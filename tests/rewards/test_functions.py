import functools
import math

import pytest

import art_unsloth as au
from art_unsloth.rewards.building import build_rewards
from art_unsloth.rewards.functions import from_trl_function
from art_unsloth.rewards.scoring import score_groups
from art_unsloth.types import Rollout

TASK = au.Task("2 + 2?", answer="4", info={"solution": "4", "numbers": [2, 2]})

SOURCE = """
import art_unsloth as au

@au.reward(weight=0.5)
def one(rollout, per=1):
    return len(rollout.text) / per

@au.reward
async def one_async(rollout, per=1):
    return len(rollout.text) / per

@au.group_reward(name="renamed")
def whole(group, per=1):
    return [len(rollout.text) / per for rollout in group]

@au.group_reward
async def whole_async(group, per=1):
    return whole.function(group, per)

def trl(completions, per=1):
    return [len(c[0]["content"]) / per for c in completions]

async def trl_async(prompts, completions, per=1, **kwargs):
    return trl(completions, per)

class Scorer:
    async def __call__(self, rollout, per=1):
        return len(rollout.text) / per

instance = au.reward(Scorer())
"""
FUNCTIONS = ["one", "one_async", "whole", "whole_async", "trl", "trl_async", "instance"]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # so that the path is restored afterwards
    path = tmp_path / "mine.py"
    path.write_text(SOURCE)
    return path


def build(*sources):
    return build_rewards(sources, [TASK], max_steps=10)


def totals(*sources):
    group = [au.Rollout.of(TASK, reply) for reply in ("4", "five")]
    score_groups([group], build(*sources))
    return [rollout.total for rollout in group]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_style_scores_alike_and_takes_options(file, name):
    assert totals({"use": f"{file}:{name}", "weight": 1}) == [1, 4]
    assert totals({"use": f"{file}:{name}", "weight": 3, "options": {"per": 2}}) == [1.5, 6]


@pytest.mark.parametrize("name", ["one", "whole_async", "trl"])
def test_an_unknown_option_is_refused_before_any_call(file, name):
    with pytest.raises(au.InputError, match=r"rewards\.0: .*'pre'"):
        build({"use": f"{file}:{name}", "options": {"pre": 2}})


def test_settings_override_the_decorator_and_names_stay_distinct(file):
    rewards = build(
        f"{file}:one",
        {"use": f"{file}:one", "weight": 0},
        {"use": f"{file}:whole"},
        {"use": "format", "name": "one_2"},
        {"use": "format", "name": "total"},
    )
    named = [(reward.name, reward.weight) for reward in rewards]
    assert named == [("one", 0.5), ("one_3", 0), ("renamed", 1), ("one_2", 1), ("total_2", 1)]


def test_a_trl_function_gets_what_trl_would_pass():
    seen = {}

    def spy(completions, **kwargs):
        seen.update(kwargs, completions=completions)
        return [0, 0]

    totals(spy)
    assert seen["prompts"] == [[{"role": "user", "content": "2 + 2?"}]] * 2
    assert seen["completions"][1] == [{"role": "assistant", "content": "five"}]
    assert seen["answer"] == seen["solution"] == ["4", "4"]
    assert (seen["trainer_state"].global_step, seen["trainer_state"].max_steps) == (0, 10)


def test_a_trl_function_needs_no_kwargs_and_may_be_a_partial():
    def exact(completions, solution, worth):
        return [worth * (c[0]["content"] == s) for c, s in zip(completions, solution, strict=True)]

    assert totals(functools.partial(exact, worth=2)) == [2, 0]


@pytest.mark.parametrize(
    "function",
    [
        lambda level: level,
        lambda LEVEL: LEVEL,
        lambda level=None: level,
        lambda **others: others["level"],
        lambda **others: others["Level"],
    ],
)
def test_a_trl_function_gets_a_column_in_any_case(function):
    tasks = [au.Task("?", info={"Level": 1}), au.Task("?", info={" Level": 2})]
    reward = from_trl_function(function, {}, ["Level", " Level"], max_steps=1)
    assert reward([Rollout.of(task, "") for task in tasks]) == [1, 2]


def test_a_trl_function_may_use_up_its_arguments():
    def greedy(completions, numbers):
        completions[0].clear()
        return [cell.pop() + len(cell) for cell in numbers]

    assert totals(greedy, "correctness") == [4, 3]
    assert TASK.info["numbers"] == [2, 2]


def test_a_missing_column_is_named_with_those_that_exist():
    with pytest.raises(au.InputError) as caught:
        build(lambda completions, solutions, **kwargs: [])
    (problem,) = caught.value.problems
    assert "'solutions'" in problem.cause
    assert "solution, numbers, answer" in problem.cause
    assert problem.fix.startswith("Did you mean solution?")


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (lambda rollout: 1, "Put @au.reward above it"),
        (lambda group: [], "Put @au.group_reward above it"),
        (au.reward(lambda rollout, answer: 1), "cannot be called"),
        ("corectness", "Did you mean correctness?"),
        ("{file}:onne", "Did you mean one?"),
        ("{file}:Scorer", "is not a function"),
        ("{file}/gone.py:one", "Cannot read"),
        ({"use": "format", "options": {"tag": ["a"]}}, "Did you mean tags?"),
        ({"use": "correctness", "options": {"tolerance": "x"}}, "tolerance of correctness"),
        ({"use": "format", "wieght": 1}, "(wieght: "),
        ({"use": "<python>", "name": "brief"}, "Pass it again"),
    ],
)
def test_a_bad_reward_is_explained_under_its_number(file, source, said):
    with pytest.raises(au.InputError) as caught:
        build("format", source.format(file=file) if isinstance(source, str) else source)
    (problem,) = caught.value.problems
    assert problem.key == "rewards.1"
    assert said in str(problem)


@pytest.mark.parametrize("sources", [[], "correctness", len])
def test_rewards_come_as_a_list(sources):
    with pytest.raises(au.InputError, match="not a list of rewards"):
        build_rewards(sources, [TASK], max_steps=1)


@pytest.mark.parametrize("decorator", [au.reward, au.group_reward])
def test_a_misused_decorator_is_explained(decorator):
    with pytest.raises(au.InputError, match="Name the decorator's arguments"):
        decorator("brief")
    with pytest.raises(au.InputError, match="weight nan"):
        decorator(weight=math.nan)(len)


def test_a_decorated_function_can_still_be_tried_on_one_rollout():
    assert au.reward(lambda rollout: len(rollout.text))(au.Rollout.of(TASK, "five")) == 4


def test_a_file_imports_its_neighbours_and_an_edit_is_picked_up(file, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/neighbour_of_rewards.py").write_text("WORTH = 7")
    path = tmp_path / "sub/r.py"
    text = "from neighbour_of_rewards import WORTH\ndef f(completions): return [WORTH, {}]"
    for last in (1, 2):
        path.write_text(text.format(last))
        assert totals(f"{path}:f") == [7, last]
