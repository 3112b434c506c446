"""Turns a pickle's stand-ins into a tree of plain values and tensors. Start with `tree_of`, at the end."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable
from typing import Any

from filesystems.errors import UnimplementedError

from ....core import kinds, limits, structure
from ....core.dtypes import BY_NAME
from ....core.structure import Tree, Typed
from ...shared.region import Region
from ...shared.trees import KindOfDict, Stored, TreeReader, limit_expansion, malformed_as_damage, stored_opaque
from ..pickles import DICTS, StandIn, Unpickling, fields_of, name_of
from . import keys, streams
from .numpy_values import array_in, bytes_in, is_array, objects_in, raw_bytes
from .views import Storage, count, counts, dtype_named, view

_NOTHING: Any = object()
_SPARE_STEPS = 500_000
_DEEPEST_KEY = 10
# About how much memory each takes in an open checkpoint, with the copies that are made of its tree.
_VALUE_BYTES, _CONTAINER_BYTES, _TENSOR_BYTES, _CHARACTER_BYTES = 64, 700, 2000, 8
_STORAGE_FROM_BYTES = "torch.storage._load_from_bytes"
_JAX_ARRAYS = ("jax._src.array._reconstruct_array", "jax._src.device_array.reconstruct_device_array")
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
    """A dict that is kept whole.

    Its plain values stay even inside an unknown object, as a quantized tensor's scale must.
    """


class _WithAttributes(_Whole):
    """A tensor or a list, under "data", and the tensors that it has as "attributes"."""


def _placed(key: Any, node: Tree) -> list[tuple[Any, Tree]]:
    """Within a dict, a value keeps its own key, and its attributes go beside it."""
    if isinstance(node, _WithAttributes):
        return [(key, node["data"]), (f"{key}.attributes", node["attributes"])]
    return [(key, node)]


def _length_of(value: Any) -> int:
    """Of text or bytes, also as the argument of a call; of a number's digits, about; and 0 for anything else."""
    if isinstance(value, StandIn):
        return sum(len(each) for each in (value.args or ())[:2] if isinstance(each, str | bytes))
    if type(value) is int:
        return value.bit_length() // 3
    return len(value) if isinstance(value, str | bytes) else 0


def _only_tensors(tree: Tree) -> Tree:
    tree = structure.bare(tree)
    if isinstance(tree, Stored | _Whole):
        return tree
    nodes = {key: _only_tensors(node) for key, node in structure.children(tree) or ()}
    return {key: node for key, node in nodes.items() if node is not _NOTHING} or _NOTHING


