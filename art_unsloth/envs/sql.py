"""The `sql` task: read-only tools for a SQLite database, and questions made from its rows."""

import functools
import math
import random
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from art_unsloth.config.schema import DataSettings
from art_unsloth.errors import InputError
from art_unsloth.types import Task, ToolCall

MAX_ROWS = 20
QUERY_SECONDS = 2.0
_MAX_VALUE_BYTES = 2**24
_SHOWN_CHARACTERS = 200  # of one cell
_READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
_FIRST = ["Ana", "Ben", "Chloe", "Dev", "Emma", "Finn", "Grace", "Hugo", "Ivy", "Jack"]
_LAST = ["Berg", "Costa", "Diaz", "Ito", "Khan", "Moreau", "Novak", "Okafor"]
_CITIES = ["Accra", "Bergen", "Cusco", "Delhi", "Graz", "Kyoto", "Lyon", "Perth", "Porto", "Quito"]
_COLOURS = ["black", "blue", "green", "grey", "red", "white"]
_GOODS = {
    "garden": ["hose", "rake", "spade"],
    "kitchen": ["bowl", "kettle", "pan"],
    "office": ["chair", "lamp", "stapler"],
    "travel": ["backpack", "tent", "torch"],
}
_STATUSES = ["cancelled", "delivered", "packed", "returned", "shipped"]
_TABLES = """
CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT, city TEXT, age INTEGER);
CREATE TABLE products (
    id INTEGER PRIMARY KEY, name TEXT, category TEXT, price INTEGER, stock INTEGER
);
CREATE TABLE orders (
    id INTEGER PRIMARY KEY, customer_id INTEGER REFERENCES customers (id),
    product_id INTEGER REFERENCES products (id), quantity INTEGER, status TEXT
);
"""
_SAMPLED_ROWS = 500
_LONGEST_VALUE = 60
_ATTEMPTS = 200
_AGGREGATES = {"MAX": "highest", "MIN": "lowest", "SUM": "total"}


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Database:
    """A SQLite file, or its bytes. Each call has its own connection, so nothing carries over."""

    def __init__(self, source: Path | bytes) -> None:
        self._source = source
        fix = "Name a SQLite file that has at least one table."
        try:
            names = self.read(
                "SELECT name FROM pragma_table_list WHERE schema = 'main' AND type != 'shadow' "
                "AND name NOT GLOB 'sqlite_*' ORDER BY name"
            )
        except (sqlite3.Error, OSError) as error:
            raise InputError(f"Cannot read {source!s}: {error}.", fix, "data.database") from error
        self.tables: list[str] = [name for (name,) in names]
        if not self.tables:
            raise InputError(f"{source!s} has no tables.", fix, "data.database")

    def list_tables(self) -> str:
        """List the tables of the database."""
        return ", ".join(self.tables)

    def describe_table(self, table: str) -> str:
        """Show a table's columns, their types and the tables that they refer to."""
        if not (columns := self.columns(table)):
            raise ValueError(f"there is no table {table!r}. The tables are: {self.list_tables()}")
        links = {own: f" -> {other}.{key}" for own, other, key in self.foreign_keys(table)}
        return "\n".join(f"{name} {kind}".strip() + links.get(name, "") for name, kind in columns)

    def run_query(self, sql: str) -> str:
        """Run one SQLite SELECT statement and show its first rows."""
        deadline = time.monotonic() + QUERY_SECONDS
        with self._connected() as connection:
            connection.execute("PRAGMA query_only = 1")
            connection.set_authorizer(_authorize)
            connection.set_progress_handler(lambda: time.monotonic() > deadline, 100)
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_VALUE_BYTES)
            connection.setlimit(sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH, 200)
            try:
                cursor = connection.execute(sql)
                rows = [_shown(row) for _, row in zip(range(MAX_ROWS + 1), cursor, strict=False)]
            except sqlite3.DatabaseError as error:
                code = getattr(error, "sqlite_errorcode", None)
                if code == sqlite3.SQLITE_INTERRUPT:
                    raise TimeoutError(f"the query ran for over {QUERY_SECONDS:g} s") from error
                if code == sqlite3.SQLITE_AUTH:
                    raise PermissionError("only SELECT is allowed") from error
                raise
            header = " | ".join(column[0] for column in cursor.description or ())
        if len(rows) > MAX_ROWS:
            rows[MAX_ROWS] = f"(more than {MAX_ROWS} rows)"
        return "\n".join([header, *(rows or ["(no rows)"])])

    def columns(self, table: str) -> list[tuple[str, str]]:
        return self.read("SELECT name, type FROM pragma_table_xinfo(?) WHERE hidden != 1", table)

    def foreign_keys(self, table: str) -> list[tuple[str, str, str]]:
        """The column, the other table and its column, for each key of one column."""
        return self.read(
            'SELECT "from", "table", coalesce("to", (SELECT name FROM pragma_table_info(k."table") '
            "WHERE pk = 1)) FROM pragma_foreign_key_list(?) k GROUP BY id HAVING count(*) = 1",
            table,
        )

    def read(self, sql: str, *parameters: Any) -> list[Any]:
        """Only for this package's own statements. A model's go through `run_query`."""
        with self._connected() as connection:
            return connection.execute(sql, parameters).fetchall()

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        source = self._source
        address = ":memory:" if isinstance(source, bytes) else _read_only_address(source)
        with closing(sqlite3.connect(address, uri=True)) as connection:
            if isinstance(source, bytes):
                connection.deserialize(source)
            connection.text_factory = lambda raw: raw.decode(errors="replace")
            yield connection


