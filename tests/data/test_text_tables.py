import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from art_unsloth.config.schema import DataSettings
from art_unsloth.data import rows, tables
from art_unsloth.data.conversations import load_conversations
from art_unsloth.data.files import iter_rows, json_rows
from art_unsloth.data.tables import delimited_rows
from art_unsloth.errors import InputError

CSV = 'question,answer\n"One, two;\nthree?",007\nSodium?,NA\n'
ONE = '{"question": "One, two;\\nthree?", "answer": "007"}'
TWO = '{"question": "Sodium?", "answer": "NA"}'
SAME_TASKS = {
    "clean.csv": CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "semicolons.csv": 'question;answer\n"One, two;\nthree?";007\nSodium?;NA\n',
    "tabs.csv": 'question\tanswer\n"One, two;\nthree?"\t007\nSodium?\tNA',
    "commas.tsv": CSV,
    "hint.csv": 'sep=:\nquestion:answer\n"One, two;\nthree?":007\nSodium?:NA\n',
    "title.csv": "My tasks,\n\n" + CSV,
    "wide-title.csv": "Tasks, March, final\n" + CSV,
    "header.csv": CSV.replace("question,answer", " Question ,ANSWER ,,"),
    "spaced.csv": 'question, answer\n"One, two;\nthree?", "007"\nSodium?, NA\n',
    "quoted.csv": CSV.replace("question,answer", ' "question" ,"answer" '),
    "quoted-spaced.csv": '"question" , "answer"\n"One, two;\nthree?", "007"\nSodium?, NA\n',
    "gaps.csv": CSV.replace("Sodium", "\n,\n , \nSodium"),
    "joined.csv": CSV.replace("Sodium", "\ufeffquestion,answer\nSodium"),
    "joined-case.csv": CSV.replace("Sodium", " Question,ANSWER,\nSodium"),
    "joined-order.csv": CSV.replace("Sodium?,NA", "Answer,question\nNA,Sodium?"),
    "joined-more.csv": CSV.replace("Sodium?,", "question,level,answer\nSodium?,1,"),
    "joined-fewer.csv": CSV.replace("answer", "answer,level").replace(
        "Sodium", "question,answer\nSodium"
    ),
    "ruled.csv": CSV.replace("answer", "answer\n:---,-----"),
    "fence.csv": f"```csv\n{CSV}```\n",
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "signs.csv": CSV.replace("answer", "answer,notes; in|out"),
    "clean.jsonl": f"{ONE}\n\n{{}}\n{TWO}",
    "array.jsonl": f"[\n{ONE},\n{TWO},\n]",
    "role.json": f"[{ONE}, {TWO}]".replace('{"q', '{"role": "user", "content": "?", "q'),
    "lines.json": f"{ONE}\n{TWO}\n",
    "wrapped.json": f'{{"version": 1, "data": [{ONE}, {TWO}]}}',
    "comments.jsonl": f"// mine\n{ONE}\n# {ONE}\n{TWO}\n",
    "fence.jsonl": f"```json\n{ONE}\n{TWO}\n```",
    "no-suffix": f"{ONE}\n{TWO}\n",
}


@pytest.mark.parametrize("name", SAME_TASKS)
def test_files_as_people_save_them(load, name):
    tasks = load(name, SAME_TASKS[name])
    assert [(task.question, task.answer, task.seed) for task in tasks] == [
        ("One, two;\nthree?", "007", 0),
        ("Sodium?", "NA", 1),
    ]


