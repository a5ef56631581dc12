from datetime import date, datetime, time
from decimal import Decimal

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from art_unsloth.config.schema import DataSettings
from art_unsloth.data.sources import load_tasks
from art_unsloth.errors import InputError


def tasks_in(path):
    return load_tasks(str(path), DataSettings(), split="train")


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
        ((datetime(2024, 2, 1), "dd/mm/yyyy"), "2024-02-01"),
        ((time(9, 30), "h:mm"), "09:30"),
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
