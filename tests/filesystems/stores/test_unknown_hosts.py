"""An SFTP host that known_hosts does not vouch for, under each `StrictHostKeyChecking`."""

import asyncio
import os
import threading

import asyncssh
import pytest

import filesystems
from filesystems import errors
from tests.support.helpers import read

HOST_KEY, OTHER_KEY, USER_KEY, AUTHORITY = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(4))


def public(key):
    return key.export_public_key().decode().strip()


class Host:
    """A server in this process, which also has a certificate, and notes each password that it is sent."""

    def __init__(self, home):
        self.home, self.passwords, self.jumps = home, [], []
        self.known_hosts = home / ".ssh/known_hosts"

    async def listen(self):
        passwords, jumps = self.passwords, self.jumps

        class Server(asyncssh.SSHServer):
            def connection_made(self, connection):
                self.address = connection.get_extra_info("sockname")

            def begin_auth(self, username):
                return username != "jump"

            def connection_requested(self, host, port, *origin):
                jumps.append(port)
                return (host, port) == self.address

            def password_auth_supported(self):
                return True

            def validate_password(self, username, password):
                passwords.append(password)
                return True

        self.server = await asyncssh.listen(
            "127.0.0.1",
            0,
            server_factory=Server,
            server_host_keys=[
                (HOST_KEY, AUTHORITY.generate_host_certificate(HOST_KEY, "host", principals="127.0.0.1"))
            ],
            authorized_client_keys=asyncssh.import_authorized_keys(public(USER_KEY)),
            sftp_factory=True,
        )
        self.url = f"sftp://127.0.0.1:{self.server.get_port()}"
        self.name = f"[127.0.0.1]:{self.server.get_port()}"

    def read(self, config="", wrapper="", **options):
        """Over a new connection."""
        (self.home / ".ssh/config").write_text(config)
        usual = {"username": "user", "password": "a dummy", "client_keys": None, "agent_path": None}
        filesystems.configure(self.url, **usual | options, client_version=f"test{os.urandom(4).hex()}")
        return read(f"{wrapper}{self.url}{self.home}/file")


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ssh").mkdir()
    (tmp_path / "file").write_bytes(b"data")
    loop, host = asyncio.new_event_loop(), Host(tmp_path)
    threading.Thread(target=loop.run_forever, daemon=True).start()
    asyncio.run_coroutine_threadsafe(host.listen(), loop).result()
    yield host
    filesystems.configure(host.url)
    loop.call_soon_threadsafe(host.server.close)


pytestmark = pytest.mark.posix


@pytest.mark.parametrize("wrapper", ["", "simplecache::"])
@pytest.mark.parametrize(
    "config", ["", "StrictHostKeyChecking yes", "StrictHostKeyChecking ask", "Host other\nStrictHostKeyChecking no"]
)
def test_an_unknown_host_is_refused_before_a_password_is_sent(host, config, wrapper):
    host.known_hosts.write_text(before := f"127.0.0.1 {public(OTHER_KEY)}\n")  # another machine's, on port 22
    with pytest.raises(errors.UnauthenticatedError, match=r"not in known_hosts.*SHA256:.*`ssh -p \d+ 127.0.0.1`"):
        host.read(config, wrapper)
    assert not host.passwords and host.known_hosts.read_text() == before
    host.known_hosts.write_text(f"{host.name} {public(HOST_KEY)}\n")
    assert host.read(config, wrapper) == b"data"


@pytest.mark.parametrize("strictness", ["accept-new", "no", "OFF"])
def test_a_new_host_is_recorded_if_ssh_would(host, strictness):
    host.known_hosts.write_text("# without a newline")
    assert host.read(f"Host 127.*\n  StrictHostKeyChecking {strictness}") == b"data"
    assert host.known_hosts.read_text() == f"# without a newline\n{host.name} {public(HOST_KEY)}\n"
    assert host.read("StrictHostKeyChecking yes") == b"data"


@pytest.mark.filterwarnings("ignore::filesystems.errors.StoreWarning")
@pytest.mark.parametrize("strictness", ["yes", "ask", "accept-new", "no"])
def test_a_changed_key_never_gets_a_password(host, strictness):
    host.known_hosts.write_text(before := f"{host.name} {public(OTHER_KEY)}\n")
    with pytest.raises(errors.UnauthenticatedError, match=r"not the one in known_hosts.*ssh-keygen -R"):
        host.read(f"StrictHostKeyChecking {strictness}")
    assert not host.passwords and host.known_hosts.read_text() == before