class _Walk:
    """Walks a pickle, and builds its tree.

    A pickle is a graph. An object that several places share is walked for each, so there is a budget of steps.
    """

    def __init__(
        self, reader: TreeReader, file: int, unpickling: Unpickling, pickle_size: int, has_checksum: bool
    ) -> None:
        self._unpickling = unpickling
        self._reader, self._file, self._has_checksum = reader, file, has_checksum
        self._steps = _SPARE_STEPS + 4 * pickle_size
        self._above: set[int] = set()
        self._keys_above: list[Any] = []
        self._searched: set[int] = set()
        self._deep: dict[int, Any] = {}  # what `_too_deep` has looked at, kept so that no id is used again
        self._outermost: dict[int, Tree] = {}  # what was found in each unknown object that lies in no other
        self._searching = 0  # how many unknown objects we are inside
        self._embedded: dict[StandIn, Storage | None] = {}
        self._passed_over: list[structure.Ref] = []

    def _spend(self, steps: int, nbytes: int) -> None:
        self._unpickling.spend(nbytes)
        self._steps -= steps
        if self._steps < 0:
            raise limits.LimitError("its pickle repeats its own parts so often that they would fill the memory")

    def _leave_out(self, kind: str) -> None:
        self._reader.unbuilt[_MANGLING.sub("", kind)] = None
        outer, inner, *_ = *self._keys_above[:2], None, None
        if isinstance(outer, str) and not self._searching:
            self._reader.incomplete.setdefault(outer, {})[inner if isinstance(inner, str) else None] = None

    def _too_deep(self, value: Any) -> Tree:
        """It is left out if no tensor lies below it. Over all calls, each object is looked at once."""
        waiting = [value]
        while waiting:
            each = waiting.pop()
            if isinstance(each, Storage) or is_array(each):
                return stored_opaque("unreadable", fault=limits.LimitError(f"it is nested about {limits.NESTING} deep"))
            if isinstance(each, StandIn | list | tuple) and id(each) not in self._above and id(each) not in self._deep:
                self._deep[id(each)] = each
                waiting += [each.args, each.state, each.items, each.pairs] if isinstance(each, StandIn) else each
        self._reader.omitted[f"what is nested about {limits.NESTING} deep"] = None
        return _NOTHING

    def node(self, value: Any) -> Tree:
        """Gives the tree for one value, or `_NOTHING` if it is left out."""
        if isinstance(value, Region):
            value = raw_bytes(value)
        if structure.is_plain(value):
            length = _length_of(value)
            self._spend(1 + (length >> 4), _VALUE_BYTES + (0 if type(value) is str else 3 * length))
            return value
        self._spend(1, _VALUE_BYTES)
        if id(value) in self._above:
            if not self._searching:
                self._leave_out("a container that holds itself")
            return _NOTHING
        if len(self._above) >= limits.NESTING - 2:
            return self._too_deep(value)
        self._above.add(id(value))
        tree = self._compound(value)
        self._above.remove(id(value))
        if tree is not _NOTHING:
            self._spend(0, _TENSOR_BYTES if isinstance(tree, Stored) else _CONTAINER_BYTES)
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

    def _key(self, key: Any) -> Any:
        """A key of a dict or a member of a set, as a plain value if it stands for one."""
        waiting, depth = [key], 0
        while waiting:  # a tuple may repeat its parts, so what its name would cost is paid before it is looked into
            if (depth := depth + 1) > _DEEPEST_KEY:
                self.node(key)
                return StandIn("a deep tuple")
            for part in waiting:
                self._spend(1, _VALUE_BYTES + _CHARACTER_BYTES * _length_of(part))
            self._spend(sum(len(part) for part in waiting if type(part) is tuple), 0)
            waiting = [each for part in waiting if type(part) is tuple for each in part]
        return keys.plain(key)

    def _pairs(self, pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Tree]:
        pairs = [(self._key(key), item) for key, item in pairs]
        kept = [key for key, _ in pairs if keys.is_kept(key)]
        keys.require_spread(kept)
        taken = set(kept)
        tree: dict[Any, Tree] = {}
        for place, (key, item) in enumerate(pairs):
            if not keys.is_kept(key):
                if not self._searching:
                    self._leave_out(f"{name_of(key) or type(key).__name__} as a key, which became text")
                key = keys.as_text(key)
                while not key or key in taken:
                    key += f"#{place}"
                taken.add(key)
            self._keys_above.append(key)
            node = self.node(item)
            self._keys_above.pop()
            if node is not _NOTHING:
                placed = dict(_placed(key, node))
                tree |= placed if taken.isdisjoint(placed.keys() - {key}) else {key: node}
        return tree

    def _mapping(self, pairs: list[tuple[Any, Any]], attributes: Any) -> Tree:
        """Tensors among its attributes join its items."""
        tree = self._pairs(pairs)
        held = {id(item) for _, item in pairs}
        fields = fields_of(attributes)
        self._spend(len(fields), 0)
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

    def _typed(self, kind: str, content: Tree, notes: Tree = None) -> Tree:
        """Each is noted with its whole path."""
        self._spend(0, _CONTAINER_BYTES + _VALUE_BYTES * len(self._above))
        return KindOfDict(content, kind, notes) if isinstance(content, dict) else Typed(kind, content, notes)

    def _dict(self, value: StandIn) -> Tree:
        tree = self._mapping(value.all_pairs(), value.state)
        if value.name == "collections.Counter":
            return self._typed(kinds.COUNTER, tree)
        versions = self.node(fields_of(value.state).get("_metadata"))
        if isinstance(versions, dict) and not structure.refs(versions):
            return self._typed(kinds.ORDERED_DICT, tree, versions)
        return self._typed(kinds.ORDERED_DICT, tree) if value.name == "collections.OrderedDict" else tree

    def _set(self, kind: str, members: list[Any]) -> Tree:
        members = list(map(self._key, members))
        keys.require_spread(filter(keys.is_kept, members))
        return self._typed(kind, [node for member in members if (node := self.node(member)) is not _NOTHING])

    def _builtin(self, value: StandIn, args: tuple[Any, ...]) -> Tree:
        """Gives the tree for a call that makes a standard container or value; None for any other call."""
        name, first = value.name, args[0] if args else None
        if name in DICTS:
            return self._dict(value)
        given = first if isinstance(first, list | tuple) else ()
        match name:
            case "builtins.list":
                return self._items([*given, *value.items])
            case "builtins.set" | "builtins.frozenset":
                return self._set(name.removeprefix("builtins."), [*given, *value.items])
            case "collections.deque":
                longest = count(args[1]) if len(args) > 1 and args[1] is not None else None
                return self._typed("deque", self._items([*given, *value.items]), longest)
            case "_codecs.encode" | "builtins.bytes":
                return self.node(raw_bytes(value))
            case "builtins.bytearray":
                return self._typed("bytearray", self.node(raw_bytes(value)))
            case "builtins.complex" if all(type(part) is float for part in args):
                return self._typed("complex", repr(complex(*args)))
            case "builtins.range" | "builtins.xrange" if all(type(part) is int for part in args):
                return self._typed("range", self.node(args))
            case "torch.Size":
                return self.node(counts(value))
        if name.startswith("torch.jit._pickle."):  # lists and dicts with a note of their type
            return self.node(first)
        return None

    def _numpy(self, value: StandIn) -> Tree:
        """An array of objects gives nested lists, and so one of no axes gives its object."""
        if objects := objects_in(value):
            shape, items = objects
            for size in reversed(shape[1:]) if items else ():
                self._spend(len(items), _VALUE_BYTES * len(items))
                items = [items[start : start + size] for start in range(0, len(items), size)]
            return self.node(items if shape else items[0])
        if array := array_in(value, self._file, self._has_checksum):
            in_memory = array.spec.nbytes if array.pieces[0].decoder else 0
            self._spend(array.spec.nbytes >> 4, in_memory)
        elif is_array(value):
            why = UnimplementedError("it is a NumPy array with fields, a mask or a rare type")
            array = stored_opaque("unreadable", fault=why)
        if array:
            array.source = value
        return array

    def _storage(self, value: Any) -> Any:
        """The Storage that `value` is or makes; otherwise `value`."""
        if name_of(value) != _STORAGE_FROM_BYTES or not value.args:
            return value
        if value not in self._embedded:
            data = bytes_in(value.args[0])
            self._spend(0, len(data) if isinstance(data, bytes) else 0)
            self._embedded[value] = streams.storage_in(self._unpickling, self._file, data)
        return self._embedded[value] or value

    def _view(self, args: tuple[Any, ...], **options: Any) -> Stored:
        return view(self._reader, self._storage(args[0]), *args[1:4], **options)

    def _old_view(self, args: tuple[Any, ...]) -> Stored:
        """Before 0.4 torch had no scalars, and a tensor of no axes was an empty one."""
        storage = self._storage(args[0])
        if not counts(args[2]) and (storage is None or not storage.length):
            return view(self._reader, storage or Storage(BY_NAME["float32"], 0), 0, (0,), (1,))
        return self._view(args)

    def _old_parameter(self, args: tuple[Any, ...], state: Any) -> Tree:
        """Its values are its argument, and its state has three flags. At first the state began with the values."""
        if type(state) is tuple and len(state) == 5:
            self._pass_over(state[1])  # its gradient, which torch drops too
            return self.node(state[0])
        return self._with_attributes(self.node(args[0]), state)

    def _pass_over(self, value: Any) -> None:
        """For tensors that torch does not take from the file either."""
        self._passed_over += structure.refs(self._search(value))

    def _tensor(self, value: StandIn, args: tuple[Any, ...]) -> Tree:
        """Gives the tree for a call that makes a tensor or an array; None for any other call."""
        name = value.name
        if name in _PARAMETERS:
            return self._old_parameter(args, value.state)
        if _OLD_TENSOR.fullmatch(name):
            if isinstance(value.state, tuple):
                return self._old_view(value.state)
            return stored_opaque("unreadable", fault=UnimplementedError("torch 0.1 pickled it as lists of numbers"))
        if name.startswith("numpy."):
            return self._numpy(value)
        if name in _JAX_ARRAYS:  # whose arguments are the parts of a NumPy array's pickle
            inner = StandIn(name_of(args[0]), args[1])
            inner.state = args[2]
            return self.node(inner)
        storage = self._storage(value)
        if isinstance(storage, Storage):
            return self.node(storage)
        match name.removeprefix("torch._utils.").removeprefix("torch._tensor."):
            case "_rebuild_tensor":
                return self._old_view(args)
            case "_rebuild_tensor_v2":
                return self._view(args, flags=self._flags(args[6:]))
            case "_rebuild_tensor_v3":
                return self._view(args, dtype=dtype_named(args[6]), flags=self._flags(args[7:]))
            case "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return self._with_attributes(self.node(args[0]), args[3] if len(args) > 3 else None)
            case "_rebuild_from_type" | "_rebuild_from_type_v2":
                return self._subclass(*args)
            case "_rebuild_device_tensor_from_cpu_tensor" | "_rebuild_device_tensor_from_numpy" | "_rebuild_xla_tensor":
                return self.node(args[0])
            case "_rebuild_meta_tensor_no_storage":
                return stored_opaque("meta", counts(args[1]))
            case "torch._export.serde.serialize._reconstruct_fake_tensor":
                return stored_opaque("meta")
            case "_rebuild_qtensor":
                parts = dict(zip(("scale", "zero_point", "axis"), args[4][1:], strict=False))
                return _Whole(values=self._view(args), **self._pairs(parts.items()))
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
        """Gives only the tensors within a value, or `_NOTHING` if it has none."""
        self._searching += 1
        found = _only_tensors(self.node(value))
        self._searching -= 1
        return found

    def _unknown(self, value: StandIn) -> Tree:
        """Notes that an object of an unknown class is left out, and gives its items or the tensors within it."""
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
        for path, _ in structure.leaves(found):
            self._spend(len(path) + 1, _TENSOR_BYTES + _CONTAINER_BYTES * len(path))
        return structure.put_together(found, copy.copy)

    def _inside(self, value: StandIn, args: tuple[Any, ...]) -> Tree:
        self._searched.add(id(value))
        attributes = args[0] if value.state is None and args else value.state  # torch.fx gives them as an argument
        self._spend(len(attributes.all_pairs()) if isinstance(attributes, StandIn) else 0, 0)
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
        """Gives a module's tensors flat, under the names that its `state_dict` would give."""
        flat = _Whole()
        self._searched.update(map(id, own.values()))  # so that a part which points at its sibling does not repeat it
        for key, item in (*own.items(), *others.items()):
            if key == "_flat_weights":  # a recurrent layer's parameters, once more
                self._pass_over(item)
                continue
            if key in own:
                self._searched.discard(id(item))
            if (found := self._search(item)) is not _NOTHING:
                for path, leaf in structure.leaves(dict(_placed(key, found))):
                    length = sum(len(str(key)) for key in path)
                    self._spend(1 + (length >> 4), _VALUE_BYTES + _CHARACTER_BYTES * length)
                    flat.setdefault(".".join(map(str, path)), leaf)
        return flat or _NOTHING

    def unaccounted(self, tree: Tree) -> list[Any]:
        """The storages and arrays that the pickle has made, and that no tensor in `tree` comes from."""
        tensors: list[Any] = [*structure.refs(tree), *self._passed_over]
        used = {tensor.source for tensor in tensors}
        made = self._unpickling.made
        missed: dict[Any, None] = {}
        while made:  # which grows, when a storage turns out to lie within a call
            each = self._storage(made.pop())
            if isinstance(each, Storage):
                each = each.base or each
            if (each.length if isinstance(each, Storage) else is_array(each)) and each not in used:
                missed[each] = None
        return list(reversed(missed))


