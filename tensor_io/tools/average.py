"""Implements `average`: it checks that the sources are alike, and converts the last with the mean for its floats."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, Unpack

import numpy as np

from filesystems.errors import InvalidArgumentError
from filesystems.internal import (
    Closing,
    Location,
    PathArg,
    Spool,
    described,
    is_path,
    locate_expanded,
    reporting,
    rereading,
)

from ..core import casting, quantized
from ..core.dtypes import Array, DType
from ..core.names import last_words, parent_of
from ..core.notices import some
from ..core.tensors import Tensor
from ..formats.bundle.object_graph import GRAPH_NAME
from ..formats.shared.other_members import Role
from ..formats.shared.reader import Reader
from ..read import assembly, streaming, values, views
from ..read.catalog import Catalog, Names, listed
from ..storage.resolve import on_one_commit
from ..write.options import ConversionKeywords, SaveOptions
from ..write.plan import plan_for
from . import in_place, row_labels
from .changes import Change, quantized_in
from .convert import Conversion, ConvertReport, new_metadata, require_whole, selected
from .models.averages import require_alike_folders

_SOURCES_AT_ONCE = 32  # the sum of any before them waits in a temporary file
_FEW_FILES = 2  # a source with more keeps none open between its reads
_INDEX_WORDS = frozenset({"indices", "indptr", "row", "col", "coords", "offsets", "sizes", "strides"})

_Runs: TypeAlias = Callable[[str], Iterator[Array]]  # gives a tensor's values, with a complex one as two real ones


def _sum_type(dtype: DType) -> np.dtype[Any]:
    return np.dtype(np.longdouble if dtype.name in ("float64", "complex128") else np.float64)


def _weighted(run: Array, weight: Any) -> Array:
    """Multiplies values by a weight, in the weight's type.

    An Inf keeps its sign, or a negative weight would make NaN of a mask that all share.
    """
    product: Array = np.multiply(run, weight, dtype=weight.dtype)
    return np.where(np.isinf(run), run, product) if weight < 0 else product


def _close_shards(reader: Reader) -> None:
    """Closes a reader's shards if it has many, to spare file descriptors.

    They open again when they are needed. An object store's files hold nothing open.
    """
    if len(reader.data_files) > _FEW_FILES and not reader.location.backend.reads_by_version:
        reader.forget(range(len(reader.data_files)))


def _runs_of(catalog: Catalog, names: Iterable[str]) -> _Runs:
    reader, keys = catalog.reader, list(map(catalog.key, names))
    assembly.require_readable(reader, [(key, None) for key in keys])
    _close_shards(reader)
    streams = streaming.Streams(reader, keys)

    def runs(name: str) -> Iterator[Array]:
        for run in values.runs(streams.chunks(catalog.key(name)), catalog.spec(name).dtype):
            _close_shards(reader)
            yield run.view(run.real.dtype)  # a complex product would spread an Inf in one part to the other
        _close_shards(reader)

    return runs


class _Mean(Change, Closing):
    """The weighted mean of the tensors in `types`, over the sources that are added to it."""

    def __init__(self, types: dict[str, DType], weights: Sequence[float], target: Location) -> None:
        self._types, self._weights, self._target = types, weights, target
        self._terms: list[tuple[float, _Runs]] = []
        self._spool = Spool()

    def add(self, catalog: Catalog, weight: float) -> None:
        """Adds a source to the mean. It must stay open until the next `set_aside`, or the end."""
        if weight:  # or a NaN that is given no weight would spread
            self._terms.append((weight, _runs_of(catalog, self._types)))

    def _sums(self, name: str) -> Iterator[Array]:
        real = _sum_type(self._types[name])
        weights = np.array([weight for weight, _ in self._terms], real)
        for first, *others in values.in_step(*(runs(name) for _, runs in self._terms)):
            with np.errstate(all="ignore"):
                total = _weighted(first, weights[0])
                for run, weight in zip(others, weights[1:], strict=True):
                    total += _weighted(run, weight)
            yield total

    def pass_over(self, names: Container[str]) -> None:
        """Leaves these tensors out of the mean, so that they keep the last source's values."""
        self._types = {name: dtype for name, dtype in self._types.items() if name not in names}

    def set_aside(self) -> None:
        """Adds up the sources so far in a temporary file, so that they can be closed."""
        if not self._terms:
            return
        spool, spans = Spool(), dict[str, list[range]]()

        def runs(name: str) -> Iterator[Array]:
            real = _sum_type(self._types[name])
            return (np.frombuffer(spool.read(span.start, span.stop), real) for span in spans.get(name, ()))

        earlier, self._spool = self._spool, spool
        try:
            for name in self._types:
                for total in self._sums(name):
                    with reporting("keep a sum in", "the temporary directory ($TMPDIR)"):
                        spans.setdefault(name, []).append(spool.add(total.view(np.uint8).data))
        finally:
            earlier.clear()
        self._terms = [(1.0, runs)]

    def apply(self, name: str, tensor: Tensor) -> Tensor:
        return tensor._replace(data=functools.partial(self._chunks, name)) if name in self._types else tensor

    def _chunks(self, name: str) -> Iterator[Array]:
        dtype = self._types[name]
        real = dtype.numpy if dtype.from_ml_dtypes else np.empty(0, dtype.storage).real.dtype
        divisor = np.array(self._weights, _sum_type(dtype)).sum()
        for total in self._sums(name):
            with np.errstate(all="ignore"):
                total /= divisor
                mean = total.astype(real)
            if min(self._weights) < 0 and casting.overflows(total, mean, dtype):
                cause = f"with these weights, tensor {name!r} has values outside the range of {dtype}"
                error = InvalidArgumentError(f"{cause}: convert the sources to a wider type first")
                raise described(error, "average into", self._target)
            yield mean.view(dtype.storage)

    def close(self) -> None:
        self._spool.clear()


