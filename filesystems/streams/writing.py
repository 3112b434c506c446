"""Opens files for writing, plain or staged. It is the one way in which gfile, the TF_* calls and checkpoints write."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Self

from ..core import checks, fsync, lifecycle, parallel
from ..core.backend import Buffer, FileStat, Headers, PiecewiseWriter, WriteMode, Writer, as_bytes
from ..core.conditions import ABSENT, ANY, Condition, version_in
from ..core.failures import described, reporting
from ..core.location import Location
from ..core.logs import logger
from ..core.paths import staging_name
from ..errors import ClosedFileError, FailedPreconditionError, UnimplementedError
from .reading import RandomAccessFile

_log = logger(__name__)
_parents_writers: list[Writer] = []  # a forked child keeps these, since their finalizers would act on shared files


class WritableFile:
    """A file that is written in place, as a log is.

    `flush` and `sync` publish, and what was written before an exception stays.
    """

    _writer: Writer | None = None
    written: Location  # absolute; for a staged file, where its bytes wait

    def __init__(self, location: Location, mode: WriteMode = WriteMode.CREATE) -> None:
        self.location = location
        guarantees = location.backend.guarantees
        with reporting("open", location):
            location.require_writable()
            if mode is WriteMode.APPEND and not guarantees.append:
                raise UnimplementedError("this store cannot append")
            is_exclusive = mode is WriteMode.EXCLUSIVE
            mode = WriteMode.CREATE if is_exclusive and not guarantees.exclusive_create else mode
            # A store's own condition may come only with the upload.
            needed: list[Callable[[], None]] = []
            if is_exclusive:
                needed.append(lambda: checks.require_absent(location))
            if not guarantees.precise_errors:
                needed += checks.for_new_file(location)
            self._check_and_start(needed, location, mode)
            if is_exclusive and guarantees.atomic_upload and self._writer:
                self._writer.only_over(None)

    def _start(self, location: Location, mode: WriteMode) -> None:
        self._pid = os.getpid()
        self._busy = threading.RLock()
        self.written = location.absolute()
        self._name_is_durable = False
        self._will_replace = mode is not WriteMode.APPEND and location.backend.guarantees.atomic_upload
        self._writer = self._open(location, mode)
        self._position = self._writer.start
        lifecycle.settle_at_exit(self)

    def _open(self, location: Location, mode: WriteMode) -> Writer:
        return location.backend.open_writer(location.path, mode)

    def _check_and_start(self, needed: list[Callable[[], None]], written: Location, mode: WriteMode) -> None:
        """Runs the checks `needed`, and opens the writer.

        Where opening changes nothing on the store, it comes first, so that its requests share the checks' round trip.
        """
        location = self.location
        if not needed or mode is WriteMode.APPEND or not written.backend.guarantees.atomic_upload:
            parallel.together(location, *needed)
            return self._start(written, mode)
        self._start(written, mode)  # which shows nothing yet
        try:
            with self._doing("open") as writer:
                parallel.together(location, *needed, writer.prepare)
        except BaseException:
            self.abort()
            raise

    def _leave_to_parent(self) -> None:
        """In a forked child: what the writer holds is the parent's to publish, and what the child writes is added."""
        self._pid = os.getpid()
        self._busy = threading.RLock()
        if self._writer is not None and not self._writer.survives_fork:
            _parents_writers.append(self._writer)
            self._writer = _LateAppender(self.written, self._will_replace)
        lifecycle.settle_at_exit(self)

    @contextlib.contextmanager
    def _doing(self, operation: str) -> Iterator[Writer]:
        """Gives the writer for one operation, under the file's lock, and describes any failure."""
        if self._pid != os.getpid():
            self._leave_to_parent()
        with self._busy, reporting(operation, self.location):
            if self._writer is None:
                raise ClosedFileError("the file is closed")
            yield self._writer

    @property
    def closed(self) -> bool:
        return self._writer is None

    @property
    def version(self) -> Hashable:
        """The version that it has published, where the store's answer has told it."""
        return self._writer.version if self._writer else None

    def can_rewrite(self, size: int) -> bool:
        """Whether `write_at` may replace the first `size` bytes until they are published. Ask before any write."""
        with self._doing("write") as writer:
            return writer.can_rewrite(size)

    def append(self, data: Buffer) -> None:
        """Writes all of `data` at the end."""
        view = as_bytes(data)
        with self._doing("write") as writer:
            while view:
                count = writer.write_some(view)
                self._position += count
                view = view[count:]

    def append_some(self, data: memoryview) -> int:
        """Appends the start of `data`, and gives the count. If it fails it has taken nothing."""
        with self._doing("write") as writer:
            before = writer.count_taken()
            try:
                count = writer.write_some(data)
            except BaseException:  # Ctrl-C mostly strikes just after the call that has moved the bytes
                self._position += min(max(writer.count_taken() - before, 0), len(data))
                raise
            self._position += count
            return count

    def append_gathered(self, buffers: Sequence[Buffer], size: int) -> None:
        """Appends many buffers, `size` bytes in all, in as few calls as the store allows."""
        with self._doing("write") as writer:
            writer.write_gathered(buffers, size)
            self._position += size

    def write_at(self, offset: int, data: Buffer) -> None:
        """Writes `data` at an offset. It needs a store with `update_in_place`, or a yes from `can_rewrite`."""
        view = as_bytes(data)
        with self._doing("write") as writer:
            writer.write_at(offset, view)
            self._position = max(self._position, offset + len(view))

    def truncate(self, size: int) -> None:
        """Cuts the file, or extends it with zeros. It needs a store with `update_in_place`."""
        with self._doing("truncate") as writer:
            writer.truncate(size)
            self._position = size

    def tell(self) -> int:
        """Gives the file's length, as far as this writer knows it."""
        if self.closed:
            raise described(ClosedFileError("the file is closed"), "tell", self.location)
        return self._position

    def flush(self) -> None:
        """Lets other clients see what was written."""
        with self._doing("flush") as writer:
            writer.flush()
            self._will_replace = False

    def sync(self) -> None:
        """Like `flush`, and what was written survives a power cut, as does the file's name."""
        with self._doing("sync") as writer:
            writer.sync()
            self._will_replace = False
            if not self._name_is_durable:
                with contextlib.suppress(FileNotFoundError):  # its directory has been moved since
                    fsync.sync_ancestors(self.written)
                self._name_is_durable = True

    def close(self) -> None:
        """Publishes what was written, and lets go of the file even if that fails."""
        with self._doing("close") as writer:
            self._writer = None
            writer.close()

    def abort(self) -> None:
        """Lets go of the file, and drops whatever the store has not published yet. It never fails."""
        if self._pid != os.getpid():
            self._leave_to_parent()
        with self._busy:
            writer, self._writer = self._writer, None
        if writer is not None:
            with contextlib.suppress(Exception):
                writer.abort()

    def settle(self, last_round: bool) -> None:
        """Flushes at exit. Flushing, unlike closing, leaves a log open for other threads and exit handlers."""
        if not self.closed:
            self.flush()

    def _drop(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self.closed:
            self.close()

    def __del__(self) -> None:
        if self._writer is not None:
            lifecycle.finalize(self._pid, self._drop)


class _LateAppender(PiecewiseWriter):
    """Opens the file only if a forked child has something of its own to add."""

    def __init__(self, location: Location, will_be_replaced: bool) -> None:
        self._location = location
        self._will_be_replaced = will_be_replaced
        self._writer: Writer | None = None

    def _opened(self) -> Writer:
        if self._will_be_replaced:
            raise FailedPreconditionError("the parent's first flush would replace this: flush before forking")
        self._writer = self._writer or self._location.backend.open_writer(self._location.path, WriteMode.APPEND)
        return self._writer

    def write_some(self, data: memoryview) -> int:
        return self._opened().write_some(data)

    def count_taken(self) -> int:
        return self._writer.count_taken() if self._writer else 0

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def sync(self) -> None:
        if self._writer:
            self._writer.sync()

    def close(self) -> None:
        if self._writer:
            self._writer.close()


class StagedFile(WritableFile):
    """A file of which nothing shows until `close` commits it. An exception or garbage collection aborts it.

    With `durable`, the bytes are synced before they get their name; syncing the directory is left to the caller, who
    may have several files. `checked=False` is for a caller who has just listed the directory. `over` is what the file
    may replace. The file gets the permissions of the one that it replaces, or of `like`, but
    lets in nobody whom one of `limits` keeps out.
    """

    def __init__(
        self,
        location: Location,
        *,
        over: Condition = ANY,
        durable: bool = True,
        size: int | None = None,
        checked: bool = True,
        like: Location | None = None,
        limits: Sequence[Location] = (),
    ) -> None:
        self.location = location
        self._overwrite = overwrite = over is not ABSENT
        self._durable = durable
        self._staging: Location | None = None
        self._failed = False
        self.made: FileStat | None = None  # without a time, once it is closed, if the store has told its version
        self._opened_at = time.monotonic()
        self.before_commit: Callable[[], object] = lambda: None  # may raise, to call the commit off
        guarantees = location.backend.guarantees
        with reporting("open", location):
            location.require_writable()
            needed = checks.for_new_file(location) if checked else []
            if checked and not overwrite:
                needed.append(lambda: checks.require_absent(location))
            self._target = location.absolute()
            self._like = like or (self._target if overwrite else None)
            self._limits = limits
            if not guarantees.atomic_upload:
                self._staging = self._target.sibling(staging_name(location.name))
            is_exclusive = guarantees.atomic_upload and guarantees.exclusive_create and not overwrite
            written, mode = self._staging or location, WriteMode.EXCLUSIVE if is_exclusive else WriteMode.CREATE
            try:
                self._check_and_start(needed, written, mode)
            except (KeyboardInterrupt, SystemExit):  # the staging file exists a moment before we have its writer
                if self._writer:
                    self.abort()
                self._delete_staging()
                raise
        with self._doing("open") as writer:
            writer.keep_old_until_closed()
            if self._staging is None and over is not ANY:
                writer.only_over(version_in(over))
            if size is not None:
                writer.expect(size, durable)

    def _open(self, location: Location, mode: WriteMode) -> Writer:
        if self._staging is None:
            return super()._open(location, mode)
        like, limits = self._like.path if self._like else None, location.paths_on_store(self._limits)
        return location.backend.open_limited(location.path, like, limits)

    def _leave_to_parent(self) -> None:
        """A forked child neither commits nor aborts."""
        if self._writer:
            _parents_writers.append(self._writer)
        self._writer = self._staging = None
        super()._leave_to_parent()

    @contextlib.contextmanager
    def _doing(self, operation: str) -> Iterator[Writer]:
        with super()._doing(operation) as writer:
            if self._failed:
                raise FailedPreconditionError("an earlier write failed, so the file is incomplete")
            self._failed = True
            yield writer
            self._failed = False

    @property
    def is_beside_target(self) -> bool:
        """Whether its bytes wait in a file of their own, and not in an unfinished upload."""
        return self._staging is not None

    def rewind(self, take: Callable[[memoryview], object]) -> None:
        """Hands all its bytes back to `take`, and begins again. It must be beside its target."""
        with self._doing("write") as writer:
            writer.close()
            with RandomAccessFile(self.written) as sent:
                for chunk in sent.chunks():
                    take(memoryview(chunk))
            self._writer, self._position = self.written.backend.open_writer(self.written.path, WriteMode.CREATE), 0
            self._writer.keep_old_until_closed()

    def use_headers(self, headers: Headers | None) -> None:
        """Gives the new object this content type, encoding and metadata. Call it before the first write."""
        if headers:
            with self._doing("open") as writer:
                writer.use_headers(headers)

    def skip_check(self) -> None:
        """Spares the request that would check `over`, on a store that may ignore the condition.

        It is for a writer who would replace any file, and names `over` only so that a late request is harmless.
        """
        with self._doing("open") as writer:
            writer.skip_check()

    def append_lent(self, buffers: Sequence[Buffer], size: int) -> None:
        """`append_gathered`, for buffers that stay as they are until the file is closed. An upload goes from them."""
        with self._doing("write") as writer:
            writer.write_lent(buffers, size)
            self._position += size

    def reserve(self, size: int) -> bool:
        """Skips the first `size` bytes, for `write_at` to fill last. False where the store cannot do that."""
        if possible := self.can_rewrite(size):
            self.append(bytes(size))
        return possible

    def flush(self) -> None:
        """Does nothing: a staged file is published whole."""

    sync = flush

    def close(self) -> None:
        """Commits the file, by finishing its upload or by renaming its staging file. A failure aborts it."""
        written_at = time.monotonic()
        try:
            with self._doing("commit") as writer:
                if self._staging is not None and self._durable:
                    writer.sync()
                self.before_commit()
                self._writer = None
                writer.close()
                self.made = FileStat(self._position, 0, False, writer.version) if writer.version else None
                if (staging := self._staging) is not None:
                    if not staging.backend.rename(staging.path, self._target.path, self._overwrite):
                        raise UnimplementedError("this store has neither rename nor atomic upload")
                    self._staging = None
        finally:
            self.abort()
        times = written_at - self._opened_at, time.monotonic() - written_at
        _log.debug(
            "wrote %s: %d bytes in %.3f s, and %.3f s to sync and publish", self.location, self._position, *times
        )

    def abort(self) -> None:
        """Drops what was written, with any staging file. It never fails."""
        super().abort()
        self._delete_staging()

    def _delete_staging(self) -> None:
        staging, self._staging = self._staging, None
        if staging is not None:
            with contextlib.suppress(Exception):
                staging.backend.delete_file(staging.path)

    def settle(self, last_round: bool) -> None:
        """Aborts in the last round at exit. Until then, another thread may yet commit it."""
        if last_round:
            self.abort()

    def _drop(self) -> None:
        self.abort()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.abort()
        elif not self.closed:
            self.close()
