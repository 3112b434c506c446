"""Says what a file is when it is not a checkpoint that we read."""

from __future__ import annotations

from filesystems.errors import DataLossError, InvalidArgumentError
from filesystems.internal import RandomAccessFile

_SIGNATURES = {b"\x1f\x8b": "compressed with gzip: unpack it first"}
# Nothing is saved under these, since it would not be what they promise.
SUFFIXES = {
    **dict.fromkeys((".pt", ".pth"), "PyTorch"),
    **dict.fromkeys((".h5", ".hdf5"), "HDF5"),
    **dict.fromkeys((".pkl", ".pickle"), "pickle"),
    ".keras": "Keras",
    ".npy": "single NumPy array",
    ".onnx": "ONNX",
    ".gguf": "GGUF",
}
WEIGHTS = (*SUFFIXES, ".bin", ".msgpack", ".distcp")  # how other libraries' weights are named
CHECKPOINTS = (*WEIGHTS, ".ckpt", ".pth.tar", ".pdparams", ".index")
LOOK_ALIKES = (
    *WEIGHTS,
    ".sft",
    ".st",
    ".pb",
    ".tflite",
    ".zip",
    ".tar",
    ".gz",
    ".joblib",
    ".json",
    ".mat",
    ".nemo",
    ".pt2",
)


class NotACheckpointError(DataLossError):
    """A format took a file for its own by a weak sign, and then found nothing of its own in it."""

    def __init__(self, message: str = "it is not what its first bytes suggest") -> None:
        super().__init__(message)


class OtherShardsError(InvalidArgumentError):
    """An index lists shards that are not in its reader's format."""


def identify(start: bytes) -> str | None:
    """Describes a file that we cannot read, such as a gzip, by its first bytes. None if it is not known."""
    return next((kind for signature, kind in _SIGNATURES.items() if start.startswith(signature)), None)


def placeholder_in(file: RandomAccessFile) -> str | None:
    """Explains a Git LFS pointer or a web page that stands where a download should. None for any other file."""
    start = bytes(file.read(0, 64))
    if start.startswith(b"version https://git-lfs"):
        return "the file is a Git LFS pointer, not the data: run `git lfs pull`"
    if start.decode("utf-8-sig", "replace").lstrip().lower().startswith(("<!doctype html", "<html", "<!--")):
        return "the file is a web page, not the data: download it again"
    return None
