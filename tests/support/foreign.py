"""For other libraries' formats: every way of reading one, damage to one, and torch files made by hand."""

import contextlib
import importlib.util
import io
import pickle
import random
import warnings
import zipfile
from pathlib import Path

import numpy as np

import tensor_io
from filesystems import errors

from .checkpoints import assert_same
from .helpers import environment, python
from .internals import structure

FRAMEWORKS = ("torch", "jax", "flax", "orbax", "keras", "tensorflow", "onnx", "msgpack", "google.protobuf")


def load_alone(path):
    """In a new process, which must get by without any framework."""
    code = f"""
        import pickle, sys, warnings, tensor_io
        warnings.simplefilter("ignore", tensor_io.CheckpointWarning)
        print(pickle.dumps(tensor_io.load(sys.argv[1])).hex())
        assert not sys.modules.keys() & {set(FRAMEWORKS)}
    """
    return pickle.loads(bytes.fromhex(python(code, path, env=environment()).stdout))


def tensors_in(tree):
    return {structure.join(path): leaf for path, leaf in structure.leaves(tree) if isinstance(leaf, np.ndarray)}


def assert_reads(path, wanted, tmp_path):
    """Whole, by name, in place, mapped, in part, by Dask, and converted. Gives the report of `verify`."""
    assert_same(load_alone(path), wanted)
    flat = tensors_in(wanted)
    assert flat
    assert_same(tensor_io.load(path, mmap=True), wanted)
    turned = {name: np.zeros_like(array, order="F") for name, array in flat.items()}
    assert_same(tensor_io.load(path, into=turned, names=list(flat)), flat)
    with tensor_io.open(path) as ckpt:
        assert set(ckpt) == set(flat)
        for name, array in flat.items():
            assert_same(ckpt[name], array)
            for index in [(slice(1, None), ...), (..., slice(None, None, 2))] * bool(array.ndim):
                assert_same(ckpt.read(name, index), array[index].copy())
                assert_same(ckpt.read(name, index, verify=True), array[index].copy())
    if importlib.util.find_spec("dask"):
        numbers = {name: array for name, array in flat.items() if array.dtype.kind in "biufc"}
        lazy = tensor_io.load(path, names=list(numbers), framework="dask")
        assert_same({name: np.asarray(each) for name, each in lazy.items()}, numbers)
    for name in ("converted", "converted.safetensors", "converted.npz"):
        held = [key for key, array in flat.items() if _can_save(tmp_path / name, array)]
        tensor_io.convert(path, tmp_path / name, names=held)
        assert_same(tensors_in(tensor_io.load(tmp_path / name)), {key: flat[key] for key in held})
    report = tensor_io.verify(path)
    assert report and {*report.verified, *report.unverified} == set(flat)
    return report


def _can_save(path, array):
    if array.dtype.kind in "SU":  # `save` would make a string tensor of it, which `convert` does not
        return path.suffix == ".npz"
    with contextlib.suppress(errors.InvalidArgumentError):
        tensor_io.save(path, {"x": array}, durable=False)
        return True
    return False


def upload(store, path):
    """Gives the URL of a copy of a file or a directory."""
    files = [path] if path.is_file() else [each for each in path.rglob("*") if each.is_file()]
    store.fill({each.relative_to(path.parent).as_posix(): each.read_bytes() for each in files})
    return store.url(path.name)


def mutations(data, count, seed=0):
    generator = random.Random(seed)
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(generator.choice([1, 1, 2, 5])):
            at = generator.randrange(len(changed) or 1)
            match generator.randrange(6) if changed else None:
                case 0 | 1:
                    changed[at] ^= 1 << generator.randrange(8)
                case 2:
                    changed[at] = generator.choice([0, 1, 0x7F, 0x80, 0xFF, generator.randrange(256)])
                case 3:
                    changed[at : at + 4] = generator.choice([b"\xff" * 4, bytes(4), b"\xff\xff\xff\x7f"])
                case 4:
                    other = generator.randrange(len(changed))
                    changed[at : at + generator.randrange(9)] = changed[other : other + generator.randrange(9)]
                case 5 if generator.random() < 0.3:
                    del changed[at:]
        yield bytes(changed)


def fuzz(path, file, count, wrap=bytes, data=None):
    """Damages one file of a checkpoint. Each try loads, or gives a status. Gives how many were refused."""
    refused = 0
    for changed in mutations(file.read_bytes() if data is None else data, count):
        file.write_bytes(wrap(changed))
        try:
            with warnings.catch_warnings(action="ignore"):
                tensor_io.verify(path)
                tensor_io.load(path)
        except errors.OpError as error:
            assert not isinstance(error, errors.UnknownError | errors.InternalError), error
            assert str(Path(path).parent) in str(error) and not isinstance(error.__cause__, MemoryError)
            refused += 1
    return refused


class Raw:
    """Opcodes that go into a pickle as they are."""

    def __init__(self, code):
        self.code = code


def opcodes(value):
    if isinstance(value, Raw):
        return value.code
    if isinstance(value, dict):
        return b"}(" + b"".join(opcodes(each) for pair in value.items() for each in pair) + b"u"
    if isinstance(value, list | tuple):
        return b"(" + b"".join(map(opcodes, value)) + (b"l" if isinstance(value, list) else b"t")
    if isinstance(value, str):
        return b"X" + len(value.encode()).to_bytes(4, "little") + value.encode()
    return pickle.dumps(value, 2)[2:-1]


def named(name):
    module, _, attribute = name.rpartition(".")
    return Raw(f"c{module}\n{attribute}\n".encode())


def call(name, *args, state=None):
    return Raw(named(name).code + opcodes(args) + b"R" + (b"" if state is None else opcodes(state) + b"b"))


def tensor(shape=(2, 3), strides=(3, 1), offset=0, length=6, kind="Float", device="cpu", part=()):
    """A view of the storage whose key is 0."""
    storage = Raw(opcodes(("storage", named(f"torch.{kind}Storage"), "0", device, length, *part)) + b"Q")
    return call("torch._utils._rebuild_tensor_v2", storage, offset, shape, strides, False, {})


VALUES = np.arange(6, dtype=np.float32)
STORAGE = VALUES.tobytes()


def torch_zip(value, data=STORAGE, compression=zipfile.ZIP_STORED, **members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", compression) as archive:
        pickled = value if isinstance(value, bytes) else b"\x80\x02" + opcodes(value) + b"."
        for name, member in {"data.pkl": pickled, "data/0": data, "version": b"3\n", **members}.items():
            archive.writestr(f"archive/{name}", member)
    return content.getvalue()


def torch_stream(value, values=VALUES):
    pickles = [0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}, value, ["0"]]
    start = b"".join(b"\x80\x02" + opcodes(each) + b"." for each in pickles)
    return start + len(values).to_bytes(8, "little") + values.tobytes()
