"""Large ranges go round the driver's event loop, but never round the user's settings or a check."""

import datetime
import ipaddress
import logging
import os
import socket
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from filesystems import errors, gfile
from tests.support.helpers import read, write
from tests.support.internals import Direct
from tests.support.proxy import Answer, Proxy
from tests.support.stores import on

DATA = os.urandom(3 << 20)
pytestmark = on("s3", "minio")


@pytest.fixture(autouse=True)
def outcomes(store, monkeypatch):
    write(store.url("a"), DATA)
    found, get = [], Direct.get
    monkeypatch.setattr(Direct, "get", lambda *arguments: found.append(get(*arguments)) or found[-1])
    return found


def test_it_is_used(store, outcomes):
    assert [read(store.url("a")) == DATA for _ in range(3)] == outcomes == [True] * 3


@pytest.mark.parametrize(
    "fault", ["drop", "cut answer", 503, 403, Answer(206, {"content-range": "bytes 0-9/10"}, bytes(10))], ids=str
)
def test_any_failure_is_left_to_the_driver(store, outcomes, fault, caplog):
    proxy = store.proxy()
    with gfile.GFile(store.url("a"), "rb") as file, caplog.at_level(logging.INFO):
        file.seek(0)
        proxy.fail(fault, times=1)
        assert file.read() == DATA
    assert read(store.url("a")) == DATA and outcomes == [False] and "goes through the driver" in caplog.text


def test_another_version_is_never_mixed_in(store):
    with gfile.GFile(store.url("a"), "rb") as file:
        file.seek(0)
        write(store.url("a"), DATA[::-1])
        with pytest.raises(errors.AbortedError):
            file.read()


def test_a_proxy_is_not_passed_by(store, outcomes):
    proxy = store.cleanup.enter_context(Proxy(store.port))
    proxy.answer = lambda message: proxy.forward(
        type(message)(message.method, "/" + message.target.split("/", 3)[3], message.headers, message.body)
    )
    store.configure(store.options | {"config_kwargs": {"proxies": {"http": f"http://127.0.0.1:{proxy.port}"}}})
    assert read(store.url("a")) == DATA and not outcomes
    assert sum(request.answered_bytes for request in proxy.requests) == len(DATA)


def test_a_limit_on_connections_is_not_passed_by(store, outcomes):
    store.configure(store.options | {"config_kwargs": {"max_pool_connections": 2}})
    assert read(store.url("a")) == DATA and not outcomes


def test_the_users_timeouts_hold(store, monkeypatch):
    store.configure(store.options | {"config_kwargs": {"connect_timeout": 3.5, "read_timeout": 4.5}})
    timeouts, get, settimeout = [], Direct.get, socket.socket.settimeout

    def noting(*arguments):
        with monkeypatch.context() as patches:
            patches.setattr(socket.socket, "settimeout", lambda *given: timeouts.append(given[1]) or settimeout(*given))
            return get(*arguments)

    monkeypatch.setattr(Direct, "get", noting)
    assert read(store.url("a")) == DATA and timeouts == [3.5, 4.5]


def self_signed(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = serialization.Encoding.PEM
    certificate = builder.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem)
    path.write_bytes(
        certificate + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return str(path)


def test_tls_with_the_users_own_certificates(store, outcomes, tmp_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(trusted := self_signed(tmp_path / "server.pem"))

    class Secure(Proxy):
        def get_request(self):
            connection, address = super().get_request()
            return context.wrap_socket(connection, server_side=True), address

    port = store.cleanup.enter_context(Secure(store.port)).port
    options = store.options | {"endpoint_url": f"https://127.0.0.1:{port}", "attempts": 1}
    store.configure(options | {"client_kwargs": {"verify": trusted}})
    assert read(store.url("a")) == DATA and outcomes == [True]
    store.configure(options | {"client_kwargs": {"verify": self_signed(tmp_path / "other.pem")}})
    with pytest.raises(errors.OpError):
        read(store.url("a"))
