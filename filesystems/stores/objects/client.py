"""Defines the single requests that each object store supplies, and runs them with retries."""

from __future__ import annotations

import collections
import contextlib
import math
import re
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from ...core.backend import Backend, Buffer, FileStat, Headers, as_bytes
from ...core.logs import logger
from ...errors import (
    InvalidArgumentError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    UnauthenticatedError,
    UnimplementedError,
    UnseenError,
)
from ..shared.direct import Direct
from ..shared.drivers import PerProcess
from ..shared.http_errors import applying_options, classify_driver_error
from ..shared.ranges import RemoteReader, Room, Scattered, replaced_if_gone
from ..shared.requests import Requests

_log = logger(__name__)
_RECENT_WRITES = 1000
_AT_ONCE = 8
_SMALL_BUFFER = 1 << 14
_CLOSED_LOGS = 4  # whose bytes are kept, for a program that opens its log for each line
_HEADER_TEXT = re.compile("[ -~]*")
WRITE_ID = "tensorenv"  # the metadata key that lets a writer recognise its own upload


class Put(NamedTuple):
    """What an upload creates, and on which condition. A failed condition is ABORTED."""

    key: str
    write_id: str  # stored with the object, so that its writer can recognise it
    if_absent: bool = False
    if_version: Any = None
    headers: Headers = Headers()

    @property
    def needs(self) -> str | None:
        """Which of the store's guarantees its condition rests on."""
        return "exclusive_create" if self.if_absent else "conditional_replace" if self.if_version else None

    def content(self) -> dict[str, str]:
        """Gives the content headers whose values fit in an HTTP header, which those from GCS need not."""
        return {name: value for name, value in self.headers.content.items() if _HEADER_TEXT.fullmatch(value)}

    def metadata(self, most_bytes: int, names: str | None = None) -> dict[str, str]:
        """Gives as much of the metadata as the store can hold, and the write id.

        `names` is the pattern of valid names, for a store that sends each entry as an HTTP header.
        """
        kept: dict[str, str] = {}
        room = most_bytes - len(WRITE_ID + self.write_id)
        for name, value in self.headers.metadata.items():
            is_repeated = name.lower() in map(str.lower, kept)
            is_sendable = not names or (re.fullmatch(names, name) and _HEADER_TEXT.fullmatch(value) and not is_repeated)
            if is_sendable and (size := len(f"{name}{value}".encode())) <= room:
                kept[name], room = value, room - size
        if lost := sorted(self.headers.metadata.keys() - kept.keys()):
            _log.info("%s goes without the metadata %s, which this store cannot hold", self.key, ", ".join(lost))
        return kept | {WRITE_ID: self.write_id}


class Head(NamedTuple):
    """What a store tells of an object without sending its bytes."""

    stat: FileStat
    write_id: str | None
    headers: Headers = Headers()  # without the tags, which take a request of their own
    has_tags: bool = False
    grows_in_place: bool = False  # as Azure's append blobs do

    @classmethod
    def of(cls, stat: FileStat, content: Mapping[str, Any], metadata: Mapping[str, str] | None, **more: bool) -> Head:
        """Makes one from a store's answer, taking the write id out of the metadata and dropping empty headers."""
        ours = [value for name, value in (metadata or {}).items() if name.lower() == WRITE_ID]
        theirs = {name: value for name, value in (metadata or {}).items() if name.lower() != WRITE_ID}
        headers = Headers({name: value for name, value in content.items() if value}, theirs)
        return cls(stat, ours[0] if ours else None, headers, **more)


class Content(NamedTuple):
    """All the bytes of one version of an object, kept so that an append need not download them."""

    key: str
    version: Any
    data: bytes


class OtherKindError(UnimplementedError):
    """An object of another kind has the name, and must go before this one can be written."""


class Page(NamedTuple):
    """One page of a listing."""

    files: dict[str, FileStat]  # by whole key
    directories: list[str]  # whole keys, each with its final slash
    next_token: str | None


