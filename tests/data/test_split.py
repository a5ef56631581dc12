from hypothesis import given
from hypothesis import strategies as st

from art_unsloth.data.split import drop_overlap, episode_key, hold_out, prompt_key
from art_unsloth.types import Task


@given(st.lists(st.integers(0, 30), min_size=5), st.integers(0, 20), st.integers(0, 9))
def test_hold_out_is_a_bounded_partition_with_no_leak(prompts, size, seed):
    tasks = [Task(str(prompt), seed=index) for index, prompt in enumerate(prompts)]
    train, evaluation = hold_out(tasks, size, seed, prompt_key)
    assert len(evaluation) <= min(size, len(tasks) / 5)
    assert train == [task for task in tasks if task not in evaluation]
    assert train == drop_overlap(tasks, evaluation, prompt_key)


def test_the_seed_alone_decides_and_the_room_is_filled():
    tasks = [Task(str(number)) for number in range(100)]
    first, again, other = (hold_out(tasks, 128, seed, prompt_key)[1] for seed in (0, 0, 1))
    assert first == again != other
    assert len(first) == 20


def test_prompt_key_ignores_what_does_not_change_the_question():
    system = {"role": "system", "content": "Be brief."}
    copy = Task([system, {"role": "user", "content": " Cafe\u0301\u00a0open?\n"}])
    assert prompt_key(copy) == prompt_key(Task("Café open?")) != prompt_key(Task("Café shut?"))


def test_episode_key_tells_hidden_problems_apart():
    infos = [{"a": [1], "b": 2}, {"b": 2, "a": [1]}, {"a": [2], "b": 2}]
    first, same, other = (Task("Guess.", info=info) for info in infos)
    assert drop_overlap([same, other], [first], episode_key) == [other]
