"""Reads a pickle without running it. Nothing is imported, called or hashed: each object stays a description."""

from __future__ import annotations

import io
import pickle
import struct
from collections.abc import Callable
from typing import Any, ClassVar

from filesystems.errors import DataLossError, OpError, UnimplementedError

from ...core import limits
from ..shared.region import Region

_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_MALFORMED = (
    pickle.UnpicklingError, ArithmeticError, AttributeError, EOFError, LookupError, TypeError, ValueError, struct.error,
)  # fmt: skip
_FEWEST_BYTES_TO_SKIP = 1 << 16  # Python writes as many outside its frames
# The bytes of memory that a step may take, beside the text or bytes that it reads.
_COST_OF_A_STEP = 48
_COSTS = {
    **dict.fromkeys(pickle.MARK + pickle.EMPTY_LIST + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3, 100),
    **dict.fromkeys(pickle.MEMOIZE + pickle.PUT + pickle.BINPUT + pickle.LONG_BINPUT, 150),
    **dict.fromkeys(pickle.EMPTY_DICT + pickle.DICT + pickle.EMPTY_SET + pickle.FROZENSET + pickle.BYTEARRAY8, 250),
    **dict.fromkeys(pickle.REDUCE + pickle.NEWOBJ + pickle.NEWOBJ_EX + pickle.OBJ + pickle.INST, 250),
    **dict.fromkeys(pickle.EXT1 + pickle.EXT2 + pickle.EXT4 + pickle.GLOBAL + pickle.STACK_GLOBAL, 300),
    **dict.fromkeys(pickle.PERSID + pickle.BINPERSID, 700),
}
DICTS = (
    "builtins.dict",
    "collections.OrderedDict",
    "collections.defaultdict",
    "collections.Counter",
    "flax.core.frozen_dict.FrozenDict",
)


class OutsideReferenceError(DataLossError):
    """A pickle has a persistent id where its format has none."""


class StandIn:
    """A class or function of this `name`; or, if it has `args`, what calling that would have given."""

    __slots__ = ("args", "items", "name", "pairs", "state")

    def __init__(self, name: str, args: tuple[Any, ...] | None = None) -> None:
        self.name, self.args = name, args
        self.state: Any = None
        self.items: list[Any] = []  # as of a list or a set
        self.pairs: list[tuple[Any, Any]] = []  # as of a dict

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def append(self, item: Any) -> None:
        self.items.append(item)

    add = append

    def all_pairs(self) -> list[tuple[Any, Any]]:
        """Gives a dict's items, with any that came as its argument, as a Counter's and Flax's do."""
        given = self.args[0] if self.args and self.name in DICTS else None
        if isinstance(given, StandIn):
            return [*given.pairs, *self.pairs]
        return [*given, *self.pairs] if isinstance(given, list | tuple) else self.pairs

    def fields(self) -> dict[str, Any]:
        """Gives a dict's items that have text for a key, or else an object's attributes."""
        holder = self.state if isinstance(self.state, StandIn) and not self.pairs else self
        return {key: value for key, value in holder.all_pairs() if type(key) is str}


def fields_of(value: Any) -> dict[str, Any]:
    """Gives a stand-in's `fields`; empty for any other value."""
    return value.fields() if isinstance(value, StandIn) else {}


def name_of(value: Any) -> str:
    """Gives a stand-in's dotted name; empty for any other value."""
    return value.name if isinstance(value, StandIn) else ""


def text(value: Any) -> str:
    """Gives a value that must be text. Raises DATA_LOSS if it is not."""
    if type(value) is not str:
        raise DataLossError("a name in its pickle is no text")
    return value


def _holding(name: str, items: list[Any]) -> StandIn:
    made = StandIn(name, ())
    made.items = items
    return made


