"""Manages the child processes that run h5py. Each does one job at a time, and is kept unless that one failed."""

from __future__ import annotations

import atexit
import collections
import contextlib
import os
import signal
import sys
import threading
from typing import Any, TypeAlias

from filesystems.errors import DataLossError, FailedPreconditionError, UnavailableError

from ...shared.region import Region
from . import child

Results: TypeAlias = list[tuple[Any, bytes]]

_MOST_CHILDREN = 4
_MOST_REPEATS = 1000  # of one read, with no result between. Only a circle in the file takes more
_CLOCK_FACTOR = 5  # how much longer than its CPU time a step may take on a busy machine
_SETTINGS = {"OPENBLAS_NUM_THREADS": "1", "HDF5_PLUGIN_PRELOAD": "::"}  # no threads, and no plugins


def _damage(cause: str) -> DataLossError:
    return DataLossError(f"its HDF5 is malformed or cut short: {cause}")


class _Child:
    def __init__(self) -> None:
        import subprocess

        cannot = f"HDF5 is read by a child process, and {sys.executable!r} cannot run it"
        advice = "set sys.executable to a Python that has h5py, or convert the file elsewhere"
        if not sys.executable or getattr(sys, "frozen", False):  # it would start the application again
            raise FailedPreconditionError(f"{cannot}: convert the file elsewhere")
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", child.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | _SETTINGS | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # a Ctrl-C is for the caller to handle
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        except OSError as error:
            raise FailedPreconditionError(f"{cannot} ({error}): {advice}") from error
        assert self._process.stdin and self._process.stdout
        self._outgoing, self._incoming = self._process.stdin, self._process.stdout
        try:
            said = b"it said nothing"
            while not (line := self._incoming.readline()).endswith(child.READY):
                if not line:
                    raise FailedPreconditionError(f"{cannot} ({said.decode(errors='replace')[:300]}): {advice}")
                said = line.strip()
        except BaseException:
            self.end()
            raise

    def do(self, kind: str, job: dict[str, Any], region: Region) -> Results:
        """Serves the child's reads until the job is done. Raises EOFError if the child has ended."""
        results: Results = []
        reads = collections.Counter[int]()
        self._send(kind, job)
        while True:
            kind, content, data = self._receive(child.step_seconds(job))
            if kind == "done":
                return results
            if kind == "failed":
                raise _damage(content)
            if kind == "result":
                results.append((content, data))
                reads.clear()
                continue
            offset, size = content
            reads[offset] += 1
            if reads[offset] > _MOST_REPEATS:
                raise _damage("it leads in a circle")
            region.seek(offset)
            self._send("bytes", None, region.read(size))

    def _receive(self, cpu_seconds: float) -> tuple[str, Any, bytes]:
        if sys.platform != "win32":  # the child keeps its own time
            return child.receive(self._incoming)
        deadline = threading.Timer(_CLOCK_FACTOR * cpu_seconds, self._process.kill)
        deadline.start()
        try:
            return child.receive(self._incoming)
        finally:
            deadline.cancel()

    def _send(self, kind: str, content: Any, data: bytes = b"") -> None:
        if self._process.poll() is not None:  # a write would raise SIGPIPE, which a C program may not ignore
            raise EOFError
        try:
            child.send(self._outgoing, kind, content, data)
        except OSError as error:
            raise EOFError from error

    def why_it_ended(self) -> DataLossError | UnavailableError:
        code = self._process.wait()
        if sys.platform != "win32":
            if code == -signal.SIGPROF:
                return _damage("HDF5's library loops on it")
            if code not in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT, -signal.SIGFPE, -signal.SIGILL):
                return UnavailableError(f"the process that read its HDF5 was ended (exit code {code}): try again")
        return _damage(f"HDF5's library fails on it (exit code {code})")

    def has_looped(self) -> bool:
        return sys.platform != "win32" and self._process.wait() == -signal.SIGPROF

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self.disown()

    def disown(self) -> None:
        """Closes this process's ends of the pipes."""
        self._process.poll()  # after a fork, this finds that it is no child of ours
        for pipe in (self._outgoing, self._incoming):
            with contextlib.suppress(OSError):
                pipe.close()


class _Pool:
    def __init__(self) -> None:
        self._idle: list[_Child] = []
        self._places = threading.Semaphore(_MOST_CHILDREN)

    def run(self, kind: str, job: dict[str, Any], region: Region) -> Results:
        """Has a child do a job on the HDF5 file in `region`. A failure to read that keeps its own code."""
        with self._places:
            try:
                used = self._idle.pop()
            except IndexError:
                used = None
            while True:
                worker = used or _Child()
                try:
                    results = worker.do(kind, job, region)
                except EOFError:
                    error = worker.why_it_ended()
                    worker.end()
                    if used is None or worker.has_looped():
                        raise error from None
                    used = None  # it may have ended while idle, or been spoilt by an earlier file
                except BaseException:
                    worker.end()
                    raise
                else:
                    self._idle.append(worker)
                    return results

    def end(self) -> None:
        while self._idle:
            self._idle.pop().end()

    def after_fork(self) -> None:
        while self._idle:
            self._idle.pop().disown()
        self._places = threading.Semaphore(_MOST_CHILDREN)


POOL = _Pool()
atexit.register(POOL.end)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=POOL.after_fork)
