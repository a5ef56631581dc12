import sqlite3
from contextlib import closing

import pytest

import art_unsloth as au
from art_unsloth.backends.portable.sampler import TreeSampler
from art_unsloth.envs import sql
from art_unsloth.envs.sql import Database
from art_unsloth.envs.tasks import BUILT_IN_TASKS
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import Sample, ToolCall
from tests.runs_on_disk import letters, read_rows, short_run, step_rows

WRITES = [
    'DROP TABLE "pet owners"',
    "DELETE FROM pets",
    "UPDATE pets SET age = 0 RETURNING age",
    "WITH x AS (SELECT 1) INSERT INTO pets (age) SELECT * FROM x",
    "CREATE TEMP TABLE t (a)",
    "PRAGMA journal_mode = DELETE",
    "PRAGMA writable_schema = 1",
    "ATTACH 'other.db' AS other",
    "VACUUM INTO 'copy.db'",
    "UPDATE sqlite_master SET sql = ''",
    "SELECT 1; DELETE FROM pets",
    "SELECT load_extension('x')",
]


@pytest.fixture(params=["DELETE", "WAL"])
def file(request, tmp_path, monkeypatch):
    (folder := tmp_path / "my data?").mkdir()
    monkeypatch.chdir(folder)
    with closing(sqlite3.connect("pets #1.db")) as connection:
        connection.executescript(
            f"PRAGMA journal_mode = {request.param};"
            'CREATE TABLE "pet owners" (id INTEGER PRIMARY KEY, "order" TEXT, photo BLOB);'
            'CREATE TABLE pets (owner_id REFERENCES "pet owners", kind TEXT, age REAL);'
            "CREATE TABLE unused (a);"
        )
        owners = [(f"O'Neil {n}", b"\xff") for n in range(10)]
        connection.executemany('INSERT INTO "pet owners" VALUES (NULL, ?, ?)', owners)
        pets = [(n % 10 + 1, ["cat", "dog", None][n % 3], n / 2) for n in range(60)]
        connection.executemany("INSERT INTO pets VALUES (?, ?, ?)", pets)
        connection.commit()
    return folder / "pets #1.db"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_tools_list_describe_and_query(file):
    tools = Database(file)
    assert tools.list_tables() == "pet owners, pets, unused"
    assert tools.describe_table("pets") == "owner_id -> pet owners.id\nkind TEXT\nage REAL"
    assert tools.run_query("SELECT kind, age FROM pets WHERE age = 1") == "kind | age\nNULL | 1.0"
    with pytest.raises(ValueError, match="no table"):
        tools.describe_table("pets); DROP TABLE pets")


def test_time_rows_and_size_are_limited(file, monkeypatch):
    monkeypatch.setattr(sql, "QUERY_SECONDS", 0.2)
    tools, endless = (
        Database(file),
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)",
    )
    assert tools.run_query(f"{endless} SELECT i FROM n").endswith("20\n(more than 20 rows)")
    with pytest.raises(TimeoutError):
        tools.run_query(f"{endless} SELECT count(*) FROM n")
    with pytest.raises(sqlite3.Error, match="too big"):
        tools.run_query("SELECT randomblob(1e9)")


@pytest.mark.parametrize("content", [None, b"", b"not a database" * 20])
def test_a_bad_file_is_explained(tiny_qwen, tmp_path, content):
    if content is not None:
        (tmp_path / "x.db").write_bytes(content)
    config = short_run(tiny_qwen, data__train="sql", data__database=str(tmp_path / "x.db"))
    assert {problem.key for problem in au.check(config).problems} == {"data.database"}
    assert (tmp_path / "x.db").exists() == (content is not None)


def test_questions_about_a_users_database_are_answered_by_their_queries(file):
    data = au.load_config({}, {"data.database": str(file)}).data
    tasks = BUILT_IN_TASKS["sql"].generate(60, data, held_out=False)
    assert len(tasks) == 60
    assert any("JOIN" in task.info["sql"] for task in tasks)
    for task in tasks:
        assert Database(file).run_query(task.info["sql"]).splitlines()[1] == task.answer


def test_training_leaves_the_file_unchanged_whatever_is_asked(
    file, tiny_qwen, tmp_path, monkeypatch
):
    chat, before = ChatFormat.load(str(tiny_qwen)), contents(file.parent)

    def opening_with_writes(self, requests, sampling, sample=TreeSampler.sample):
        if requests[0].max_tokens != 400:
            return sample(self, requests, sampling)
        queries = [WRITES[request.episode % len(WRITES)] for request in requests]
        texts = [chat.calls.write(ToolCall("run_query", {"sql": sql})) for sql in queries]
        return [Sample(ids, [0.0] * len(ids), "stop") for ids in map(chat._encode, texts)]

    monkeypatch.setattr(TreeSampler, "sample", opening_with_writes)
    config = short_run(
        tiny_qwen,
        data__train="sql",
        data__database=str(file),
        grpo__max_steps=2,
        grpo__max_completion_length=400,
        grpo__per_device_train_batch_size=12,
        eval__size=0,
    )
    run = au.train(config, rewards=[letters], output_dir=tmp_path / "run").folder
    assert contents(file.parent) == before
    assert all(row["grad_norm"] > 0 for row in step_rows(run))
    assert {row["completion"][1]["error"] for row in read_rows(run / "rollouts.jsonl")} == {
        "exception"
    }


def test_full_text_json_and_generated_columns_can_be_read(tmp_path):
    with closing(sqlite3.connect(tmp_path / "x.db")) as connection:
        connection.executescript(
            "CREATE VIRTUAL TABLE notes USING fts5(body); INSERT INTO notes VALUES ('red fox');"
            "CREATE TABLE sizes (a INT, twice INT AS (2 * a));"
        )
    tools = Database(tmp_path / "x.db")
    assert (tools.list_tables(), tools.describe_table("sizes")) == (
        "notes, sizes",
        "a INT\ntwice INT",
    )
    assert tools.run_query("SELECT body FROM notes WHERE notes MATCH 'fox'") == "body\nred fox"
    assert tools.run_query("SELECT value FROM json_each('[7]')") == "value\n7"
