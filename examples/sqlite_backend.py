"""A store of your own: files as rows of a SQLite table. Check it with `pytest examples/sqlite_backend.py`."""

import posixpath
import sqlite3
import threading

import pytest

import filesystems
from filesystems import FileStat, Guarantees, Listing, WriteMode
from filesystems.testing import StatusSuite


class SqliteBackend(filesystems.Backend):
    """A directory is a row whose data is NULL. The layer above checks parents and works out the status codes."""

    guarantees = Guarantees(real_directories=True, atomic_upload=True, append=True, exclusive_create=True)

    def __init__(self, database):
        self.connection = sqlite3.connect(database, isolation_level=None, check_same_thread=False)
        self.lock = threading.Lock()
        self.run("CREATE TABLE IF NOT EXISTS files (parent, name, data, PRIMARY KEY (parent, name))")
        self.run("INSERT OR IGNORE INTO files VALUES ('/', '', NULL)")

    def run(self, statement, *values):
        with self.lock:
            return self.connection.execute(statement, values).fetchall()

    def content(self, path):
        rows = self.run("SELECT data FROM files WHERE parent = ? AND name = ?", *posixpath.split(path))
        if not rows:
            raise FileNotFoundError(path)
        return rows[0][0]

    def put(self, path, data, *, replace):
        try:
            self.run(f"{'REPLACE' if replace else 'INSERT'} INTO files VALUES (?, ?, ?)", *posixpath.split(path), data)
        except sqlite3.IntegrityError as error:
            raise FileExistsError(path) from error

    def stat(self, path):
        data = self.content(path)
        return FileStat(len(data or b""), 0, is_directory=data is None)

    def list_dir(self, path, prefix=""):
        if self.content(path) is not None:
            raise NotADirectoryError(path)
        rows = self.run("SELECT name, data IS NULL FROM files WHERE parent = ? AND name != ''", path)
        return Listing([name for name, is_dir in rows if not is_dir], [name for name, is_dir in rows if is_dir])

    def open_reader(self, path):
        if (data := self.content(path)) is None:
            raise IsADirectoryError(path)
        return RowReader(data)

    def open_writer(self, path, mode):
        return RowWriter(self, path, mode)

    def delete_file(self, path):
        self.run("DELETE FROM files WHERE parent = ? AND name = ?", *posixpath.split(path))

    remove_dir = delete_file

    def make_dir(self, path):
        self.put(path, None, replace=False)


class RowReader(filesystems.Reader):
    def __init__(self, data):
        self.data = data
        self.stat = FileStat(len(data), 0, is_directory=False)

    def read_into(self, offset, buffer):
        found = self.data[offset : offset + len(buffer)]
        buffer[: len(found)] = found
        return len(found)


class RowWriter(filesystems.Writer):
    def __init__(self, backend, path, mode):
        self.backend, self.path, self.may_replace = backend, path, mode is not WriteMode.EXCLUSIVE
        try:
            self.data = bytearray(backend.content(path) if mode is WriteMode.APPEND else b"")
        except FileNotFoundError:
            self.data = bytearray()
        self.start = len(self.data)

    def write(self, data):
        self.data += data

    def flush(self):
        self.backend.put(self.path, bytes(self.data), replace=self.may_replace)
        self.may_replace = True

    close = flush

    def abort(self):
        self.data.clear()


class TestSqliteBackend(StatusSuite):
    @pytest.fixture
    def root(self):
        filesystems.register("sqlite", SqliteBackend(":memory:"))
        filesystems.gfile.mkdir("sqlite://test")
        return "sqlite://test"
