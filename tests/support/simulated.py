"""A store that can fail any call, and lose whatever was not synced.

The failure model. A file's bytes are safe once its writer has synced; otherwise a power cut leaves any prefix of them,
or garbage. A change to a directory is safe once that directory was synced; otherwise it may or may not have happened,
each on its own and in any order.
Under object-store rules a write is atomic and durable; there is no rename or link.
"""

import contextlib
import itertools
import posixpath
import sys
import threading

import filesystems
from filesystems import FileStat, Guarantees, Listing, WriteMode, errors

from .internals import HOMES, Lock, journal

_SYNCING_MODULES = [HOMES[name] for name in ("commit", "journal", "pointer", "shards", "mirror_upload", "writing")]
_versions = itertools.count(1)


def serve(store):
    """`alias://` is a second spelling of every path."""
    for scheme in ("sim", "alias"):
        filesystems.register(scheme, store)
    return store


class PowerCut(BaseException):
    """Not an Exception, so that nothing takes it for a failure to handle."""


class File:
    def __init__(self, data=b""):
        self.data = self.synced = data
        self.version = next(_versions)


class Directory:
    def __init__(self):
        self.entries = {}
        self.history = {}  # for each name that changed since the last sync: what it has been


class SimulatedStore(filesystems.Backend):
    is_crowded = False

    def __init__(self, posix):
        self.posix = posix
        self.guarantees = Guarantees(
            real_directories=posix, atomic_rename=posix, atomic_upload=not posix, exclusive_create=True
        )
        self.root = Directory()
        self.calls = 0
        self.operations = []
        self.fault = lambda number, operation: None
        self.fault_comes_late = False  # the call takes effect, and only its answer fails
        self.skipped_sync = None
        self.sync_sites = set()
        self.locked = set()
        self.mutex = threading.RLock()

    def call(self, operation, act):
        with self.mutex:
            self.calls += 1
            self.operations.append(operation)
            error = self.fault(self.calls, operation)
            result = act() if error is None or self.fault_comes_late else None
            if error is not None:
                raise error
            return result

    def sync(self, act):
        """Each sync is known by the line of the product that asks for it, so that a test can take one out."""
        frame = sys._getframe()
        while frame.f_globals["__name__"] not in _SYNCING_MODULES or frame.f_code.co_qualname == "Commit._sync":
            frame = frame.f_back
        site = (frame.f_code.co_name, frame.f_lineno)
        self.sync_sites.add(site)
        self.call("sync", lambda: site == self.skipped_sync or act())

    def after_reboot(self, random=None):
        """What is left after a power cut. Without `random`, after a mere kill, which loses nothing."""
        files = {}

        def survivor(node):
            if isinstance(node, File):
                data = node.data
                if random and data != node.synced:
                    data = random.choice([data, data[: random.randint(0, len(data))], random.randbytes(len(data))])
                file = files.setdefault(id(node), File(data))
                file.synced = file.data if random else node.synced
                return file
            directory = Directory()
            for name in sorted({*node.entries, *node.history}):
                history = node.history.get(name, [])
                child = random.choice([*history, node.entries.get(name)]) if random else node.entries.get(name)
                if child:
                    directory.entries[name] = survivor(child)
                if history and not random:
                    directory.history[name] = [old and survivor(old) for old in history]
            return directory

        journal._kept_here.clear()  # what the process remembered has died with it
        store = SimulatedStore(self.posix)
        store.root, store.skipped_sync, store.sync_sites = survivor(self.root), self.skipped_sync, self.sync_sites
        return serve(store)

    def settle(self, node=None):
        """Syncs everything."""
        node = node or self.root
        if isinstance(node, File):
            node.synced = node.data
            return
        node.history.clear()
        for child in node.entries.values():
            self.settle(child)

    def node(self, path, create=False):
        node = self.root
        for name in filter(None, path.split("/")):
            if create and name not in node.entries:
                node.entries[name] = Directory()
            if not isinstance(node, Directory) or name not in node.entries:
                raise FileNotFoundError(path)
            node = node.entries[name]
        return node

    def put(self, path, node, exclusive=False):
        parent, name = posixpath.split(path)
        directory = self.node(parent, create=not self.posix)
        if exclusive and name in directory.entries:
            raise FileExistsError(path)
        if self.posix:
            directory.history.setdefault(name, []).append(directory.entries.get(name))
        directory.entries[name] = node
        if node is None:
            del directory.entries[name]
        return node

    def describe(self, node):
        return FileStat(0, 0, True) if isinstance(node, Directory) else FileStat(len(node.data), 0, False, node.version)

    def stat(self, path):
        return self.call("stat", lambda: self.describe(self.node(path)))

    def list_dir(self, path, prefix=""):
        entries = self.call("list", lambda: dict(getattr(self.node(path), "entries", {})))
        return Listing(
            *([name for name, node in entries.items() if isinstance(node, kind)] for kind in (File, Directory))
        )

    def list_few(self, path, prefix=""):
        return None if self.is_crowded else self.list_dir(path, prefix)

    def open_reader(self, path):
        if isinstance(node := self.call("open", lambda: self.node(path)), Directory):
            raise IsADirectoryError(path)
        return _Reader(self, node)

    def open_writer(self, path, mode):
        return _Writer(self, path, mode is WriteMode.EXCLUSIVE)

    def delete_file(self, path):
        self.call("delete", lambda: self.node(path) and self.put(path, None))

    def make_dir(self, path):
        self.call("mkdir", lambda: self.put(path, Directory(), exclusive=True))

    def rename(self, source, target, overwrite):
        def move():
            self.put(target, self.node(source), exclusive=not overwrite)
            self.put(source, None)

        return self.posix and self.call("rename", move) is None

    def link(self, source, target):
        return self.posix and bool(self.call("link", lambda: self.put(target, self.node(source), exclusive=True)))

    def sync_dir(self, path):
        if self.posix:
            self.sync(lambda: self.node(path).history.clear())

    def native_lock(self, path):
        return _Lock(self, path) if self.posix else None


class _Lock(Lock):
    def __init__(self, store, path):
        self.store, self.path, self.is_held = store, path, False

    def try_acquire(self):
        if self.path in self.store.locked:
            return False

        def take():
            self.was_abandoned = posixpath.basename(self.path) in self.store.node(posixpath.dirname(self.path)).entries
            self.store.put(self.path, File())
            self.store.locked.add(self.path)
            self.is_held = True

        self.store.call("lock", take)
        return True

    def release(self, *, leave_file=False):
        if self.is_held:
            self.is_held = False
            self.store.locked.discard(self.path)
            with contextlib.suppress(errors.OpError):
                leave_file or self.store.delete_file(self.path)


class _Reader(filesystems.Reader):
    def __init__(self, store, file):
        self.store, self.file, self.stat = store, file, store.describe(file)

    def read_into(self, offset, buffer):
        data = self.store.call("read", lambda: self.file.data[offset : offset + len(buffer)])
        buffer[: len(data)] = data
        return len(data)


class _Writer(filesystems.Writer):
    def __init__(self, store, path, exclusive):
        self.store, self.file = store, File()
        self.publish = lambda: store.put(path, self.file, exclusive)
        if store.posix:
            store.call("create", self.publish)

    def write(self, data):
        self.store.call("write", lambda: setattr(self.file, "data", self.file.data + bytes(data)))

    def mark_synced(self):
        self.file.synced = self.file.data

    def sync(self):
        self.store.sync(self.mark_synced)

    def close(self):
        self.store.call("close", lambda: self.store.posix or (self.mark_synced(), self.publish()))

    def abort(self):
        pass
