"""From a pickle's stand-ins to a tree of plain values and tensors."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable
from typing import Any

from filesystems.errors import UnimplementedError

from ...core import kinds, limits, structure
from ...core.structure import Tree
from ..pickles import StandIn, fields_of, name_of
from ..trees import KindOfDict, Stored, TreeReader, limit_expansion, malformed_as_damage, stored_opaque
from .numpy_values import array_in, raw_bytes, scalar_in
from .views import Storage, counts, dtype_named, view

_NOTHING: Any = object()
_SPARE_STEPS = 500_000
_DICTS = ("builtins.dict", "collections.OrderedDict", "collections.defaultdict", "collections.Counter")
_LISTS = ("builtins.list", "builtins.set", "builtins.frozenset", "collections.deque")
_BYTES = ("_codecs.encode", "builtins.bytes", "builtins.bytearray")
_MAKERS_OF_ANY_CLASS = ("copyreg._reconstructor", "copyreg.__newobj__", "copyreg.__newobj_ex__")
_PARAMETERS = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")
_OLD_TENSOR = re.compile(r"torch\.(cuda\.)?[A-Z][a-z]+Tensor")
_MANGLING = re.compile(r"___torch_mangle_\d+\.")  # TorchScript numbers each use of a class
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_SPARSE_PARTS = {
    "coo": ("indices", "values", "size"),
    "other": ("compressed_indices", "plain_indices", "values", "size"),
}


class _Whole(dict[Any, Tree]):
    """Its plain values stay even inside an unknown object, as a quantized tensor's scale must."""


class _WithAttributes(_Whole):
    """A tensor or a list, under "data", and the tensors that it has as "attributes"."""


def _placed(key: Any, node: Tree) -> list[tuple[Any, Tree]]:
    """Within a dict, a value keeps its own key, and its attributes go beside it."""
    if isinstance(node, _WithAttributes):
        return [(key, node["data"]), (f"{key}.attributes", node["attributes"])]
    return [(key, node)]


def _plain_key(key: Any) -> Any:
    """NumPy's scalars and protocol 2's bytes are calls."""
    if not isinstance(key, StandIn):
        return key
    return next((plain for plain in (scalar_in(key), raw_bytes(key)) if plain is not None), key)


def _is_kept_as_key(key: Any) -> bool:
    return type(key) is str or (type(key) in (int, bool) and key.bit_length() < 61)


def _key_as_text(key: Any) -> str:
    """As Python would write it, so an enum's member is `Colour(1)`. Empty if that is not plain or not short."""
    kind, parts = "", key if type(key) is tuple else [key]
    if isinstance(key, StandIn) and key.args:
        kind, parts = key.name.rpartition(".")[2], key.args
    is_short = len(parts) < 100 and all(type(part) is not int or part.bit_length() < 200 for part in parts)
    if not is_short or not all(map(structure.is_plain, parts)):
        return ""
    return f"{kind}({', '.join(map(repr, parts))})"[:200] if kind else repr(key)


def _only_tensors(tree: Tree) -> Tree:
    if isinstance(tree, Stored | _Whole):
        return tree
    nodes = {key: _only_tensors(node) for key, node in structure.children(tree) or ()}
    return {key: node for key, node in nodes.items() if node is not _NOTHING} or _NOTHING