class Client(Backend):
    """The requests to one bucket.

    Each abstract method but `connect` is one request with no retries, and is given the driver, which holds the session.
    Callers pass it to `run` or `start`, as in `self.run(self.head, key)`.
    """

    parts_in_any_order = True
    reuses_from: float = math.inf  # the length from which `begin_after` is worth its requests
    reuses_only_parts = False  # and so an object that came in one request must first be written again, in parts
    seconds_between_writes = 0.0  # to one key

    def __init__(self, protocol: str, authority: str, options: dict[str, Any]) -> None:
        if not authority:
            raise InvalidArgumentError(f"the URL names no bucket, as in {protocol}://bucket/path")
        self.bucket, self._root = authority, f"{protocol}://{authority}/"
        self.closed_logs: collections.deque[Content] = collections.deque(maxlen=_CLOSED_LOGS)
        self._recent_writes: collections.OrderedDict[str, float] = collections.OrderedDict()
        self.requests = Requests(options, self.translate)
        options |= {"skip_instance_cache": True, "use_listings_cache": False}
        connect = applying_options()(self.connect)
        what = f"set up {self._root}"
        setting_up = Requests({}, self.translate)  # not the store's own, to which this would pass for an answer
        self.direct = PerProcess(Direct)
        self._driver = PerProcess(lambda: setting_up.run_blocking(what, lambda: connect(options), retry=False))

    @abstractmethod
    def connect(self, options: dict[str, Any]) -> Any:
        """Makes the driver from the storage options. It is called on first use, once in each process."""

    def translate(self, error: BaseException) -> OpError:
        """Gives our error for an exception of the driver's."""
        return classify_driver_error(error)

    @abstractmethod
    async def head(self, driver: Any, key: str) -> Head:
        """Describes an object. Fails with NOT_FOUND if there is none."""

    @abstractmethod
    async def list_page(self, driver: Any, prefix: str, token: str | None, limit: int, is_flat: bool) -> Page:
        """Lists up to `limit` keys that begin with `prefix`, going on from the last page's `token`.

        Unless `is_flat`, all keys that go on past another slash show as one directory.
        """

    @abstractmethod
    async def get(self, driver: Any, key: str, version: Any, offset: int, buffer: Room) -> None:
        """Fills `buffer`, which lies within the object, from that version and no other."""

    @abstractmethod
    async def put(self, driver: Any, put: Put, data: bytes) -> Any:
        """Writes a whole object on `put`'s condition. Gives the new version, if the answer has it."""

    @abstractmethod
    async def begin_upload(self, driver: Any, put: Put) -> str:
        """Begins an upload in parts, and gives the id that the next three methods take as `upload`."""

    @abstractmethod
    async def put_part(self, driver: Any, put: Put, upload: str, number: int, offset: int, data: Scattered) -> Any:
        """Sends one part, and gives the receipt that `finish_upload` needs. Parts count from 1."""

    @abstractmethod
    async def finish_upload(self, driver: Any, put: Put, upload: str, receipts: list[Any], size: int) -> None:
        """Makes the object appear, on `put`'s condition. `receipts` are in the order of the parts."""

    @abstractmethod
    async def cancel_upload(self, driver: Any, put: Put, upload: str) -> None:
        """Discards an unfinished upload and its parts."""

    @abstractmethod
    async def delete(self, driver: Any, key: str, version: Any) -> None:
        """Deletes an object. If a version is given, it deletes that version only."""

    # The rest is optional.

    def begin_after(self, put: Put, old: FileStat, parts: int) -> tuple[Any, list[Any]] | None:
        """Begins an upload that has the object's present bytes, which do not travel, and takes that many more parts.

        Gives it and the receipts so far; None if the store cannot.
        """
        return None

    def begin_unordered(self, put: Put) -> Any:
        """Begins an upload that takes parts in any order, on a store whose usual kind does not. None if it cannot."""
        return None

    def before_finish(self, upload: Any) -> None:
        """Is called when all of an upload's parts have arrived, before `finish_upload`."""
        return None

    def after_upload(self, put: Put, upload: Any, is_finished: bool) -> None:
        """Is called when an upload in parts has been finished or cancelled, to clear up."""
        return None

    def may_ignore(self, put: Put, in_parts: bool) -> bool:
        """Whether the store might accept that write's condition and write all the same. It may take requests."""
        return False

    async def refresh_credentials(self, driver: Any, error: OpError) -> bool:
        """Tries to renew the credentials after UNAUTHENTICATED, and says whether there may now be better ones."""
        return False

    async def get_start(self, driver: Any, key: str, size: int) -> tuple[Head, bytearray]:
        """Gives `head` and, by the same request, up to `size` first bytes. An empty object may give OUT_OF_RANGE."""
        return await self.head(driver, key), bytearray()

    async def tags(self, driver: Any, key: str) -> dict[str, str]:
        """Gives an object's tags."""
        return {}

    async def append_in_place(self, driver: Any, key: str, offset: int, data: bytes) -> None:
        """Adds bytes to an object that `grows_in_place`. Fails with ABORTED unless its length is `offset`."""
        raise UnimplementedError("this store cannot append in place")

    def _attempts(self, request: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[[], Awaitable[Any]]:
        """Gives the function that makes one attempt at a request. Credentials are refreshed at most once over all."""
        driver, has_refreshed = self._driver.get(), False

        async def attempt() -> Any:
            nonlocal has_refreshed
            try:
                return await request(driver, *arguments)
            except Exception as error:
                ours = self.translate(error)
                if has_refreshed or not isinstance(ours, UnauthenticatedError):
                    raise
                has_refreshed = True
                if not await self.refresh_credentials(driver, ours):
                    raise
                _log.info("refreshed the credentials for %s: %s", self._root, ours)
            return await request(driver, *arguments)

        return attempt

    def _what(self, request: Callable[..., Any], arguments: tuple[Any, ...]) -> str:
        """Names a request for the log."""
        key = next((each for each in arguments if isinstance(each, str | Put)), "")
        return f"{request.__name__.lstrip('_')} {self._root}{key.key if isinstance(key, Put) else key}"

    def start(self, request: Callable[..., Any], *arguments: Any, size: int = 0, retry: bool = True) -> Future[Any]:
        """Starts `request(driver, *arguments)`, with the deadline and retries of `Requests.start`."""
        what = self._what(request, arguments)
        return self.requests.start(what, self._attempts(request, arguments), size=size, retry=retry)

    def run(self, request: Callable[..., Any], *arguments: Any, size: int = 0, retry: bool = True) -> Any:
        """Starts a request as `start` does, and waits for its result."""
        what = self._what(request, arguments)
        return self.requests.run(what, self._attempts(request, arguments), size=size, retry=retry)

    def run_each(self, request: Callable[..., Any], calls: Sequence[tuple[Any, ...]], size: int = 0) -> list[Any]:
        """Runs a request once for each tuple of arguments, several at a time, and gives the results in order."""
        results = []
        for first in range(0, len(calls), _AT_ONCE):
            started = [self.start(request, *arguments, size=size) for arguments in calls[first : first + _AT_ONCE]]
            wait(started)  # so that none is still under way when a failure is cleared up
            results += [each.result() for each in started]
        return results

    def read_range(self, key: str, version: Any, offset: int, room: Room) -> None:
        """Fills `room` from that version of an object, starting at `offset`."""
        self.run(self.get, key, version, offset, room, size=len(room))

    def find_head(self, key: str) -> Head | None:
        """Describes an object, or gives None if there is none. Raises UnseenError if the credentials cannot tell."""
        try:
            found: Head = self.run(self.head, key)
        except NotFoundError:
            return None
        except PermissionDeniedError as denial:  # S3 also says this of a missing key, if any listing is forbidden
            try:
                page: Page = self.run(self.list_page, key, None, 1, False)
            except (PermissionDeniedError, InvalidArgumentError):
                cause = f"{denial.message}; listing was refused too, so the file may only be missing"
                raise UnseenError(cause) from denial
            if key in page.files or (page.next_token and not page.files and not page.directories):
                raise
            return None
        return found

    def find_object(self, key: str) -> FileStat | None:
        """Gives the stat from `find_head`, or None if there is no such object."""
        return found.stat if (found := self.find_head(key)) else None

    def all_headers(self, key: str, head: Head) -> Headers:
        """Gives an object's headers with its tags, which are left out if reading them is refused."""
        if head.has_tags:
            with contextlib.suppress(PermissionDeniedError):
                return head.headers._replace(tags=self.run(self.tags, key))
            _log.info("the tags of %s%s are not kept, since reading them was refused", self._root, key)
        return head.headers

    def withdraw(self, guarantee: str) -> None:
        """Turns off one of the `Guarantees`, which the store has shown that it lacks."""
        if getattr(self.guarantees, guarantee):
            lacking = guarantee.replace("_", " ")
            _log.info("%s has no %s, so checking instead: keep to one writer for each path", self._root, lacking)
        self.guarantees = self.guarantees._replace(**{guarantee: False})

    def wait_for_turn(self, key: str) -> None:
        """Sleeps until `seconds_between_writes` have passed since we last wrote the key."""
        if (left := self._recent_writes.get(key, -math.inf) + self.seconds_between_writes - time.monotonic()) > 0:
            _log.info("waiting %.1f s to write %s%s again, as the store demands", left, self._root, key)
            time.sleep(left)

    def note_written(self, key: str) -> None:
        """Remembers when a key was written, for `wait_for_turn`."""
        if self.seconds_between_writes:
            self._recent_writes.pop(key, None)
            self._recent_writes[key] = time.monotonic()
            if len(self._recent_writes) > _RECENT_WRITES:
                self._recent_writes.popitem(last=False)


class ObjectReader(RemoteReader):
    """Reads one version of an object. `start` is its first bytes, if they are already at hand."""

    def __init__(self, store: Client, key: str, head: Head, start: bytes | bytearray = b"") -> None:
        self._store = store
        self._start = memoryview(start)
        self._key = key
        self._head = head
        self.stat = head.stat

    def stored_headers(self) -> Headers:
        return self._store.all_headers(self._key, self._head)

    def read_scattered(self, offset: int, buffers: Sequence[Buffer], size: int) -> int:
        """Large buffers take their bytes straight from the response."""
        is_one_request = len(self._start) <= offset <= self.stat.length - size and size <= self.request_bytes
        if not (is_one_request and 1 < len(buffers) <= size // _SMALL_BUFFER):
            return super().read_scattered(offset, buffers, size)
        with replaced_if_gone():
            self._store.read_range(self._key, self.stat.version, offset, Scattered(list(map(as_bytes, buffers))))
        return size

    def fetch(self, offset: int, buffer: memoryview) -> None:
        held = self._start[offset : offset + len(buffer)]
        buffer[: len(held)] = held
        if rest := buffer[len(held) :]:
            self._store.read_range(self._key, self.stat.version, offset + len(held), rest)
