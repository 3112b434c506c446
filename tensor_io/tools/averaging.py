"""`average`."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from filesystems.errors import InvalidArgumentError
from filesystems.internal import PathArg, is_path, locate, reporting, require_options

from ..core.dtypes import Array, DType
from ..core.notices import some, warn
from ..core.rereading import rereading
from ..core.tensors import Tensor
from ..formats.object_graph import GRAPH_NAME
from ..read import assembly, narrowing, streaming, values
from ..read.catalog import Catalog, Names, listed
from ..write.plan import PLAN_OPTIONS, plan_for
from .changes import Change
from .converting import ConvertReport, new_metadata, write_converted


class _Mean(Change):
    def __init__(self, catalogs: Sequence[Catalog], weights: Sequence[float], names: list[str]) -> None:
        self._names = {name for name in names if values.is_inexact(catalogs[-1].spec(name).dtype)}
        self._weights = [weight for weight in weights if weight]  # or a NaN that is given no weight would spread
        self._sources = []
        self._overflowed: dict[str, None] = {}
        for catalog, weight in zip(catalogs, weights, strict=True):
            if weight:
                keys = [catalog.key(name) for name in names if name in self._names]
                assembly.require_readable(catalog.reader, [(key, None) for key in keys])
                self._sources.append((catalog, streaming.Streams(catalog.reader, keys)))

    def apply(self, name: str, tensor: Tensor) -> Tensor:
        if name not in self._names:
            return tensor
        tensor.dtype.require_in_numpy(name)
        return tensor._replace(data=functools.partial(self._chunks, name, tensor.dtype))

    def _chunks(self, name: str, dtype: DType) -> Iterator[Array]:
        is_double = dtype.name in ("float64", "complex128")
        real = np.dtype(np.longdouble if is_double else np.float64)
        weights = np.array(self._weights, real)
        sources = [values.runs(streams.chunks(catalog.key(name)), dtype) for catalog, streams in self._sources]
        for runs in values.in_step(*sources):
            # A complex product would spread an Inf in one part to the other.
            first, *others = (run.view(run.real.dtype) for run in runs)
            with np.errstate(all="ignore"):
                total = np.multiply(first, weights[0], dtype=real)
                for run, weight in zip(others, weights[1:], strict=True):
                    total += np.multiply(run, weight, dtype=real)
                total /= weights.sum()
                mean = total.astype(dtype.numpy if dtype.from_ml_dtypes else first.dtype)
                if min(self._weights) < 0 and (np.isfinite(total) & ~np.isfinite(mean)).any():
                    self._overflowed[name] = None
            yield mean.view(dtype.storage)

    def finish(self, path: str) -> list[str]:
        if overflowed := list(self._overflowed):
            warn(f"{path}: with these weights, values of {some(overflowed)} are too large, and became Inf or NaN")
        return overflowed


def _checked_weights(weights: Iterable[float] | None, count: int) -> list[float]:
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


def average(
    sources: Iterable[PathArg],
    target: PathArg,
    weights: Iterable[float] | None = None,
    *,
    names: Names = None,
    subtree: str | None = None,
    metadata: Mapping[Any, Any] | None = None,
    **save_options: Any,
) -> ConvertReport:
    """Streams the mean of checkpoints' float tensors into a new one. All else comes from the last source.

    Args:
        weights: one for each source. They are divided by their sum.
        save_options: with `names`, `subtree` and `metadata`, as for `convert`.
    """
    with reporting("average into", locate(target)):
        require_options(save_options, ("format", *PLAN_OPTIONS))
        if is_path(sources) or not isinstance(sources, Iterable) or not (paths := list(sources)):
            raise InvalidArgumentError(f"sources must be a list of one or more paths, not {sources!r}")
        shares, names, extras = _checked_weights(weights, len(paths)), listed(names), new_metadata(metadata)
        plan = plan_for(target, **save_options)

    def attempt() -> ConvertReport:
        with contextlib.ExitStack() as opened:
            catalogs = [narrowing.below(opened.enter_context(Catalog(path)), subtree) for path in paths]
            chosen = (last := catalogs[-1]).select(names)
            with reporting("average into", plan.location):
                if found := [line for catalog in catalogs[:-1] for line in _mismatches(catalog, last, names)]:
                    raise InvalidArgumentError("\n  ".join([f"the sources differ from the last, {last.path}:", *found]))
            mean = _Mean(catalogs, shares, chosen)
            return write_converted(last, plan, {name: name for name in chosen}, [mean], extras)

    return rereading(attempt)
