"""An object store under the real request layer, whose requests can land late and whose writers can be paused.

The failure model. A request that changes something may be answered 504 and take effect at any later moment. A writer
may stop before any request, for longer than its lease, and go on at any later moment.
Strict rules are those of GCS and Azure: every version is new, and every condition is obeyed. Lax rules are MinIO's:
equal bytes have equal versions, a delete ignores its condition, and so does a write whose key is missing.
"""

import hashlib
import itertools
import time
import types

from filesystems import FileStat, errors

from .internals import Head, ObjectStore, Page, http_error
from .simulated import serve

_generations = itertools.count(1)


class Clock(types.SimpleNamespace):
    """In place of the `time` module. Sleeping moves it on at once."""

    skipped = 0.0

    def sleep(self, seconds):
        self.skipped += seconds

    def monotonic(self):
        return time.monotonic() + self.skipped

    def time(self):
        return time.time() + self.skipped


class Client(ObjectStore):
    """One writer's connection to `objects`. Making it serves `sim://` from it."""

    def __init__(self, objects, strict, attempts=5):
        super().__init__("sim", "bucket", {"attempts": attempts})
        self.objects, self.strict = objects, strict
        self.requests_made = self.changes_made = 0
        self.before_request = lambda number: None  # in the writer's own thread
        self.late_change = None  # its number
        self.late = []
        serve(self)

    def connect(self, options):
        return None

    def run(self, request, *arguments, size=0, retry=True):
        """Nothing here waits, so a request needs no event loop, which would take most of the time."""

        def at_once():
            try:
                request(None, *arguments).send(None)
            except StopIteration as finished:
                return finished.value

        self.requests_made += 1
        self.before_request(self.requests_made)
        return self.requests.run_blocking(request.__name__, at_once, retry=retry)

    def deliver(self):
        while self.late:
            try:
                self.late.pop()()
            except errors.AbortedError:
                continue

    def _change(self, act):
        self.changes_made += 1
        if self.changes_made == self.late_change:
            self.late.append(act)
            raise http_error(504)
        act()

    def _object(self, key):
        if key not in self.objects:
            raise http_error(404)
        return self.objects[key]

    async def head(self, driver, key):
        return Head(*self._object(key)[1:])

    async def list_page(self, driver, prefix, token, limit, is_flat):
        below = {key: key[len(prefix) :].partition("/") for key in list(self.objects) if key.startswith(prefix)}
        files = {key: self.objects[key][1] for key, (_, slash, _) in below.items() if is_flat or not slash}
        return Page(files, [f"{prefix}{name}/" for name, slash, _ in below.values() if slash and not is_flat], None)

    async def get(self, driver, key, version, offset, buffer):
        data, stat, _ = self._object(key)
        if stat.version != version:
            raise http_error(412)
        buffer[:] = data[offset : offset + len(buffer)]

    async def put(self, driver, put, data):
        def act():
            old = self.objects[put.key][1].version if put.key in self.objects else None
            if (put.if_absent and old) or (put.if_version not in (None, old) and (old or self.strict)):
                raise http_error(412)
            version = next(_generations) if self.strict else hashlib.md5(data).hexdigest()
            self.objects[put.key] = (data, FileStat(len(data), 0, False, version), put.write_id)

        self._change(act)

    async def delete(self, driver, key, version):
        def act():
            if self.strict and key in self.objects and version not in (None, self.objects[key][1].version):
                raise http_error(412)
            self.objects.pop(key, None)

        self._change(act)

    begin_upload = put_part = finish_upload = cancel_upload = None  # every file here is small