BROKEN = {
    "wide.csv": (CSV + "What is 1,5?,2\n", "line 5: the row has 3 cells"),
    "open.csv": (CSV + '"Why,1\nHow,2\n', "line 5: a cell opens with a double quote"),
    "twice.csv": ("answer,question,answer\n1,a,2\n", "line 1: .* 2 columns named 'answer'"),
    "case.csv": ("Question,QUESTION\na,b\n", "line 2: .* could both be"),
    "blank.csv": (CSV + ",4\n", "line 5: the prompt is empty"),
    "headless.csv": ("Why?,1\nHow?,2\n", "line 2: there is no prompt"),
    "header-only.csv": ("question,answer\n", "has no rows"),
    "empty.jsonl": ("", "has no rows"),
    "brace.jsonl": (f"{ONE}\n{TWO[:-1]}\n{ONE}", "line 2: the row is not valid JSON"),
    "cut.json": (f"[{ONE},\n{TWO}", "line 1: the row is not valid JSON"),
    "one-line.json": (
        f'[{ONE}, {TWO}, {{"question": "", "answer": 1}}]',
        "line 1, row 3: the prompt is empty",
    ),
    "number.jsonl": (f"{ONE}\n\n7", "line 3: 7 is not a row"),
    "twice.jsonl": ('{"prompt": "a", "prompt": "b"}', "line 1: .*'prompt' appears twice"),
    "half.jsonl": ('{"prompt": "a\\ud83d"}', "line 1: .* half of a character"),
    "deep.jsonl": ('{"prompt": "a", "x": ' + "[" * 100 + "]" * 100 + "}", "100 levels"),
    "deep.csv": (
        "prompt\n[{'role': 'user', 'content': " + "[" * 100 + "]" * 100 + "}]",
        "100 levels",
    ),
    "deeper.jsonl": ("[" * 100_000, "100 levels"),
    "old.xls": ("", "not a supported format"),
    "text.xlsx": (CSV, "cannot be read as an Excel workbook"),
    "text.parquet": (CSV, "cannot be read as Parquet"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_names_itself_the_line_and_the_cause(load, name):
    content, cause = BROKEN[name]
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        load(name, content)


@pytest.mark.parametrize(("name", "content"), [("a.csv", CSV), ("a.jsonl", ONE)])
def test_row_length_limit(load, monkeypatch, name, content):
    monkeypatch.setattr(rows, "MAX_ROW_CHARACTERS", 12)
    with pytest.raises(InputError, match="longer than the limit"):
        load(name, content)


def test_rows_inside_a_file_that_is_itself_a_task_are_warned_of(load, caplog):
    assert len(load("a.json", f'{{"prompt": "Be brief.", "data": [{ONE}, {TWO}]}}')) == 1
    assert "a.json: read as one row" in caplog.text


def test_a_long_cell_is_read_whole(load):
    assert len(load("a.csv", "prompt,answer\n" + "a" * 200_000 + ",1")[0].question) == 200_000


def test_one_column_needs_no_quotes_around_commas(load):
    tasks = load("a.csv", 'Ideas\nprompt\nOne, two?\n"Three, four?"\n')
    assert [task.question for task in tasks] == ["One, two?", "Three, four?"]


def test_unquoted_tsv_keeps_its_quotes(load):
    assert load("a.tsv", 'prompt\tanswer\n"Hi" means?\thello\n')[0].question == '"Hi" means?'


def test_quotes_that_may_have_swallowed_rows_of_a_tsv_are_warned_of(load, caplog):
    assert len(load("a.tsv", 'prompt\tanswer\n"Hi,\nyou"\t1\n')) == 1
    assert not caplog.text
    assert len(load("a.tsv", 'prompt\tanswer\nHi\t1\n"To be\t2\nor not"\t3\n')) == 2
    assert "a.tsv, line 3: quotes join this line and the next" in caplog.text


@pytest.mark.parametrize(
    "below",
    [
        "Total,7",
        "Total questions,2",
        "Total,EUR 6",
        "\nGRAND TOTAL:,7\nAverage,3.5\nExported in May,",
    ],
)
def test_a_total_is_left_out_with_a_note(load, caplog, below):
    assert [task.answer for task in load("a.csv", CSV + below) if task.answer] == ["007", "NA"]
    assert "left out, as it is a total" in caplog.text
    assert load("a.csv", CSV + "Total,Gesamt")[-1].answer == "Gesamt"


def test_a_space_in_the_header_does_not_unindent_a_prompt(load):
    [task] = load("a.csv", "question, answer\n    indented(), 007")
    assert (task.question, task.answer) == ("    indented()", "007")


def test_a_file_that_was_cut_short_is_called_that(load):
    with pytest.raises(InputError, match="ends too early"):
        load("a.json", f"[{ONE},\n{TWO}\n")


def test_a_title_may_be_a_usual_name(load):
    [task] = load("a.csv", "Question\n\nquestion,level\nWhy?,1")
    assert task.info == {"question": "Why?", "level": "1"}


@pytest.mark.parametrize(
    "body", ["why,question", "why,question\nhow,question", "a,b\n" * 3 + "why,question\nc,d"]
)
def test_a_cell_with_a_usual_name_is_not_the_header(write, body):
    found = iter_rows(write("a.csv", f"word,kind\n{body}"), expected=["question"])
    assert [f"{row.values['word']},{row.values['kind']}" for row in found] == body.split()


@pytest.mark.parametrize("title", ["Chats,May", "From:,Ann\n\nDate:,1 May, 2024"])
@pytest.mark.parametrize("second", ["Completion", "response", "topic"])
def test_a_title_may_be_as_wide_as_the_header(load, tmp_path, caplog, title, second):
    [task] = load("a.csv", f"{title}\nprompt,{second}\nHi,007\n")
    assert task.info == {"prompt": "Hi", second: "007"}
    assert "a.csv, line 1: skipped" in caplog.text
    if second != "topic":
        [chat] = load_conversations(str(tmp_path / "a.csv"), DataSettings(), "train")
        assert [message["content"] for message in chat.messages] == ["Hi", "007"]


def test_only_a_whole_header_is_a_repeat_and_the_first_spelling_stays(load, caplog):
    tasks = load("a.csv", "Question,Answer,Kind\nquestion,answer,pair\nkind,answer,question\na,b,c")
    assert [task.info for task in tasks] == [
        {"Question": "question", "Answer": "answer", "Kind": "pair"},
        {"Question": "c", "Answer": "b", "Kind": "a"},
    ]
    assert "a.csv, line 3: skipped a repeat of the header" in caplog.text


def test_a_title_is_found_without_expected_names_and_reported(write, caplog):
    found = iter_rows(write("a.csv", "My words\n\nword;kind\nwhy;1\n"))
    assert [(row.values, row.where) for row in found] == [
        ({"word": "why", "kind": "1"}, "a.csv, line 4")
    ]
    assert "a.csv, line 1: skipped 'My words'" in caplog.text


def test_unnamed_columns_and_short_rows_are_kept(load, caplog):
    [task] = load("a.csv", ",prompt,answer\n0,Why?\n")
    assert task.info == {"column 1": "0", "prompt": "Why?", "answer": ""}
    assert "line 2: fewer cells" in caplog.text


@pytest.mark.parametrize(
    ("below", "warning"),
    [
        ("Exported in May,\n", "line 5: 'Exported in May' looks like a note"),
        ("1 / 0?,#DIV/0!\n", "line 5: #DIV/0! is a formula's error"),
    ],
)
def test_what_a_spreadsheet_adds_is_kept_and_warned_of(load, caplog, below, warning):
    assert len(load("a.csv", CSV + below)) == 2 + below.count(",")
    assert f"a.csv, {warning}" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        CSV + "Total of 3 and 4?,7",
        CSV + "Total of both?,7",
        "prompt,answer\nTotal sales,3\nTotal costs,2",
        "kind,prompt\nsum,1 + 1?\nsum,2 + 2?",
        "prompt,answer\nWhy?,\nHow?,",
    ],
)
def test_ordinary_last_rows_are_not_warned_of(load, caplog, text):
    load("a.csv", text)
    assert not caplog.text