def _authorize(action: int, subject: str | None, *_: object) -> int:
    """Read-only mode alone would still let ATTACH and VACUUM INTO write other files."""
    # Full-text tables and json_each declare themselves this way. It is refused if it ever runs.
    is_declaring = action == sqlite3.SQLITE_UPDATE and subject == "sqlite_master"
    is_checking = action == sqlite3.SQLITE_PRAGMA and subject == "data_version"
    is_allowed = action in _READING or is_declaring or is_checking
    return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY


def open_database(settings: DataSettings) -> Database:
    return Database(Path(settings.database) if settings.database else generate_shop(settings.seed))


def _read_only_address(path: Path) -> str:
    with path.open("rb") as file:
        uses_wal = file.read(19)[18:] == b"\2"
    # A reader would leave -wal and -shm files beside a WAL database that nobody has open.
    is_at_rest = uses_wal and not path.with_name(f"{path.name}-wal").exists()
    return f"{path.absolute().as_uri()}?mode=ro{'&immutable=1' * is_at_rest}"


def _shown(row: tuple[Any, ...]) -> str:
    return " | ".join("NULL" if cell is None else str(cell)[:_SHOWN_CHARACTERS] for cell in row)


def generate_shop(seed: int) -> bytes:
    """The database that is used if the user names none."""
    rng = random.Random(seed)
    customers = [
        (f"{first} {last}", rng.choice(_CITIES), rng.randint(18, 85))
        for first in _FIRST
        for last in _LAST
    ]
    products = [
        (f"{colour} {item}", category, rng.randint(5, 400), rng.randint(0, 900))
        for category, items in _GOODS.items()
        for item in items
        for colour in _COLOURS
    ]
    orders = [
        (
            *(rng.randint(1, len(customers)), rng.randint(1, len(products))),
            *(rng.randint(1, 60), rng.choice(_STATUSES)),
        )
        for _ in range(1500)
    ]
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(_TABLES)
        connection.executemany("INSERT INTO customers VALUES (NULL, ?, ?, ?)", customers)
        connection.executemany("INSERT INTO products VALUES (NULL, ?, ?, ?, ?)", products)
        connection.executemany("INSERT INTO orders VALUES (NULL, ?, ?, ?, ?)", orders)
        connection.commit()
        return connection.serialize()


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
            if _is_number(answer) and answer not in (0, 1, unfiltered):  # too easy to guess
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
        """Quote a name only where SQLite needs that, as a model would."""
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