def test_with_checking_off_a_key_may_log_in_to_a_changed_host(host):
    host.known_hosts.write_text(f"{host.name} {public(OTHER_KEY)}\n")
    with pytest.raises(errors.UnauthenticatedError):
        host.read("StrictHostKeyChecking accept-new", client_keys=[USER_KEY])
    with pytest.warns(errors.StoreWarning, match="not the one in known_hosts"):
        assert host.read("StrictHostKeyChecking no", client_keys=[USER_KEY]) == b"data"
    assert not host.passwords


def test_only_a_known_authority_vouches_for_a_host(host):
    host.known_hosts.write_text(f"@cert-authority {host.name} {public(OTHER_KEY)}\n")
    with pytest.raises(errors.UnauthenticatedError):
        host.read()
    assert not host.passwords
    host.known_hosts.write_text(f"@cert-authority {host.name} {public(AUTHORITY)}\n")
    assert host.read() == b"data"


def test_a_strictness_that_ssh_does_not_know_is_refused(host):
    with pytest.raises(errors.InvalidArgumentError, match="StrictHostKeyChecking must be"):
        host.read("StrictHostKeyChecking maybe")


@pytest.mark.parametrize(
    "entry",
    [f"127.0.0.1 {public(HOST_KEY)}", f"@cert-authority 127.0.0.1 {public(AUTHORITY)}"],
    ids=["key", "authority"],
)
def test_an_entry_without_a_port_vouches_for_any_port(host, entry):
    host.known_hosts.write_text(entry)
    assert host.read() == host.read("StrictHostKeyChecking accept-new") == b"data"
    assert host.known_hosts.read_text() == entry
    host.known_hosts.write_text(f"{entry}\n{host.name} {public(OTHER_KEY)}\n")
    with pytest.raises(errors.UnauthenticatedError, match="not the one in known_hosts"):
        host.read()


@pytest.mark.parametrize("kind", ["ssh-ed25519", "ecdsa-sha2-nistp256"])
def test_another_key_without_a_port_is_no_change(host, kind):
    host.known_hosts.write_text(before := f"127.0.0.1 {public(asyncssh.generate_private_key(kind))}\n")
    assert host.read("StrictHostKeyChecking accept-new") == b"data"
    assert host.known_hosts.read_text() == f"{before}{host.name} {public(HOST_KEY)}\n"


@pytest.mark.parametrize("file", ["~/.ssh/%h-%r", "%d/.ssh/%k-user"])
def test_the_name_of_known_hosts_may_have_tokens(host, file):
    expanded = host.home / ".ssh/127.0.0.1-user"
    expanded.write_text(f"{host.name} {public(OTHER_KEY)}\n")
    with pytest.raises(errors.UnauthenticatedError, match="not the one in known_hosts"):
        host.read(f"UserKnownHostsFile {file}\nStrictHostKeyChecking accept-new")
    assert not host.passwords
    expanded.write_text(f"{host.name} {public(HOST_KEY)}\n")
    assert host.read(f"UserKnownHostsFile {file}") == b"data"


@pytest.mark.parametrize(("wrapper", "hops"), [("", 1), ("", 2), ("simplecache::", 1)])
def test_a_jump_host_is_checked_by_its_own_settings(host, wrapper, hops):
    jump = f"jump@gate:{host.server.get_port()}"
    config = f"""
        Host 127.0.0.1
            ProxyJump {",".join([jump] * hops)}
        Host gate
            HostName 127.0.0.1
            HostKeyAlias gate
    """
    host.known_hosts.write_text(before := f"{host.name} {public(HOST_KEY)}\n")
    with pytest.raises(errors.UnauthenticatedError, match="gate is not in known_hosts"):
        host.read(config, wrapper)
    assert host.read(f"{config}StrictHostKeyChecking accept-new", wrapper) == b"data"
    assert host.known_hosts.read_text() == f"{before}gate {public(HOST_KEY)}\n" and len(host.jumps) == hops


def test_a_key_that_is_revoked_without_a_port_is_refused(host):
    host.known_hosts.write_text(f"127.0.0.1 {public(HOST_KEY)}\n@revoked 127.0.0.1 {public(HOST_KEY)}\n")
    with pytest.raises(errors.UnauthenticatedError):
        host.read("StrictHostKeyChecking no")
    assert not host.passwords


@pytest.mark.parametrize("wrapper", ["", "simplecache::"])
@pytest.mark.parametrize("alias", ["", "HostKeyAlias other"])
def test_the_advice_names_the_host_as_it_was_typed(host, alias, wrapper):
    host.url = host.url.replace("127.0.0.1", "localhost")
    with pytest.raises(errors.UnauthenticatedError, match=rf"`ssh -p {host.server.get_port()} localhost`"):
        host.read(f"Host localhost\nHostName 127.0.0.1\n{alias}", wrapper)
