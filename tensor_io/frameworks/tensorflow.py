"""Adapts TensorFlow's eager tensors and variables."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from filesystems.errors import InvalidArgumentError

from ..core import dtypes
from ..core.boxes import Shape
from ..core.dtypes import Array, DType
from ..core.kinds import Kind
from .base import Destination, Fetcher, Framework, Part, Target, as_numpy


class TensorflowAdapter(Framework):
    """A load assigns to a variable, and replaces a tensor."""

    name = "tensorflow"
    kinds = (
        (lambda value: isinstance(value, tf.DType), Kind("tensorflow.DType", lambda each: each.name, tf.as_dtype)),
    )

    def describe(self, value: Any) -> tuple[DType, Shape]:
        if not hasattr(value, "numpy") or not isinstance(value, tf.Tensor | tf.Variable):
            raise InvalidArgumentError(f"is a {type(value).__name__}, not a dense eager tensor")
        return dtypes.numbered(value.dtype.as_datatype_enum), tuple(value.shape)

    def parts(self, value: Any) -> list[Part]:
        tensor = tf.convert_to_tensor(value)
        if value.dtype == tf.string:
            return [Part(None, np.array(tensor.numpy(), object))]
        if "CPU" in tensor.device:
            return [Part(None, np.asarray(tensor))]
        return [Part(None, Fetcher(lambda index: np.asarray(tensor[index])))]

    def target(self, value: Any) -> Target:
        if not isinstance(value, tf.Variable):
            return super().target(value)
        dtype = self.describe(value)[0]
        destination = Destination(None, deliver=lambda array: value.assign(self.wrap(array, dtype)), home=id(value))
        return Target([destination], lambda: value)

    def identity(self, value: Any) -> Hashable:
        return id(value) if isinstance(value, tf.Variable) else None

    def device(self, given: Any) -> Any:
        wanted = tf.DeviceSpec.from_string(given if ":" in given else f"{given}:0")
        return tf.config.list_logical_devices(wanted.device_type)[wanted.device_index or 0].name

    def place(self, value: Any, device: Any) -> Any:
        with tf.device(device):
            return tf.identity(value) if isinstance(value, tf.Tensor) else value

    def wrap(self, array: Array, dtype: DType) -> Any:
        array = as_numpy(array, dtype)
        try:
            theirs = tf.as_dtype(dtype.number or dtype.plain.number)
        except TypeError:  # it has no such type, or not yet
            return array
        return tf.constant(array, theirs)


ADAPTER = TensorflowAdapter()