CELL = st.text(alphabet='ab ,;\t|"\né\u2028')
TABLE = st.lists(
    st.fixed_dictionaries({"prompt": CELL.filter(str.strip), "answer": CELL}), min_size=1
)


@given(
    TABLE,
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "\n\n", "My tasks\n", "sep={}\n", "sep={}\nMy tasks\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([1, tables.HEADER_SEARCH_ROWS]),
)
def test_a_table_is_read_back_however_it_is_saved(
    tmp_path_factory, table, delimiter, quoting, above, encoding, newline, copies
):
    table = table * copies
    text = io.StringIO()
    writer = csv.DictWriter(
        text, ["prompt", "answer"], delimiter=delimiter, quoting=quoting, lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(table)
    path = tmp_path_factory.getbasetemp() / "saved.csv"
    path.write_text(above.format(delimiter) + text.getvalue(), encoding, newline=newline)
    found = iter_rows(path, expected=["prompt", "answer"])
    assert [row.values for row in found] == table


@given(TABLE, st.booleans(), st.sampled_from([None, 2]))
def test_json_round_trips(table, as_array, indent):
    values = [table] if as_array else table
    text = "\n".join(json.dumps(value, indent=indent, ensure_ascii=False) for value in values)
    assert [row.values for row in json_rows(text, "a.json", {"prompt"})] == table


@given(st.lists(st.sampled_from([*'{}[]",;:\t\n a1\\', '"prompt"', "sep="])).map("".join))
def test_any_text_gives_rows_or_a_located_error(text):
    for parse in (
        lambda: json_rows(text, "f", set()),
        lambda: delimited_rows(text, "f", set()),
    ):
        try:
            places = [row.where for row in parse()]
        except InputError as error:
            places = [error.problems[0].cause]
        assert all(place.startswith("f, ") for place in places)