def _with_unaccounted(tree: Tree, missed: list[Any]) -> Tree:
    """Lists each as a tensor that cannot be read, so that neither a load nor `verify` passes over it."""
    why = UnimplementedError(
        "the pickle holds these values in a way that tensorenv does not know: if you trust the file, "
        "load it with its own library, and save a plain dict of its tensors"
    )
    tree = tree if isinstance(tree, dict) else {"data": tree}
    key = "unaccounted"
    while key in tree:
        key += "_"
    tree[key] = [stored_opaque("unreadable", nbytes=getattr(each, "nbytes", 0), fault=why) for each in missed]
    return tree


def tree_of(
    reader: TreeReader, file: int, unpickling: Unpickling, pickled: Any, pickle_size: int, has_checksum: bool = False
) -> Tree:
    """Gives the tree for `pickled`, which must be all that `unpickling` has loaded since the last call.

    A storage or an array that has no place in the tree is listed as unreadable, so that none is lost silently.
    """
    with malformed_as_damage("a value in its pickle"):
        walk = _Walk(reader, file, unpickling, pickle_size, has_checksum)
        tree = walk.node(pickled)
        tree = {} if tree is _NOTHING else tree
        if missed := walk.unaccounted(tree):
            unpickling.spend(_TENSOR_BYTES * len(missed))
            tree = _with_unaccounted(tree, missed)
    tensors = []
    for path, leaf in structure.leaves(tree):
        if isinstance(leaf, Stored):
            unpickling.spend(_CHARACTER_BYTES * sum(len(str(key)) + 1 for key in path))
            leaf.source = None  # or it would keep the pickle's objects in memory
            tensors.append(leaf)
    limit_expansion(tensors, reader.file(file).size)
    return tree
