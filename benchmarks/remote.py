"""Saves, loads and many small files on MinIO."""

import contextlib
import functools
import io
import itertools
import os
import statistics
import sys
import time
from pathlib import Path

from tests.support import servers

from . import workloads
from .harness import FEW_ROUNDS, ROUNDS, Figure, Trial, in_new_process, race

_PROXY = [sys.executable, Path(__file__).with_name("delay_proxy.py"), "{port}"]
_FILE_BYTES = 4000


def _obstore(port, **options):
    from obstore.store import S3Store

    keys = servers.s3_options(port)
    access = {"endpoint": keys["endpoint_url"], "access_key_id": keys["key"], "secret_access_key": keys["secret"]}
    return S3Store(servers.BUCKET, region="us-east-1", client_options={"allow_http": True}, **access, **options)


def _bytes_through(port, way, key):
    """A peer's ways to write and to read one object."""
    if way == "s3fs":
        client = servers.raw_client("s3", servers.s3_options(port))
        path = f"{servers.BUCKET}/{key}"
        return lambda data: client.pipe_file(path, data), lambda: client.cat_file(path)
    store = _obstore(port, unsigned_payload=way == "unsigned")
    return lambda data: store.put(key, data, chunk_size=16 << 20), lambda: store.get(key).bytes()


def _require_equal(wanted, found):
    assert bytes(found) == wanted


def trials(port, way, settings=None):
    state, options = workloads.gpt2(), servers.s3_options(port)
    client, directory = servers.raw_client("s3", options), f"{servers.BUCKET}/{os.getpid()}"
    if way.startswith("m"):
        import filesystems
        import tensor_io

        filesystems.configure("s3", **options, **settings or {})
        url = f"s3://{directory}/{way}"
        save, load = lambda: tensor_io.save(url, state), lambda: tensor_io.load(url)
        check = functools.partial(workloads.require_loaded, state=state)
    else:
        data = b"".join(state.values())
        write, load = _bytes_through(port, way, f"{os.getpid()}/m")
        save, check = functools.partial(write, data), functools.partial(_require_equal, data)

    def clear():
        for key in client.find(directory):
            client.rm_file(key)
        os.sync()

    return {"save": Trial(save, clear), "load": Trial(load, check=check)}


@contextlib.contextmanager
def _delayed_minio():
    with servers.minio() as bare, servers.serving([*_PROXY, bare, 0.03]) as (port, _):
        yield port


def minio(scratch):
    ways = {"tensorenv bundle": "m", "tensorenv safetensors": "m.safetensors"}
    ways |= {"obstore": "signed", "obstore, unsigned": "unsigned", "s3fs": "s3fs"}
    with _delayed_minio() as port:
        for row in race(
            {"save": 1.2, "load": 1.1}, {name: (trials, port, way) for name, way in ways.items()}, FEW_ROUNDS
        ):
            yield row._replace(work=f"498 MB, MinIO + 30 ms: {row.work}")
        # Over HTTPS botocore signs no body. MinIO is on HTTP, where that takes a setting.
        unsigned = {"config_kwargs": {"s3": {"payload_signing_enabled": False}}}
        pair = {"tensorenv": (trials, port, "m", unsigned), "obstore": (trials, port, "unsigned")}
        for row in race({"save": 1.2}, pair, FEW_ROUNDS):
            yield row._replace(work="498 MB, MinIO + 30 ms: save, both unsigned")


def small_file_trials(port, way):
    data, key = os.urandom(_FILE_BYTES), f"{os.getpid()}/file"
    if way:
        write, read = _bytes_through(port, way, key)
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
    with _delayed_minio() as port:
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
    with _delayed_minio() as port:
        contenders = {name: (upload_trials, port, scratch, way) for name, way in ways.items()}
        yield from race({"1,000 files of 4 kB, MinIO + 30 ms: upload": 1}, contenders, FEW_ROUNDS)