def _inexact_types(last: Catalog, names: list[str]) -> dict[str, DType]:
    types = {name: last.spec(name).dtype for name in names if values.is_inexact(last.spec(name).dtype)}
    for name, dtype in types.items():
        dtype.require_in_numpy(name)
    return types


def _whole_scalars(catalog: Catalog, largest: Mapping[str, float]) -> dict[str, float]:
    """Keeps those float scalars that are whole numbers in this source too, each with its largest value so far."""
    streams = streaming.Streams(catalog.reader, map(catalog.key, largest))
    found = {}
    for name in largest:
        [value] = streams.chunks(catalog.key(name))
        if (number := casting.whole_number(value, catalog.spec(name).dtype)) is not None:
            found[name] = max(number, largest[name])
        _close_shards(catalog.reader)
    return found


def _sparse_indices(names: list[str], averaged: Iterable[str]) -> list[str]:
    """Gives the tensors that say where the averaged values of a sparse or nested tensor belong."""
    parents = {parent_of(name) for name in averaged if last_words(name) in (["values"], ["data"], ["buffer"])}
    beside = (name for name in names if parent_of(name) in parents)
    return [name for name in beside if not _INDEX_WORDS.isdisjoint(last_words(name))]


def _table_keys(names: list[str], averaged: Iterable[str]) -> list[str]:
    """Gives the keys of the hash tables whose values are averaged.

    TensorFlow stores a mutable hash table as `table-keys` and `table-values`, in no fixed order.
    """
    keys = {name.removesuffix("-values") + "-keys" for name in averaged if name.endswith("-values")}
    return [name for name in names if name in keys]