class Unpickling:
    """The reading of one file's pickles, which share an allowance of memory in proportion to its `size`."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._room = self._most = limits.INFLATED_BYTES + limits.DEFLATE_RATIO * size
        self.made: list[Any] = []  # the result of each call and each persistent id, wherever it went afterwards

    def spend(self, nbytes: int) -> None:
        """Takes memory from the allowance. Raises `LimitError` once that is used up."""
        self._room -= nbytes
        if self._room < 0:
            raise limits.LimitError(
                f"its pickle repeats its own parts so often that {self._size} bytes would take over {self._most} of "
                "memory: if you trust the file, load it with its own library, and give the result to tensor_io.save"
            )

    def load(self, stream: Any, persistent: Callable[[Any], Any] | None = None) -> Any:
        """Reads one pickle, as plain values, lists, tuples and stand-ins. `persistent` resolves a persistent id.

        If `stream` is a Region, long runs of bytes are not read, and come as Regions.
        """
        try:
            return _Unpickler(self, stream, persistent).load()
        except OpError:
            raise
        except _MALFORMED as error:
            cause = f"{type(error).__name__} {str(error)[:200]}"
            raise DataLossError(f"its pickle is malformed or cut short: {cause}") from error


def _charged(step: Callable[[Any], None], cost: int) -> Callable[[_Unpickler], None]:
    def charged_step(unpickler: _Unpickler) -> None:
        unpickler.spend(cost)
        step(unpickler)

    return charged_step


class _Unpickler(pickle._Unpickler):
    """The standard one as written in Python, whose steps can be replaced.

    The one in C would hash keys, which a few nested tuples make endless, and allocate whatever size a file names.
    """

    stack: list[Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, unpickling: Unpickling, stream: Any, persistent: Callable[[Any], Any] | None) -> None:
        super().__init__(stream, encoding="utf-8", errors="surrogateescape")  # Python 2's text may be raw bytes
        self.spend, self._made = unpickling.spend, unpickling.made
        self._stream, self._persistent = stream, persistent

    def persistent_load(self, pid: Any) -> Any:
        if self._persistent is None:
            raise OutsideReferenceError("its pickle refers to something outside itself")
        self._made.append(self._persistent(pid))
        return self._made[-1]

    def find_class(self, module: str, name: str) -> StandIn:
        if module.endswith("joblib.numpy_pickle"):  # raw bytes follow, or lie in other files
            raise UnimplementedError("joblib wrote it: load it with joblib, and give the result to tensor_io.save")
        found = StandIn(f"{_PYTHON_2_MODULES.get(module, module)[:500]}.{name[:500]}")
        self.spend(4 * len(found.name))
        return found

    def get_extension(self, code: int) -> None:
        self.stack.append(StandIn(f"extension {code}"))

    def _instantiate(self, maker: Any, args: Any) -> None:
        if not isinstance(maker, StandIn) or not isinstance(args, tuple | list):
            raise pickle.UnpicklingError("it calls what is no class or function")
        self.stack.append(StandIn(maker.name, tuple(args) if isinstance(args, list) else args))
        self._made.append(self.stack[-1])

    def _load_call(self) -> None:
        args, maker = self.stack.pop(), self.stack.pop()
        self._instantiate(maker, args if isinstance(args, tuple) else None)

    def _load_call_with_keywords(self) -> None:
        keywords, args, maker = self.stack.pop(), self.stack.pop(), self.stack.pop()
        self._instantiate(maker, (args, keywords))

    def _load_empty_dict(self) -> None:
        self.stack.append(StandIn("builtins.dict", ()))

    def _load_dict(self) -> None:
        items = self.pop_mark()
        self._load_empty_dict()
        self.stack[-1].pairs = list(zip(items[::2], items[1::2], strict=True))

    def _load_empty_set(self) -> None:
        self.stack.append(_holding("builtins.set", []))

    def _load_frozenset(self) -> None:
        items = self.pop_mark()
        self.stack.append(_holding("builtins.frozenset", items))

    def _bytes_after_length(self, layout: str) -> bytes | Region:
        stream = self._stream
        before = stream.tell()
        (size,) = struct.unpack(layout, self.read(struct.calcsize(layout)))
        is_outside_frames = stream.tell() != before  # a frame has been read whole
        if isinstance(stream, Region) and is_outside_frames and size >= _FEWEST_BYTES_TO_SKIP:
            return Region(stream.file, stream.skip(size), size)
        return self.read(size)

    def _load_bytes(self) -> None:
        self.stack.append(self._bytes_after_length("<I"))

    def _load_long_bytes(self) -> None:
        self.stack.append(self._bytes_after_length("<Q"))

    def _load_bytearray(self) -> None:
        self.stack.append(StandIn("builtins.bytearray", (self._bytes_after_length("<Q"),)))

    def _load_readonly_buffer(self) -> None:
        """Nothing here is written to."""

    _steps: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {
        pickle.REDUCE[0]: _load_call,
        pickle.NEWOBJ[0]: _load_call,
        pickle.NEWOBJ_EX[0]: _load_call_with_keywords,
        pickle.EMPTY_DICT[0]: _load_empty_dict,
        pickle.DICT[0]: _load_dict,
        pickle.EMPTY_SET[0]: _load_empty_set,
        pickle.FROZENSET[0]: _load_frozenset,
        pickle.BINBYTES[0]: _load_bytes,
        pickle.BINBYTES8[0]: _load_long_bytes,
        pickle.BYTEARRAY8[0]: _load_bytearray,
        pickle.READONLY_BUFFER[0]: _load_readonly_buffer,
    }
    dispatch: ClassVar[dict[int, Any]] = {
        code: _charged(step, _COSTS.get(code, _COST_OF_A_STEP)) for code, step in _steps.items()
    }


def load(stream: Any) -> Any:
    """Reads the only pickle of a seekable stream that was not compressed, with an allowance of its own."""
    start = stream.tell()
    size = stream.seek(0, io.SEEK_END)
    stream.seek(start)
    return Unpickling(size).load(stream)
