"""Saves and loads on MinIO."""

import os
import sys
from pathlib import Path

from tests.support import servers

from . import workloads
from .harness import FEW_ROUNDS, Trial, race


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
    proxy = [sys.executable, Path(__file__).with_name("delay_proxy.py"), "{port}"]
    with servers.minio() as bare, servers.serving([*proxy, bare, 0.03]) as (delayed, _):
        for label, port in [("MinIO", bare), ("MinIO + 30 ms", delayed)]:
            contenders = {contender: (trials, port, name) for contender, name in names.items()}
            for row in race({"save": 0.6, "load": 0.6}, contenders, FEW_ROUNDS):
                yield row._replace(work=f"498 MB, {label}: {row.work}")