def _must_agree(last: Catalog, names: list[str], averaged: Iterable[str]) -> dict[str, str]:
    """The tensors that give floats their meaning, so that a mean is wrong if they differ. Each has its refusal."""
    codes = quantized.suspected_codes({name: last.spec(name) for name in names})
    of_codes = "may be quantized weights, whose codes have no mean: average them before they are quantized"
    of_indices = "says where the values of a sparse or nested tensor belong: average its dense form"
    of_keys = "says which key each value of a hash table belongs to: average tables with the same keys in one order"
    keys = _table_keys(names, averaged)
    indices = _sparse_indices([name for name in names if last.spec(name).dtype.name.startswith("int")], averaged)
    return dict.fromkeys(codes, of_codes) | dict.fromkeys(indices, of_indices) | dict.fromkeys(keys, of_keys)


def _require_agreement(catalog: Catalog, last: Catalog, refusals: Mapping[str, str]) -> None:
    theirs, taken = _runs_of(catalog, refusals), _runs_of(last, refusals)
    for name, refusal in refusals.items():
        may_have_nan = values.is_inexact(last.spec(name).dtype)
        if not all(np.array_equal(a, b, may_have_nan) for a, b in values.in_step(theirs(name), taken(name))):
            cause = f"{name!r} differs between {catalog.path} and {last.path}, and {refusal}"
            raise InvalidArgumentError(f"{cause}, or select the others with names")


def _require_same_assets(catalog: Catalog, last: Catalog) -> None:
    """Refuses sources whose zips differ in an asset that both have. A converted copy has none."""
    theirs, taken = catalog.reader, last.reader
    for name in sorted(set(theirs.members_in(Role.ASSET)).intersection(taken.members_in(Role.ASSET))):
        if theirs.member_digests(name) != taken.member_digests(name):
            cause = f"{name!r} differs between {catalog.path} and {last.path}, so their weights may mean other things"
            raise InvalidArgumentError(f"{cause}: if that file does not matter, convert the sources first")


def _require_averageable(catalog: Catalog, names: Names, chosen: list[str]) -> None:
    if names is None:
        require_whole(catalog.reader, ", or select this shard's tensors with names")
    members = quantized_in(catalog)
    if found := [name for name in chosen if name in members]:
        cause = f"{some(found, 3)} in {catalog.path} are quantized weights, whose codes and scales have no mean"
        raise InvalidArgumentError(f"{cause}: average them before they are quantized, or select the others with names")


def _lacking_in(last: Catalog, catalog: Catalog) -> list[str]:
    """A source's plain values and side files for which the result, which has the last's, has no new version."""
    own, taken = ([*each.plain_values(), *each.files] for each in (catalog, last))
    return sorted(set(own).difference(taken))


def _checked_weights(weights: Iterable[float] | None, count: int) -> list[float]:
    """Checks the caller's weights, and gives one for each source, scaled by a common power of two."""
    if isinstance(weights, str | Mapping):
        raise InvalidArgumentError(f"weights must be a list of numbers, not {weights!r}")
    try:
        numbers = [1.0] * count if weights is None else [float(weight) for weight in weights]
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"weights must be a list of numbers: {error}") from error
    if len(numbers) != count:
        raise InvalidArgumentError(f"there are {len(numbers)} weights for {count} sources")
    if not (all(map(math.isfinite, numbers)) and sum(numbers) > 0):
        raise InvalidArgumentError(f"weights must be finite, and add up to more than 0; these are {numbers}")
    _, power = math.frexp(max(map(abs, numbers)) * count)
    return [math.ldexp(number, -power) for number in numbers]  # which rounds nothing, and keeps the sums in range


def _mismatches(catalog: Catalog, last: Catalog, names: Names) -> Iterator[str]:
    theirs, wanted = (dict.fromkeys(each.select(names, last.keys)) for each in (catalog, last))
    for name in wanted | theirs:
        if name == GRAPH_NAME:
            continue
        if name not in catalog.keys:
            yield f"{catalog.path} lacks {name!r}"
        elif name not in last.keys:
            yield f"{catalog.path} also has {name!r}"
        else:
            one, other = (f"{spec.dtype.plain} {list(spec.shape)}" for spec in (catalog.spec(name), last.spec(name)))
            if one != other:
                yield f"{catalog.path} has {name!r} as {one}, not {other}"
    yield from row_labels.differences(catalog, last, {last.keys[name] for name in wanted if name in last.keys})


