"""Saves, loads and many small files on MinIO and Azurite."""

import concurrent.futures
import contextlib
import functools
import io
import itertools
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tests.support import servers
from tests.support.certificates import self_signed

from . import workloads
from .harness import FEW_ROUNDS, ROUNDS, Figure, Trial, in_new_process, race

_PROXY = [sys.executable, Path(__file__).with_name("delay_proxy.py"), "{port}"]
_FILE_BYTES = 4000
# Over HTTPS botocore signs no body. Over HTTP that takes a setting.
_UNSIGNED = {"config_kwargs": {"s3": {"payload_signing_enabled": False}}}
NEW, REPLACING, CPU = "save", "save over the last", "save, the client's CPU"


def _obstore(options, is_signed=True):
    from obstore.store import AzureStore, S3Store

    if "connection_string" in options:
        endpoint = options["connection_string"].partition("BlobEndpoint=")[2].rstrip(";")
        access = {"account_name": "test", "account_key": servers.AZURE_KEY, "endpoint": endpoint}
        return AzureStore(servers.BUCKET, client_options={"allow_http": True}, **access)
    access = {
        "endpoint": options["endpoint_url"],
        "access_key_id": options["key"],
        "secret_access_key": options["secret"],
    }
    client = {"allow_http": True, "allow_invalid_certificates": True}  # it takes no file of certificates
    return S3Store(servers.BUCKET, region="us-east-1", client_options=client, unsigned_payload=not is_signed, **access)


def _bytes_through(options, way, key):
    """A peer's ways to write and to read one object."""
    if way == "s3fs":
        client, path = servers.raw_client("s3", options), f"{servers.BUCKET}/{key}"
        return lambda data: client.pipe_file(path, data), lambda: client.cat_file(path)
    store = _obstore(options, is_signed=way != "unsigned")
    return lambda data: store.put(key, data, chunk_size=16 << 20), lambda: store.get(key).bytes()


def _require_equal(wanted, found):
    assert bytes(found) == wanted


def trials(options, way, make_state=workloads.gpt2):
    state, scheme = make_state(), "az" if "connection_string" in options else "s3"
    client, directory = servers.raw_client(scheme, options), f"{servers.BUCKET}/{os.getpid()}"
    if way.startswith("m"):
        import filesystems
        import tensor_io

        filesystems.configure(scheme, **options)
        url = f"{scheme}://{directory}/{way}"
        save, load = lambda: tensor_io.save(url, state), lambda: tensor_io.load(url)
        check = functools.partial(workloads.require_loaded, state=state)
    else:
        data = b"".join(state.values())
        write, load = _bytes_through(options, way, f"{os.getpid()}/m")
        save, check = functools.partial(write, data), functools.partial(_require_equal, data)

    def clear():
        for key in client.find(directory):
            client.rm_file(key)
        os.sync()

    return {
        NEW: Trial(save, clear),
        CPU: Trial(save, clear, clock=time.process_time),
        REPLACING: Trial(save, os.sync),
        "load": Trial(load, check=check),
    }


@contextlib.contextmanager
def _delayed(server):
    with server as bare, servers.serving([*_PROXY, bare, 0.03]) as (port, _):
        yield port


def delayed_minio():
    return _delayed(servers.minio())


def _race(place, targets, options, ways):
    for row in race(targets, {name: (trials, options, way) for name, way in ways.items()}, FEW_ROUNDS):
        yield row._replace(work=f"498 MB, {place}: {row.work}")


def minio(scratch):
    ours = {"tensorenv bundle": "m", "tensorenv safetensors": "m.safetensors"}
    with delayed_minio() as port:
        options, targets = servers.s3_options(port), {NEW: 1.15, REPLACING: 1.2}
        peers = {"obstore": "signed", "s3fs": "s3fs"}
        yield from _race("MinIO + 30 ms", targets | {CPU: 1.1, "load": 0.91}, options, ours | peers)
        yield from _race("MinIO + 30 ms, unsigned", targets, options | _UNSIGNED, ours | {"obstore": "unsigned"})


def https(scratch):
    with _delayed(servers.minio(trusted := self_signed(Path(scratch, "server.pem")))) as port:
        ways = {"tensorenv": "m", "obstore": "unsigned"}
        yield from _race("MinIO + 30 ms, HTTPS", {NEW: 1.2, "load": None}, servers.s3_options(port, trusted), ways)


def azurite(scratch):
    with _delayed(servers.azurite()) as port:
        ways = {"tensorenv": "m", "obstore": "signed"}
        yield from _race("Azurite + 30 ms", {NEW: 1.2, "load": None}, servers.azure_options(port), ways)


def _small_tensors():
    return workloads.many(10_000, 25_000)


def _gil_seconds_for_a_gb(options, make_state, scratch):
    """py-spy samples which thread holds the GIL."""
    trial, rate, profile = trials(options, "m", make_state)[REPLACING], 200, Path(scratch, "profile")
    gb = FEW_ROUNDS * sum(array.nbytes for array in make_state().values()) / 1e9
    trial.run()
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking", "--format", "raw"]
    with subprocess.Popen(
        [*spy, "-r", str(rate), "-o", profile, "-p", str(os.getpid())], stdout=subprocess.PIPE
    ) as spying:
        spying.stdout.readline()
        for _ in range(FEW_ROUNDS):
            trial.run()
        spying.send_signal(signal.SIGINT)
        summary = spying.stdout.read().decode()
    # A sample that it could not read, because the stack changed meanwhile, was of a running thread too.
    samples, errors = map(int, re.search(r"Samples: (\d+) Errors: (\d+)", summary).groups())
    return (samples + errors) / rate / gb


