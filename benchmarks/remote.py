"""Saves, loads and many small files on MinIO."""

import contextlib
import io
import itertools
import os
import sys
from pathlib import Path

from tests.support import servers

from . import workloads
from .harness import FEW_ROUNDS, Trial, race

_PROXY = [sys.executable, Path(__file__).with_name("delay_proxy.py"), "{port}"]
_FILE_BYTES = 4000


def trials(port, name):
    state, options = workloads.gpt2(), servers.s3_options(port)
    client, directory = servers.raw_client("s3", options), f"{servers.BUCKET}/{os.getpid()}"
    if name:
        import filesystems
        import tensor_io

        filesystems.configure("s3", **options)
        url = f"s3://{directory}/{name}"
        save, load = lambda: tensor_io.save(url, state), lambda: tensor_io.load(url)
    else:
        import safetensors.numpy

        def save():
            with client.open(f"{directory}/m", "wb") as file:
                file.write(safetensors.numpy.save(state))

        def load():
            with client.open(f"{directory}/m", "rb") as file:
                return safetensors.numpy.load(file.read())

    def clear():
        for key in client.find(directory):
            client.rm_file(key)
        os.sync()

    return {
        "save": Trial(save, clear),
        "load": Trial(load, check=lambda found: workloads.require_loaded(found, state)),
    }


def minio(scratch):
    names = {"tensorenv bundle": "m", "tensorenv safetensors": "m.safetensors", "safetensors through s3fs": None}
    with servers.minio() as bare, servers.serving([*_PROXY, bare, 0.03]) as (delayed, _):
        for label, port in [("MinIO", bare), ("MinIO + 30 ms", delayed)]:
            contenders = {contender: (trials, port, name) for contender, name in names.items()}
            for row in race({"save": 0.6, "load": 0.6}, contenders, FEW_ROUNDS):
                yield row._replace(work=f"498 MB, {label}: {row.work}")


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
    with servers.minio() as bare, servers.serving([*_PROXY, bare, 0.03]) as (port, _):
        contenders = {name: (upload_trials, port, scratch, way) for name, way in ways.items()}
        yield from race({"1,000 files of 4 kB, MinIO + 30 ms: upload": 1}, contenders, FEW_ROUNDS)