def average(
    sources: Iterable[PathArg],
    target: PathArg,
    weights: Iterable[float] | None = None,
    *,
    names: Names = None,
    subtree: str | None = None,
    metadata: Mapping[Any, Any] | None = None,
    **save_options: Unpack[ConversionKeywords],
) -> ConvertReport:
    """Streams the mean of checkpoints' float tensors into a new one. All else comes from the last source.

    So do counts that are stored as floats, such as Adam's step. It refuses quantized weights, and sources that
    differ in a sparse tensor's indices, in a hash table's keys, in a zip's assets, in the order of an optimizer's
    parameters or in what may be codes.

    Args:
        weights: one for each source. They are divided by their sum.
        save_options: with `names`, `subtree` and `metadata`, as for `convert`.
    """
    with reporting("average into", locate_expanded(target)):
        options = SaveOptions.from_keywords(save_options, ConversionKeywords)
        if is_path(sources) or not isinstance(sources, Iterable) or not (paths := list(sources)):
            raise InvalidArgumentError(f"sources must be a list of one or more paths, not {sources!r}")
        shares, names, extras = _checked_weights(weights, len(paths)), listed(names), new_metadata(metadata)
        plan = plan_for(target, options)

    def attempt() -> ConvertReport:
        with contextlib.ExitStack() as opened, contextlib.ExitStack() as group:
            *earlier, final = on_one_commit(paths)
            whole = opened.enter_context(Catalog(final))
            last = views.below(whole, subtree)
            chosen = selected(last, names)
            with reporting("average into", plan.location):
                _require_averageable(last, names, chosen)
                types = _inexact_types(last, chosen)
                must_agree = _must_agree(last, chosen, types)
                scalars = [name for name in types if casting.may_be_count(*last.spec(name)[:2])]
                largest = _whole_scalars(last, dict.fromkeys(scalars, 0.0))
                mean = opened.enter_context(_Mean(types, shares, plan.location))
                replaced = whole if in_place.replaces(plan, whole.reader) else None
            differences: list[str] = []
            for number, path in enumerate(earlier):
                if number and number % _SOURCES_AT_ONCE == 0:
                    if not differences:
                        mean.set_aside()
                    group.close()
                source = group.enter_context(Catalog(path))
                catalog = views.below(source, subtree)
                with reporting("average into", plan.location):
                    differences += _mismatches(catalog, last, names)
                    _require_averageable(catalog, names, chosen)
                    if not replaced and in_place.replaces(plan, source.reader):
                        replaced = source
                        lost_metadata = [] if extras else sorted(map(str, source.metadata().keys() - last.metadata()))
                        in_place.require_none(_lacking_in(last, catalog) + lost_metadata, "give another target")
                    if not differences and shares[number]:
                        _require_same_assets(catalog, last)
                        require_alike_folders(catalog, last, is_selection=names is not None or subtree is not None)
                        _require_agreement(catalog, last, must_agree)
                        largest = _whole_scalars(catalog, largest)
                if not differences:
                    mean.add(catalog, shares[number])
                _close_shards(source.reader)
            if differences:
                cause = "\n  ".join([f"the sources differ from the last, {last.path}:", *differences])
                raise described(InvalidArgumentError(cause), "average into", plan.location)
            mean.pass_over({name for name in largest if casting.is_count(last.key(name), types[name], largest[name])})
            mean.add(last, shares[-1])
            conversion = Conversion(whole, subtree, plan, {name: name for name in chosen})
            if replaced:
                conversion.replace(replaced, names)
            return conversion.write(conversion.tensors([mean]), extras)

    return rereading(attempt)