def gil(scratch):
    trusted = self_signed(Path(scratch, "server.pem"))
    for protocol, certificate in (("HTTP", None), ("HTTPS", trusted)):
        with _delayed(servers.minio(certificate)) as port:
            for what, make_state, most in (("498 MB", workloads.gpt2, 0.3), ("10,000 x 25 kB", _small_tensors, 0.6)):
                seconds = in_new_process(
                    _gil_seconds_for_a_gb, servers.s3_options(port, certificate), make_state, scratch
                )
                yield Figure(
                    f"{what}, MinIO + 30 ms, {protocol}: a save holds the GIL, for each GB", seconds, "s", most
                )


def small_file_trials(port, way):
    data, key = os.urandom(_FILE_BYTES), f"{os.getpid()}/file"
    if way:
        write, read = _bytes_through(servers.s3_options(port), way, key)
    else:
        import filesystems

        filesystems.configure("s3", **servers.s3_options(port))
        path = filesystems.Path(f"s3://{servers.BUCKET}/{key}")
        write, read = path.write_bytes, path.read_bytes
    return {"write": Trial(lambda: write(data)), "read": Trial(read, check=functools.partial(_require_equal, data))}


def _manager_seconds(port, max_to_keep):
    import filesystems
    import tensor_io

    filesystems.configure("s3", **servers.s3_options(port))
    manager, times = tensor_io.CheckpointManager(f"s3://{servers.BUCKET}/{os.getpid()}", max_to_keep=max_to_keep), []
    for step in range(3 + ROUNDS):
        started = time.perf_counter()
        manager.save(step, workloads.many(10))
        times.append(time.perf_counter() - started)
    return statistics.median(times[3:])


def round_trips(scratch):
    ways = {"tensorenv": None, "obstore": "signed", "s3fs": "s3fs"}
    with delayed_minio() as port:
        contenders = {name: (small_file_trials, port, way) for name, way in ways.items()}
        for row in race({"write": None, "read": None}, contenders, FEW_ROUNDS):
            yield row._replace(work=f"4 kB, MinIO + 30 ms: {row.work}")
        for label, max_to_keep in (("", None), (" that also prunes", 2)):
            seconds = in_new_process(_manager_seconds, port, max_to_keep)
            yield Figure(f"MinIO + 30 ms: a small `manager.save`{label}", seconds, "s", None)


def upload_trials(port, scratch, way):
    options, source = servers.s3_options(port), f"{scratch}/files"
    client, directory = servers.raw_client("s3", options), f"{servers.BUCKET}/{os.getpid()}"
    targets = (f"{directory}/{number}" for number in itertools.count())
    if isinstance(way, dict):
        tuned = servers.raw_client("s3", options | way)

        def upload(target):
            tuned.put(source, target, recursive=True)
    elif way == "obstore":
        store, files = _obstore(options), list(Path(source).glob("*/*"))

        def upload(target):
            root = target.partition("/")[2]
            with concurrent.futures.ThreadPoolExecutor(64) as pool:
                list(pool.map(lambda file: store.put(f"{root}/{file.relative_to(source)}", file.read_bytes()), files))
    else:
        import filesystems
        from tensor_io.cli.app import tensorenv

        filesystems.configure("s3", **options)
        os.environ["XDG_CACHE_HOME"] = scratch

        def upload(target):
            tensorenv.main([*way.split(), source, f"s3://{target}"], standalone_mode=False)

    def run():
        with contextlib.redirect_stdout(io.StringIO()):
            upload(target := next(targets))
        return target

    def check(target):
        client.invalidate_cache()
        found = {key.removeprefix(target): info["size"] for key, info in client.find(target, detail=True).items()}
        assert found == {str(file).removeprefix(source): _FILE_BYTES for file in Path(source).glob("*/*")}
        client.rm(target, recursive=True)

    return {"1,000 files of 4 kB, MinIO + 30 ms: upload": Trial(run, os.sync, check)}


def small_files(scratch):
    for number in range(1000):
        (file := Path(scratch, "files", str(number % 10), f"{number}.bin")).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(os.urandom(_FILE_BYTES))
    pool = {"config_kwargs": {"max_pool_connections": 64}}
    ways = {"tensorenv sync": "sync", "tensorenv cp -r": "cp -r", "s3fs.put": {}, "s3fs.put, 64 connections": pool}
    with delayed_minio() as port:
        contenders = {
            name: (upload_trials, port, scratch, way) for name, way in (ways | {"obstore": "obstore"}).items()
        }
        [row] = race({"1,000 files of 4 kB, MinIO + 30 ms: upload": None}, contenders, FEW_ROUNDS)
        yield row
        ratio = max(row.ours.values()) / row.seconds["s3fs.put, 64 connections"]
        yield Figure("the same, against s3fs with 64 connections", ratio, "x", 0.7)
