"""Read-only tools over a SQLite database."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from art_unsloth.config.schema import DataSettings
from art_unsloth.envs.shop import generate_shop
from art_unsloth.errors import InputError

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


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Database:
    """A file, or the bytes of one. Each call has its own connection, so nothing carries over."""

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
        """For this package's own statements, never a model's."""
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
