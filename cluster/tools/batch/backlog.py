"""The rows that have no result yet. They are kept on disk, so memory does not grow with a file."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from cluster.tools.batch.input_file import Row, broken_row
from protocol.errors import SetupError

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE rows (
        id TEXT UNIQUE, line INTEGER, custom_id TEXT, route TEXT, prefix_key BLOB, problem TEXT,
        body BLOB
    );
    CREATE INDEX in_sending_order ON rows (prefix_key);
    CREATE TABLE custom_ids (custom_id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID;
    CREATE TABLE models (name TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE answered (id TEXT PRIMARY KEY) WITHOUT ROWID;
"""


class Backlog:
    def __init__(self, database: sqlite3.Connection) -> None:
        self.total_rows = 0
        self.sendable_rows = 0
        self.first_broken: Row | None = None
        self._execute = database.execute
        database.executescript(_SCHEMA)

    def add(self, row: Row) -> None:
        """A row that repeats an earlier row's `custom_id` is added as a broken one."""
        if row.problem is None and (first_line := self._claim_custom_id(row)) is not None:
            row = broken_row(row.line, row.custom_id, f"line {first_line} has the same custom_id")
        values = row._replace(custom_id=json.dumps(row.custom_id))._asdict()
        self.total_rows += self._execute(
            "INSERT OR IGNORE INTO rows "
            "VALUES (:id, :line, :custom_id, :route, :prefix_key, :problem, :body)",
            values,
        ).rowcount
        if row.problem is None:
            self.sendable_rows += 1
            self._execute("INSERT OR IGNORE INTO models VALUES (?)", [row.model or ""])
        elif self.first_broken is None:
            self.first_broken = row

    def has(self, row_id: str) -> bool:
        return self._execute("SELECT 1 FROM rows WHERE id = ?", [row_id]).fetchone() is not None

    def names_model(self, name: str) -> bool:
        """Whether any row does. The empty name stands for rows that name no model."""
        return self._execute("SELECT 1 FROM models WHERE name = ?", [name]).fetchone() is not None

    def mark_answered(self, row_id: str) -> bool:
        """False if the row was marked already."""
        return bool(self._execute("INSERT OR IGNORE INTO answered VALUES (?)", [row_id]).rowcount)

    def unanswered(self) -> Iterator[Row]:
        """Rows with a common prefix come together, so that the prefix is computed once."""
        for row_id, line, custom_id, route, body, problem in self._execute(
            "SELECT id, line, custom_id, route, body, problem FROM rows "
            "WHERE id NOT IN answered ORDER BY prefix_key, rowid"
        ):
            yield Row(row_id, line, json.loads(custom_id), route, body, problem=problem)

    def _claim_custom_id(self, row: Row) -> int | None:
        """Returns the line of the row that already has it, if there is one."""
        key = json.dumps(row.custom_id)
        earlier = self._execute("SELECT line FROM custom_ids WHERE custom_id = ?", [key]).fetchone()
        if earlier is not None:
            return int(earlier[0])
        self._execute("INSERT INTO custom_ids VALUES (?, ?)", [key, row.line])
        return None


@contextmanager
def temporary_backlog() -> Iterator[Backlog]:
    try:
        # With no name, SQLite uses a file that disappears even if the process is killed.
        with closing(sqlite3.connect("")) as database:
            yield Backlog(database)
    except sqlite3.OperationalError as error:
        raise SetupError(
            f"cannot keep a temporary copy of the input ({error}); set TMPDIR to a folder with room"
        ) from None
