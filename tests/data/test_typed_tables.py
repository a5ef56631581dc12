from datetime import date, datetime, time, timedelta
from decimal import Decimal

import openpyxl
import pyarrow
import pytest
from openpyxl.styles.numbers import BUILTIN_FORMATS
from pyarrow import parquet

from art_unsloth.config.schema import DataSettings
from art_unsloth.data.conversations import load_conversations
from art_unsloth.data.sources import load_completions, load_tasks
from art_unsloth.errors import InputError


def tasks_in(path, split="train"):
    return load_tasks(str(path), DataSettings(train_split=split), split=split)


def save_workbook(folder, **sheets):
    """A cell is a value, or a value and its number format."""
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row, cells in enumerate(rows, 1):
            for column, cell in enumerate(cells, 1):
                value, style = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.cell(row, column, value).number_format = style
    workbook.save(folder / "a.xlsx")
    return folder / "a.xlsx"


def test_spreadsheet_cells_read_as_they_look(tmp_path):
    looks = [
        ("007", "007"),
        (4, "4"),
        (0.1 + 0.2, "0.3"),
        ((7, "000"), "007"),
        ((1.1, "0.00"), "1.10"),
        ((-1234.5, "#,##0.00"), "-1,234.50"),
        ((0.07, "0%"), "7%"),
        ((0.05, "00%"), "05%"),
        ((1.1, r"0.00_);[Red]\(0.00\)"), "1.10"),
        ((-1.1, r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'), "-1.10"),
        ((1.1, r"#,##0.00\ [$€-407]"), "1.10"),
        ((2.5, '0.00 "m2, 100%"'), "2.50"),
        ((1.1, BUILTIN_FORMATS[44]), "1.10"),
        ((1.1, "0.00#"), "1.10"),
        ((2.675, "0.00"), "2.68"),
        ((6.02e23, "0.00E+00"), "602000000000000000000000"),
        ((0.75, "# ?/?"), "0.75"),
        ((1234567, '0.0,,"M"'), "1234567"),
        ((12, "[<10]0.0;0"), "12"),
        ((datetime(2024, 2, 1), "dd/mm/yyyy"), "01/02/2024"),
        ((datetime(2024, 2, 1), "d-mmm-yy"), "1-Feb-24"),
        ((datetime(2024, 2, 1), r"[$-409]dddd\,\ mmmm\ d;@"), "Thursday, February 1"),
        ((datetime(2024, 2, 1), "mm-dd-yy"), "2024-02-01"),  # the system's own short date
        ((datetime(2024, 2, 1, 0, 5), "yyyy-mm-dd h:mm AM/PM"), "2024-02-01 12:05 AM"),
        ((time(3, 45), "h:mm"), "3:45"),
        ((time(3, 45), "hh:mm:ss"), "03:45:00"),
        ((time(0, 3, 59, 960_000), "mm:ss.0"), "04:00.0"),
        ((timedelta(hours=26, minutes=5), "[h]:mm"), "26:05"),
        (True, "TRUE"),
        (None, None),
    ]
    path = save_workbook(tmp_path, Tasks=[["prompt", "answer"], *(["?", c] for c, _ in looks)])
    assert [task.answer for task in tasks_in(path)] == [text for _, text in looks]


def test_the_sheet_with_the_tasks_is_found(tmp_path, caplog):
    path = save_workbook(
        tmp_path,
        Cover=[["Read me"]],
        Tasks=[["Quiz"], [], [None, "Question ", "Answer"], [None, "Why?", "So", "a note"]],
    )
    [task] = tasks_in(path)
    assert task.info == {"Question": "Why?", "Answer": "So", "column 4": "a note"}
    assert "not 'Cover'" in caplog.text


def test_each_use_takes_its_own_sheet(tmp_path):
    path = save_workbook(
        tmp_path,
        Quiz=[["question", "answer"], ["Why?", "So"]],
        Chats=[["prompt", "completion"], ["Hi", "Hello"]],
        Test=[["question", "answer"], ["How?", "Thus"]],
        Harder=[["question"], ["Who?"]],
    )
    for split, question in {"train": "Why?", "test": "How?", "harder": "Who?"}.items():
        assert [task.question for task in tasks_in(path, split)] == [question]
    [chat] = load_conversations(str(path), DataSettings(), "train")
    [rollout] = load_completions(path, DataSettings())
    assert (chat.messages[-1]["content"], rollout.text) == ("Hello", "Hello")
    with pytest.raises(InputError, match=r"(?s)data\.train_split.*no sheet 'Hardr'.*Harder"):
        tasks_in(path, "Hardr")


def test_a_long_sheet_is_read_to_its_end(tmp_path):
    path = save_workbook(tmp_path, Tasks=[["prompt"], *([n] for n in range(40))])
    assert [task.question for task in tasks_in(path)] == list(map(str, range(40)))


def test_a_formula_without_a_result_is_not_an_empty_answer(tmp_path):
    path = save_workbook(tmp_path, Tasks=[["prompt", "answer"], ["2 + 2?", "=2+2"]])
    with pytest.raises(InputError, match="sheet Tasks, cell B2: the formula has no saved result"):
        tasks_in(path)


def test_parquet_values_fit_in_json(tmp_path):
    prompt = [{"role": "system", "content": "Hi", "name": "x"}, {"role": "user", "content": "?"}]
    row = {"prompt": prompt, "answer": Decimal("1.10"), "days": [date(2024, 2, 1)], "seed": 9}
    table = pyarrow.Table.from_pylist([{**row, "score": float("nan")}])
    parquet.write_table(table, tmp_path / "a.parquet")
    [task] = tasks_in(tmp_path / "a.parquet")
    assert (task.prompt, task.answer, task.seed) == (prompt, "1.10", 9)
    assert (task.info["days"], task.info["score"]) == (["2024-02-01"], None)
