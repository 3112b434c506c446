"""Workers save a dask array, and read it back lazily. Usage: dask_arrays.py [DIRECTORY or URL]"""

import sys
import tempfile

import dask.array
from dask.distributed import Client

import tensor_io

if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        Client(n_workers=2, host="127.0.0.1", dashboard_address=None),
    ):
        path = f"{sys.argv[1] if sys.argv[1:] else scratch}/embeddings"
        table = dask.array.random.default_rng(0).random((40_000, 256), chunks=(10_000, 256))
        tensor_io.save(path, {"table": table, "epoch": 3})

        lazy = tensor_io.load(path, framework="dask")["table"]
        print(lazy)
        print(f"equal: {(lazy == table).all().compute()}")
