"""Questions about any SQLite database, made from its own tables and values."""

import functools
import math
import random
import re
import sqlite3
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from art_unsloth.config.schema import DataSettings
from art_unsloth.envs.database import open_database, quoted
from art_unsloth.errors import InputError
from art_unsloth.types import Task, ToolCall

_SAMPLED_ROWS = 500
_LONGEST_VALUE = 60
_ATTEMPTS = 200
_AGGREGATES = {"MAX": "highest", "MIN": "lowest", "SUM": "total"}


@dataclass(frozen=True)
class _Table:
    name: str
    values: dict[str, list[Any]]  # of the columns that a question can filter on
    measures: list[str]  # the columns that are worth adding up
    links: list[tuple[str, str, str]]


class Questions:
    def __init__(self, settings: DataSettings) -> None:
        self._database = open_database(settings)
        self._read = functools.cache(self._database.read)
        described = (self._describe(name) for name in self._database.tables)
        self._tables = {table.name: table for table in described if table and table.values}

    def __call__(self, rng: random.Random) -> Task:
        for _ in range(_ATTEMPTS if self._tables else 0):
            question, (wanted, source, condition), tables = self._compose(rng)
            sql = f"SELECT {wanted} FROM {source} WHERE {condition}"
            try:
                ((answer,),) = self._read(sql)
                ((unfiltered,),) = self._read(f"SELECT {wanted} FROM {source}")
            except sqlite3.Error:  # such as a sum that overflows
                continue
            if _is_number(answer) and answer not in (0, 1, unfiltered):  # too good as guesses
                info = {"sql": sql, "tables": tables}
                return Task(f"{question} Look it up in the database.", str(answer), info)
        raise InputError(
            "No question can be made from this database: it needs rows with text or numbers.",
            "Write your own questions, and name their file in data.train.",
            "data.database",
        )

    def _compose(self, rng: random.Random) -> tuple[str, tuple[str, str, str], list[str]]:
        """The question, the three parts of its query, and the tables that it needs."""
        table = filtered = rng.choice(list(self._tables.values()))
        source, whose, mine, theirs = self._name(table.name), "", "", ""
        links = [link for link in table.links if link[1] in self._tables.keys() - {table.name}]
        if links and rng.random() < 0.6:
            own, other, key = rng.choice(links)
            filtered, mine, theirs = self._tables[other], "a.", "b."
            source += f" a JOIN {self._name(other)} b ON a.{self._name(own)} = b.{self._name(key)}"
            whose = f"that belong to {other} "
        column = rng.choice(list(filtered.values))
        value = rng.choice(filtered.values[column])
        if isinstance(value, str):
            words, test = f'is "{value}"', "= '" + value.replace("'", "''") + "'"
        else:
            relation, sign = rng.choice([("above", ">"), ("below", "<")])
            words, test = f"is {relation} {value}", f"{sign} {value!r}"
        those = f"{table.name} {whose}whose {column} {words}"
        measures = [name for name in table.measures if name != column]
        if measures and rng.random() < 0.7:
            function, measure = rng.choice(list(_AGGREGATES)), rng.choice(measures)
            question = f"What is the {_AGGREGATES[function]} {measure} of the {those}?"
            wanted = f"{function}({mine}{self._name(measure)})"
        else:
            question, wanted = f"How many rows are there in {those}?", "COUNT(*)"
        parts = (wanted, source, f"{theirs}{self._name(column)} {test}")
        return question, parts, list(dict.fromkeys([table.name, filtered.name]))

    def _describe(self, table: str) -> _Table | None:
        try:
            columns = [name for name, _ in self._database.columns(table)]
            listed = ", ".join(map(quoted, columns))
            rows = self._read(f"SELECT {listed} FROM {quoted(table)} LIMIT {_SAMPLED_ROWS}")
        except sqlite3.Error:  # a broken view, or a table that needs an extension
            return None
        spelled = {name.lower(): name for name in self._database.tables}
        keys = self._database.foreign_keys(table)
        links = [(own, spelled.get(other.lower(), other), key) for own, other, key in keys if key]
        values, measures = {}, []
        for name, cells in zip(columns, zip(*rows, strict=True), strict=False):
            present = [cell for cell in cells if cell is not None]
            if re.search(r"(?i:(^|_)id)$|[a-z]I[dD]$", name) or not present:
                continue
            if all(map(_is_number, present)):
                measures.append(name)
                values[name] = present
            elif texts := [c for c in present if isinstance(c, str) and _is_askable(c)]:
                values[name] = texts
        return _Table(table, values, measures, links)

    def _name(self, name: str) -> str:
        """Quoted only where SQLite needs it, as a model would write it."""
        trial = f"SELECT {name} FROM (SELECT 7 {name})"
        with suppress(sqlite3.Error):
            if name.isidentifier() and self._read(trial) == [(7,)]:
                return name
        return quoted(name)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _is_askable(text: str) -> bool:
    return 0 < len(text) <= _LONGEST_VALUE and text.isprintable()


def solve(task: Task) -> list[ToolCall]:
    return [
        ToolCall("list_tables"),
        *(ToolCall("describe_table", {"table": table}) for table in task.info["tables"]),
        ToolCall("run_query", {"sql": task.info["sql"]}),
    ]
