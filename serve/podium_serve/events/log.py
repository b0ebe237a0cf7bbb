"""The SQLite database of the requests that were appended to a bundle."""

import os
import sqlite3
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from filelock import FileLock

from podium.errors import InputError
from podium.state import StateDirectory, stored_as

BUSY_TIMEOUT_SECONDS = 300
REQUEST_KEY_SECONDS = 86_400
"""How long a repeated request is recognized by its id."""
CHECKPOINT_KEY = "events"

_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS state (log_id TEXT NOT NULL, pruned_sequence INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS entries (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT,
    time REAL NOT NULL,
    request_key TEXT UNIQUE,
    request BLOB
);
CREATE TABLE IF NOT EXISTS compaction (id INTEGER PRIMARY KEY, sequence INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS rejected (sequence INTEGER PRIMARY KEY, request BLOB NOT NULL);
"""


@dataclass(frozen=True)
class Checkpoint:
    """The last entry of a log that a bundle contains. It is stored in the bundle, and replaced with it.

    Attributes:
        log_id: Identifies the log, since a bundle may be copied to a directory that has another.
        sequence: The entry's sequence number.
    """

    log_id: Annotated[str, stored_as("log_id")]
    sequence: Annotated[int, stored_as("sequence")]


def get_log_path(directory: Path) -> Path:
    """Return the log of the bundle `directory`: a sibling, since `directory` itself is replaced."""
    resolved = directory.resolve()
    return resolved.with_name(f"{resolved.name}.events.sqlite")


class EventLog:
    """Serialized append requests in commit order, numbered from 1. All methods are thread-safe.

    Args:
        directory: The bundle directory. Its log is created if it does not exist.

    Raises:
        InputError: The log cannot be opened.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.path = get_log_path(directory)
        # Two connections, so that reads never wait for a commit.
        self._read_lock = threading.Lock()
        self._write_lock = threading.RLock()
        try:
            # SQLite does not wait for another process while it switches a new file to WAL mode.
            with FileLock(self.directory.with_name(f".{self.path.name}.lock")):
                self._writer = _connect(self.path)
                self._writer.executescript(_SCHEMA)
                statement = "INSERT INTO state SELECT ?, 0 WHERE NOT EXISTS (SELECT * FROM state)"
                self._writer.execute(statement, [uuid.uuid4().hex])
            self._reader = _connect(self.path)
            self._log_id = self._query("SELECT log_id FROM state")[0][0]
        except (sqlite3.Error, OSError) as error:
            raise InputError(
                f"The event log {self.path} cannot be opened: {error}. "
                "Make its directory writable, or restore the file."
            ) from error

    def __del__(self) -> None:
        for name in ("_reader", "_writer"):
            if connection := getattr(self, name, None):
                connection.close()

    def _query(self, statement: str, *parameters: object) -> list[sqlite3.Row]:
        with self._read_lock:
            return self._reader.execute(statement, parameters).fetchall()

    def read_last_sequence(self) -> int:
        """Return the sequence number of the last committed entry, or 0."""
        return self._query("SELECT coalesce(max(sequence), 0) FROM entries")[0][0]

    def read_request(self, sequence: int) -> bytes | None:
        """Return the request of the committed entry `sequence`, or None if it has been pruned."""
        rows = self._query("SELECT request FROM entries WHERE sequence = ?", sequence)
        return rows[0][0] if rows else None

    def read_age(self, sequence: int) -> float | None:
        """Return the seconds since entry `sequence` was committed, or None if there is no such entry."""
        rows = self._query("SELECT time FROM entries WHERE sequence = ?", sequence)
        return time.time() - rows[0][0] if rows else None

    def has_request_key(self, request_key: str) -> bool:
        """Return whether an entry was committed with `request_key`."""
        return bool(self._query("SELECT 1 FROM entries WHERE request_key = ?", request_key))

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Exclude every other writer during a `with` block, and then commit to disk or roll back."""
        with self._write_lock:
            self._writer.execute("BEGIN IMMEDIATE")
            try:
                yield
                self._writer.execute("COMMIT")
            finally:
                if self._writer.in_transaction:
                    self._writer.execute("ROLLBACK")

    def insert_request(self, request: bytes, request_key: str | None) -> None:
        """Add the entry after the last one, inside `open_transaction`. `request_key` must be new or None."""
        statement = "INSERT INTO entries (time, request_key, request) VALUES (?, ?, ?)"
        self._writer.execute(statement, (time.time(), request_key, request))

    def flush_wal(self) -> None:
        """Copy the committed pages of the write-ahead log to the database, without blocking a reader."""
        # The pages are durable already, so a failure must not fail the append.
        with self._write_lock, suppress(sqlite3.OperationalError):
            self._writer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def read_compacted_sequence(self) -> int:
        """Return the last entry that must not be applied to the bundle, or 0.

        That is the bundle's checkpoint. A bundle without one has replaced any that was compacted, and may
        have been trained on the compacted entries, so it skips them all.
        """
        pruned_sequence = self._query("SELECT pruned_sequence FROM state")[0][0]
        sequence = self._read_checkpoint_sequence()
        return max(pruned_sequence, self._read_recorded_sequence() if sequence is None else sequence)

    def _read_recorded_sequence(self) -> int:
        return self._query("SELECT coalesce(max(sequence), 0) FROM compaction")[0][0]

    def _read_checkpoint_sequence(self) -> int | None:
        with suppress(FileNotFoundError):
            checkpoint = StateDirectory(self.directory / "steps").read_json(CHECKPOINT_KEY, Checkpoint)
            if checkpoint.log_id == self._log_id:
                # A log that was restored from a backup may end before the checkpoint.
                return min(checkpoint.sequence, self.read_last_sequence())
        return None

    def record_checkpoint(self) -> None:
        """Copy the bundle's checkpoint into the log, where it outlasts a replacement of the bundle."""
        if (sequence := self._read_checkpoint_sequence() or 0) <= self._read_recorded_sequence():
            return
        # First, so that a power failure cannot undo the rename of a bundle that the log has recorded.
        flush_paths(self.directory.parent)
        statement = (
            "INSERT OR REPLACE INTO compaction SELECT 0, max(?, coalesce(max(sequence), 0)) FROM compaction"
        )
        with self.open_transaction():
            self._writer.execute(statement, [sequence])

    def write_checkpoint(self, directory: Path, sequence: int) -> None:
        """Record in the bundle `directory` that it contains the entries up to `sequence`."""
        StateDirectory(directory / "steps").write_json(CHECKPOINT_KEY, Checkpoint(self._log_id, sequence))

    def copy_rejected(self, sequences: list[int]) -> None:
        """Copy the entries `sequences` to the table `rejected`, which is never pruned."""
        statement = "INSERT OR IGNORE INTO rejected SELECT sequence, request FROM entries WHERE sequence = ?"
        with self.open_transaction():
            self._writer.executemany(statement, [[sequence] for sequence in sequences])

    def prune_entries(self, sequence: int) -> None:
        """Delete the requests up to `sequence`, and keep their keys for `REQUEST_KEY_SECONDS`."""
        with self.open_transaction():
            self._writer.execute(
                "UPDATE entries SET request = NULL "
                "WHERE sequence <= ? AND sequence > (SELECT pruned_sequence FROM state)",
                [sequence],
            )
            self._writer.execute("UPDATE state SET pruned_sequence = max(pruned_sequence, ?)", [sequence])
            # The subquery stops at the first entry to keep, where a filter on `time` would scan them all.
            self._writer.execute(
                "DELETE FROM entries WHERE sequence < ? AND sequence < "
                "(SELECT sequence FROM entries WHERE time > ? OR sequence = ? ORDER BY sequence LIMIT 1)",
                (sequence, time.time() - REQUEST_KEY_SECONDS, sequence),
            )


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=BUSY_TIMEOUT_SECONDS, autocommit=True, check_same_thread=False)
    # By default, a commit in WAL mode may be lost in a power failure. macOS also needs `fullfsync`.
    connection.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;")
    return connection


def flush_paths(*paths: Path) -> None:
    """Write files and directories to disk, so that they survive a power failure once the log is pruned."""
    for path in paths:
        if path.is_symlink() or (sys.platform == "win32" and path.is_dir()):
            continue
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
