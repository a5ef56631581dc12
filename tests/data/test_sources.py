import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from art_unsloth.config.schema import DataSettings
from art_unsloth.data.files import iter_rows
from art_unsloth.data.sources import is_file_source, load_completions, tasks_from_python
from art_unsloth.errors import InputError
from art_unsloth.types import Task

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "2 + 2?"}
REPLY = {"role": "assistant", "content": "4"}


def from_python(*items, **settings):
    return tasks_from_python(items, DataSettings(**settings))


def test_rows_of_mixed_shapes(load):
    rows = [{"prompt": "2 + 2?"}, {"Messages ": [USER]}, {"problem": [USER]}, "2 + 2?", [USER]]
    rows.append([{"content": "2 + 2?", "role": "user"}])
    tasks = load("a.jsonl", "\n".join(map(json.dumps, rows)))
    assert [(task.prompt, task.seed) for task in tasks] == [([USER], seed) for seed in range(6)]


@pytest.mark.parametrize(
    ("columns", "answer"),
    [
        ({"answer": 0}, 0),
        ({"answer": " "}, None),
        ({"answer": float("nan")}, None),
        ({"Solution": "x"}, "x"),
        ({"solution": "x", "answer": "y"}, "y"),
        ({}, None),
    ],
)
def test_answers(columns, answer):
    assert from_python({"prompt": "?", **columns})[0].answer == answer


@pytest.mark.parametrize("column", ["environment", "Environment"])
def test_a_row_that_names_its_environment_needs_no_prompt_unless_one_is_named(load, column):
    table = f"{column},request,answer\nstock,Get to 5.,5"
    [task] = load("a.csv", table)
    assert (task.prompt, task.answer) == ([], "5")
    with pytest.raises(InputError, match="Did you mean request"):
        load("a.csv", table, prompt_column="requets")


def test_named_columns_win_and_info_keeps_all():
    row = {"prompt": "no", "answer": "no", "In": "2 + 2?", "Out": "4"}
    tasks = from_python(row, {"In": "?"}, prompt_column="in", answer_column="out")
    assert tasks[0] == Task("2 + 2?", "4", row)
    assert tasks[1].answer is None


def test_info_finds_a_column_in_any_case_and_keeps_its_name(load):
    [task] = load("a.csv", "Prompt, Level ,n,N\nWhy?,easy,1,2")
    for info in (task.info.copy(), copy.deepcopy(task).info, pickle.loads(pickle.dumps(task)).info):
        assert (info["level"], info.get("LEVEL"), "level" in info) == ("easy", "easy", True)
        assert (info["n"], info["N"], info.get("levels", 0), 1 in info) == ("1", "2", 0, False)
        assert json.dumps(info) == '{"Prompt": "Why?", "Level": "easy", "n": "1", "N": "2"}'
    with pytest.raises(KeyError):
        task.info["levels"]
    assert sys.getsizeof(task.info) == sys.getsizeof(dict(task.info))


@pytest.mark.parametrize("setting", ["prompt_column", "answer_column"])
def test_a_misspelt_column_names_its_setting(setting):
    with pytest.raises(InputError, match="Did you mean target") as error:
        from_python({"prompt": "?", "target": "4"}, **{setting: "targt"})
    assert error.value.problems[0].key == f"data.{setting}"


def test_the_last_reply_is_never_in_the_prompt():
    chat = [USER, REPLY]
    tasks = from_python({"messages": chat}, {"messages": chat, "answer": "four"})
    assert [(task.prompt, task.answer) for task in tasks] == [([USER], "4"), ([USER], "four")]
    assert tasks[0].info == {"messages": [USER, REPLY]}


def test_system_prompt_goes_only_where_there_is_none():
    own = [{"role": "system", "content": "Mine."}, USER]
    tasks = from_python(
        "2 + 2?", Task("2 + 2?", seed=7), {"prompt": own}, system_prompt="Be brief."
    )
    assert [task.prompt for task in tasks] == [[SYSTEM, USER], [SYSTEM, USER], own]
    assert tasks[1].seed == 7


@pytest.mark.parametrize("notation", [json.dumps, repr])
def test_messages_in_a_csv_cell(load, notation):
    cell = notation([SYSTEM, USER]).replace('"', '""')
    tasks = load("a.csv", f'prompt,answer\n"{cell}",4\n"[1, 2]",3\n')
    assert (tasks[0].prompt, tasks[1].question) == ([SYSTEM, USER], "[1, 2]")


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"messages": json.dumps([USER])[:-2]}, "not valid JSON"),
        ({"messages": [{"role": "usr", "content": "?"}]}, "Did you mean user"),
        ({"messages": [REPLY]}, "the prompt is empty"),
        ({"prompt": 42}, "neither text nor a chat message"),
        ("", "the prompt is empty"),
        (42, "not a task"),
    ],
)
def test_a_bad_item_is_named(item, cause):
    with pytest.raises(InputError, match=rf"(?s)tasks\[1\].*{cause}"):
        from_python("fine", item)


def test_roles_match_in_any_case():
    assert from_python({"prompt": [{**USER, "role": "User "}]})[0].prompt == [USER]


@pytest.mark.parametrize("items", ["tasks.csv", {"prompt": ["?"]}, Task("?")])
def test_what_is_not_a_list_is_refused(items):
    with pytest.raises(InputError, match="not a list of tasks"):
        tasks_from_python(items, DataSettings())


def test_seed_column(load):
    tasks = load("a.csv", "prompt,Seed\na,41\na,\na,apple\na,7.0")
    assert [task.seed for task in tasks] == [41, 1, 2, 7]


def test_completions(write):
    rows = [
        {"prompt": "2 + 2?", "completion": c, "answer": "4"} for c in ("4", [REPLY], "", None, 0)
    ]
    rollouts = load_completions(write("a.json", json.dumps(rows)), DataSettings())
    assert [rollout.text for rollout in rollouts] == ["4", "4", "", "", "0"]
    assert rollouts[1].messages == [USER, REPLY]
    assert rollouts[0].task.info == {"prompt": "2 + 2?", "answer": "4"}
    with pytest.raises(InputError, match="line 1: there is no completion"):
        load_completions(write("b.jsonl", '{"prompt": "?"}'), DataSettings())


def test_is_file_source(write):
    assert all(map(is_file_source, ["no/such.CSV", "a.jsonl.gz", str(write("tasks", ""))]))
    assert not any(map(is_file_source, ["openai/gsm8k", "org/set-v1.5", "x" * 5000]))


def test_public_coding_problems(shared_data):
    assert len([*iter_rows(shared_data / "humanevalplus" / "HumanEvalPlus-Mini.jsonl.gz")]) == 164


def test_importing_loads_no_heavy_library():
    heavy = "{'torch', 'pandas', 'datasets', 'pyarrow', 'openpyxl'}"
    code = f"import sys, art_unsloth.data.sources; print(*{heavy} & set(sys.modules))"
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root).strip() == b""