class _Walk:
    """A pickle is a graph. An object that several places share is walked for each, so there is a budget of steps."""

    def __init__(self, reader: TreeReader, file: int, pickle_size: int, has_checksum: bool) -> None:
        self._reader, self._file, self._has_checksum = reader, file, has_checksum
        self._steps = _SPARE_STEPS + 4 * pickle_size
        self._above: set[int] = set()
        self._searched: set[int] = set()
        self._deep: dict[int, Any] = {}  # what `_too_deep` has looked at, kept so that no id is used again
        self._outermost: dict[int, Tree] = {}  # what was found in each unknown object that lies in no other
        self._searching = 0  # how many unknown objects we are inside

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise limits.LimitError("its pickle repeats its own parts so often that they would fill the memory")

    def _leave_out(self, kind: str) -> None:
        self._reader.unbuilt[_MANGLING.sub("", kind)] = None

    def _too_deep(self, value: Any) -> Tree:
        """It is left out if no tensor lies below it. Over all calls, each object is looked at once."""
        waiting = [value]
        while waiting:
            each = waiting.pop()
            if isinstance(each, Storage) or name_of(each).endswith(("multiarray._reconstruct", "._frombuffer")):
                return stored_opaque("unreadable", fault=limits.LimitError(f"it is nested about {limits.NESTING} deep"))
            if isinstance(each, StandIn | list | tuple) and id(each) not in self._above and id(each) not in self._deep:
                self._deep[id(each)] = each
                waiting += [each.args, each.state, each.items, each.pairs] if isinstance(each, StandIn) else each
        self._reader.omitted[f"what is nested about {limits.NESTING} deep"] = None
        return _NOTHING

    def node(self, value: Any) -> Tree:
        if structure.is_plain(value):
            self._spend(1 + (len(value) >> 4 if isinstance(value, str | bytes) else 0))
            return value
        self._spend(1)
        if id(value) in self._above:
            if not self._searching:
                self._leave_out("a container that holds itself")
            return _NOTHING
        if len(self._above) >= limits.NESTING - 2:
            return self._too_deep(value)
        self._above.add(id(value))
        tree = self._compound(value)
        self._above.remove(id(value))
        return tree

    def _compound(self, value: Any) -> Tree:
        if isinstance(value, Storage):
            return view(self._reader, value, 0, (value.length,), (1,))
        if isinstance(value, list | tuple):
            return type(value)(self._items(value))
        if not isinstance(value, StandIn):
            return _NOTHING
        if value.args is not None and (known := self._tensor(value, value.args)) is None:
            known = self._builtin(value, value.args)
        return self._unknown(value) if value.args is None or known is None else known

    def _items(self, items: Iterable[Any]) -> list[Tree]:
        return [None if (node := self.node(item)) is _NOTHING else node for item in items]

    def _pairs(self, pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Tree]:
        pairs = [(_plain_key(key), item) for key, item in pairs]
        taken = {key for key, _ in pairs if _is_kept_as_key(key)}
        tree: dict[Any, Tree] = {}
        for place, (key, item) in enumerate(pairs):
            self.node(key if structure.is_plain(key) or type(key) is tuple else None)  # for what its name costs
            if not _is_kept_as_key(key):
                key = _key_as_text(key)
                while not key or key in taken:
                    key += f"#{place}"
                taken.add(key)
            if (node := self.node(item)) is not _NOTHING:
                placed = dict(_placed(key, node))
                tree |= placed if taken.isdisjoint(placed.keys() - {key}) else {key: node}
        return tree

    def _mapping(self, pairs: list[tuple[Any, Any]], attributes: Any) -> Tree:
        """Tensors among its attributes join its items."""
        tree = self._pairs(pairs)
        held = {id(item) for _, item in pairs}
        self._spend(len(fields := fields_of(attributes)))
        for name, item in fields.items():
            if id(item) not in held and (found := self._search(item)) is not _NOTHING:
                tree[f".{name}" if name in tree else name] = found
        return tree

    def _with_attributes(self, node: Tree, attributes: Any) -> Tree:
        """For a tensor or a list, which has no place of its own for the tensors among them."""
        found = _NOTHING if attributes is None else self._search(attributes)
        if found is _NOTHING or node is _NOTHING:
            return node if found is _NOTHING else found
        return _WithAttributes(data=node, attributes=found)

    def _builtin(self, value: StandIn, args: tuple[Any, ...]) -> Tree:
        name, first = value.name, args[0] if args else None
        if name in _DICTS:
            given = first.pairs if isinstance(first, StandIn) else first if isinstance(first, list) else []
            tree = self._mapping([*given, *value.pairs], value.state)
            versions = self.node(fields_of(value.state).get("_metadata"))
            if isinstance(versions, dict) and not structure.refs(versions):
                return KindOfDict(tree, kinds.ORDERED_DICT, versions)
            return KindOfDict(tree, kinds.COUNTER) if name == "collections.Counter" else tree
        if name in _LISTS:
            return self._items([*(first if isinstance(first, list | tuple) else ()), *value.items])
        if name in _BYTES:
            return self.node(raw_bytes(value))
        if name == "torch.Size":
            return counts(value)
        if name.startswith("torch.jit._pickle."):  # lists and dicts with a note of their type
            return self.node(first)
        return None

    def _tensor(self, value: StandIn, args: tuple[Any, ...]) -> Tree:
        name, reader = value.name, self._reader
        if name in _PARAMETERS:
            return self.node(value.state[0] if isinstance(value.state, tuple) else args[0])
        if _OLD_TENSOR.fullmatch(name) and isinstance(value.state, tuple):
            return view(reader, *value.state[:4])
        if name.startswith("numpy."):
            if array := array_in(value, self._file, self._has_checksum):
                self._spend(array.spec.nbytes >> 4)
            elif name.endswith("reconstruct") and value.state and type(value.state[-1]) is not list:
                why = UnimplementedError("it is a NumPy array with fields, a mask or a rare type")
                return stored_opaque("unreadable", fault=why)
            return array
        match name.removeprefix("torch._utils.").removeprefix("torch._tensor."):
            case "_rebuild_tensor" | "_rebuild_tensor_v2":
                return view(reader, *args[:4], flags=self._flags(args[6:]))
            case "_rebuild_tensor_v3":
                return view(reader, *args[:4], dtype=dtype_named(args[6]), flags=self._flags(args[7:]))
            case "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return self._with_attributes(self.node(args[0]), args[3] if len(args) > 3 else None)
            case "_rebuild_from_type" | "_rebuild_from_type_v2":
                return self._subclass(*args)
            case "_rebuild_device_tensor_from_cpu_tensor" | "_rebuild_device_tensor_from_numpy" | "_rebuild_xla_tensor":
                return self.node(args[0])
            case "_rebuild_meta_tensor_no_storage":
                return stored_opaque("meta", counts(args[1]))
            case "_rebuild_qtensor":
                parts = dict(zip(("scale", "zero_point", "axis"), args[4][1:], strict=False))
                return _Whole(values=view(reader, *args[:4]), **self._pairs(parts.items()))
            case "_rebuild_sparse_tensor":
                layout = args[0].args[0] if args[0].args else args[0].name
                names = _SPARSE_PARTS["coo" if layout == "torch.sparse_coo" else "other"]
                return _Whole(self._pairs([("layout", layout), *zip(names, args[1], strict=False)]))
            case "_rebuild_nested_tensor":
                return self._pairs(zip(("buffer", "sizes", "strides", "offsets"), args, strict=True))
        return None

    @staticmethod
    def _flags(rest: tuple[Any, ...]) -> list[str]:
        return [flag for flag in ("conj", "neg") if rest and fields_of(rest[0]).get(flag)]

    def _subclass(self, maker: Any, kind: Any, args: Any, state: Any) -> Tree:
        if name_of(kind) != "torch.Tensor":
            self._leave_out(name_of(kind))
        if name_of(maker).endswith("._rebuild_wrapper_subclass"):  # as a DTensor is: its values are its attributes
            return self._search(state)
        return self._with_attributes(self.node(StandIn(maker.name, args)), state)

    def _search(self, value: Any) -> Tree:
        self._searching += 1
        found = _only_tensors(self.node(value))
        self._searching -= 1
        return found

    def _unknown(self, value: StandIn) -> Tree:
        args = value.args or ()
        is_indirect = value.name in _MAKERS_OF_ANY_CLASS and args
        if not self._searching or value.args is not None:
            self._leave_out(name_of(args[0]) if is_indirect else value.name)
        if value.pairs:  # a dict or a list of a class of its own
            return self._mapping(value.pairs, value.state)
        if value.items:
            return self._with_attributes(self._items(value.items), value.state)
        if self._searching:  # objects point at each other freely, so each is searched only once
            return _NOTHING if id(value) in self._searched else self._inside(value, args[2:] if is_indirect else args)
        if id(value) not in self._outermost:
            self._outermost[id(value)] = self._inside(value, args[2:] if is_indirect else args)
            return self._outermost[id(value)]
        if (found := self._outermost[id(value)]) is _NOTHING:
            return found
        self._spend(sum(len(path) + 1 for path, _ in structure.leaves(found)))
        return structure.put_together(found, copy.copy)

    def _inside(self, value: StandIn, args: tuple[Any, ...]) -> Tree:
        self._searched.add(id(value))
        attributes = args[0] if value.state is None and args else value.state  # torch.fx gives them as an argument
        self._spend(len(attributes.pairs) if isinstance(attributes, StandIn) else 0)
        fields = fields_of(attributes)
        if value.name.startswith("__torch__.") and fields:
            return self._module(fields, {})
        if "_modules" in fields and "_parameters" in fields:
            own = {key: item for table in _MODULE_TABLES for key, item in fields_of(fields.pop(table, None)).items()}
            return self._module(own, fields)
        states = value.state if type(value.state) is tuple else [value.state]  # a class with slots has two
        found = [each for part in (*states, args) if (each := self._search(part)) is not _NOTHING]
        return _NOTHING if not found else found[0] if len(found) == 1 else dict(enumerate(found))

    def _module(self, own: dict[str, Any], others: dict[str, Any]) -> Tree:
        """Flat, under the names that its `state_dict` would give."""
        flat = _Whole()
        self._searched.update(map(id, own.values()))  # so that a part which points at its sibling does not repeat it
        for key, item in (*own.items(), *others.items()):
            if key == "_flat_weights":  # a recurrent layer's parameters, once more
                continue
            if key in own:
                self._searched.discard(id(item))
            if (found := self._search(item)) is not _NOTHING:
                for path, leaf in structure.leaves(dict(_placed(key, found))):
                    name = ".".join(map(str, path))
                    self._spend(1 + (len(name) >> 4))
                    flat.setdefault(name, leaf)
        return flat or _NOTHING


def tree_of(reader: TreeReader, file: int, pickled: Any, pickle_size: int, has_checksum: bool = False) -> Tree:
    with malformed_as_damage("a value in its pickle"):
        tree = _Walk(reader, file, pickle_size, has_checksum).node(pickled)
    tree = {} if tree is _NOTHING else tree
    limit_expansion([leaf for _, leaf in structure.leaves(tree) if isinstance(leaf, Stored)], reader.file(file).size)
    return tree
