"""Web servers behind CDNs, and the Hugging Face Hub."""

import contextlib
import gzip
import hashlib
import json
import time
import types

import aiohttp
import numpy as np
import pytest

import filesystems
import tensor_io
from filesystems import errors, gfile
from tests.support.helpers import read
from tests.support.proxy import Answer, Server, ranged

TEXT = b"".join(b"line %d\n" % number for number in range(20_000))


@pytest.fixture
def serve():
    with contextlib.ExitStack() as running:
        yield lambda answer: running.enter_context(Server(answer))


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("encoded_on", [("GET", "HEAD"), ("GET",)])
def test_a_body_that_is_sent_encoded_reads_decoded(serve, has_ranges, encoded_on):
    def answer(message):
        message = message if has_ranges else message.without("range")
        if message.method in encoded_on:
            return ranged(message, gzip.compress(TEXT), {"content-encoding": "gzip", "etag": '"v1-gzip"'})
        return ranged(message, TEXT, {"etag": '"v1"'})

    url = f"{serve(answer).url}/rows.txt"
    with gfile.GFile(url, "rb") as file:
        file.seek(100_000)
        assert file.read(9) == TEXT[100_000:100_009]
    assert read(url) == TEXT and gfile.stat(url).length == len(TEXT)


@pytest.mark.parametrize(
    ("encoding", "body", "kind"),
    [
        ("gzip", TEXT, errors.DataLossError),
        ("gzip", gzip.compress(TEXT)[:9000], errors.DataLossError),
        ("br", TEXT, errors.UnimplementedError),
    ],
    ids=["plain", "cut", "br"],
)
def test_a_body_that_cannot_be_decoded_fails_at_once(serve, encoding, body, kind):
    server = serve(lambda message: Answer(200, {"content-encoding": encoding}, body))
    with pytest.raises(kind, match="Content-Encoding"):
        read(f"{server.url}/file")
    assert len(server.requests) == 2


@pytest.mark.parametrize(("on_head", "on_get"), [('W/"1"', '"1"'), ('"1"', 'W/"1"'), ('W/"1"', 'W/"2"')])
def test_a_weak_etag_names_the_same_file_as_a_strong_one(serve, on_head, on_get):
    url = serve(lambda message: ranged(message, TEXT, {"etag": on_get if message.method == "GET" else on_head})).url
    with pytest.raises(errors.AbortedError) if "2" in on_get else contextlib.nullcontext():
        assert read(f"{url}/file") == TEXT


@pytest.mark.parametrize(
    ("location", "sent"),
    [("/a%3Ab?id=x%2Fy&name=%2A%3Dz&sig=a%7Eb", None), ("/my file?name=a b%2F", "/my%20file?name=a%20b%2F")],
)
def test_a_redirect_is_followed_as_it_is(serve, location, sent):
    def answer(message):
        if message.path == "/file":
            return Answer(302, {"location": location})
        return ranged(message, TEXT, {}) if message.target == (sent or location) else Answer(403)

    assert read(f"{serve(answer).url}/file") == TEXT


def test_aiohttps_own_limit_does_not_end_a_download(serve, monkeypatch):
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.01))
    url = serve(lambda message: time.sleep(0.1) or ranged(message, TEXT, {})).url
    filesystems.configure(url, attempts=1)
    assert read(f"{url}/file") == TEXT


def test_the_hubs_api_is_asked_no_more_for_many_shards_than_for_few(serve, tmp_path, monkeypatch):
    """The headers are those that huggingface_hub's `get_hf_file_metadata` reads."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)

    def answer(message):
        if message.path.startswith("/api/"):
            repository = message.path.split("/")[4]
            files = [
                {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": "0"}
                for f in (tmp_path / repository).iterdir()
            ]
            found = files if "/tree/" in message.path else [] if "/paths-info/" in message.path else {"id": repository}
            return Answer(200, {"content-type": "application/json"}, json.dumps(found).encode())
        _, _, repository, _, _, name = message.path.split("/", 5)
        if not (file := tmp_path / repository / name).is_file():
            return Answer(404, {"x-error-code": "EntryNotFound"})
        data = file.read_bytes()
        weak = "W/" * (len(hub.requests) % 2)
        return ranged(message, data, {"etag": f'{weak}"{hashlib.sha1(data).hexdigest()}"', "x-repo-commit": "0" * 40})

    hub, calls = serve(answer), []
    filesystems.configure("hf://tests", endpoint=hub.url, token=False)
    for count in (4, 40):
        state = {f"w{number}": np.full(100, number) for number in range(count)}
        tensor_io.save(tmp_path / f"m{count}/model.safetensors", state, max_shard_size=800)
        hub.requests.clear()
        assert tensor_io.load(f"hf://tests/m{count}")[f"w{count - 1}"][0] == count - 1
        calls.append(sum(request.url.startswith("/api/") for request in hub.requests))
    filesystems.configure("hf://tests")
    assert calls[0] == calls[1] <= 4


def test_redirects_that_never_end_are_not_retried(serve):
    server = serve(lambda message: Answer(302, {"location": "/file"}))
    with pytest.raises(errors.FailedPreconditionError, match="TooManyRedirects"):
        gfile.stat(f"{server.url}/file")
    assert len(server.requests) <= 11


async def ignoring_its_keywords(**keywords):
    return aiohttp.ClientSession(headers={"X-Api-Key": "private"})


async def wrapping_a_session(**keywords):
    session = await ignoring_its_keywords()
    return types.SimpleNamespace(
        session=session, request=session.request, get=session.get, head=session.head, close=session.close
    )


def test_a_client_whose_session_cannot_be_reached_is_refused(serve):
    async def get_client(**keywords):
        return object()

    server = serve(lambda message: ranged(message, TEXT, {}))
    filesystems.configure(server.url, get_client=get_client)
    with pytest.raises(errors.InvalidArgumentError, match="get_client must give a new"):
        read(f"{server.url}/file")
    filesystems.configure(server.url)


@pytest.mark.parametrize("wrapper", ["", "simplecache::"])
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"headers": {"X-Api-Key": "private", "Authorization": "private"}},
        lambda: {"client_kwargs": {"headers": {"Private-Token": "private"}}},
        lambda: {"client_kwargs": {"auth": aiohttp.BasicAuth("private")}},
        lambda: {"client_kwargs": {"cookies": {"session": "private"}}},
        lambda: {"cookies": {"session": "private"}},
        lambda: {"get_client": ignoring_its_keywords},
        lambda: {"get_client": wrapping_a_session},
    ],
    ids=["headers", "session's headers", "session's auth", "session's cookies", "cookies", "client", "wrapper"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_nothing_configured_follows_a_redirect_to_another_origin(serve, options, wrapper):
    def has_secret(message):
        return any("private" in value or value.startswith("Basic") for value in message.headers.values())

    def at_home(message):
        if not has_secret(message):
            return Answer(401)
        return Answer(302, {"location": f"{cdn.url}/file" if message.path == "/moved" else "/moved"})

    def elsewhere(message):
        heard.append(message)
        return ranged(message, TEXT, {})

    heard, cdn, home = [], serve(elsewhere), serve(at_home)
    filesystems.configure(home.url, **options())
    assert read(f"{wrapper}{home.url}/file") == TEXT
    filesystems.configure(home.url)
    assert heard and not any(map(has_secret, heard))
    assert wrapper or "range" in heard[-1].headers
