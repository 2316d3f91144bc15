"""Reads a model's tensors, which may lie in other files of its folder."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from slidewin._ops.arguments import MAX_RESULT
from slidewin.onnx._graph import Array, ModelError


def array_of(tensor: TensorProto | SparseTensorProto, model_path: Path | None) -> Array:
    """Returns a read-only array that shares no memory with the parsed file."""
    name = tensor.values.name if isinstance(tensor, SparseTensorProto) else tensor.name
    try:
        if min(tensor.dims, default=0) < 0 or math.prod(tensor.dims) > MAX_RESULT:
            raise ValueError(f"its shape {tuple(tensor.dims)} is negative, or past the limit of {MAX_RESULT} elements")
        if isinstance(tensor, SparseTensorProto):
            array = _dense(tensor, model_path)
        else:
            is_external = tensor.data_location == TensorProto.EXTERNAL
            array = numpy_helper.to_array(_with_external_data(tensor, model_path) if is_external else tensor)
    except (ValueError, TypeError, LookupError, OSError, RuntimeError) as error:
        raise ModelError(f"the tensor {name!r} cannot be read: {error}") from error
    array = np.require(array, requirements=["C", "A"])
    array.flags.writeable = False
    return array


def _dense(tensor: SparseTensorProto, model_path: Path | None) -> Array:
    values, indices = array_of(tensor.values, model_path), array_of(tensor.indices, model_path)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return dense


def _with_external_data(tensor: TensorProto, model_path: Path | None) -> TensorProto:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = _inside_folder(entries.get("location", ""), model_path)
    size, offset = path.stat().st_size, int(entries.get("offset", 0))
    nbytes = math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    length = int(entries.get("length", min(nbytes, size - offset)))
    if not 0 <= offset <= offset + length <= size:
        raise ValueError(f"it lies at bytes {offset} to {offset + length} of {path.name}, which has {size}")
    with path.open("rb") as file:
        file.seek(offset)
        return TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=file.read(length))


def _inside_folder(location: str, model_path: Path | None) -> Path:
    """If the model is a link, as in a hub's cache, its data may also lie in the folder that it points into."""
    if model_path is None:
        raise ValueError(f"its data is in the file {location!r}, so the model must be given by its path")
    path = (model_path.parent / location).resolve()
    folders = model_path.parent.resolve(), model_path.resolve().parent
    if Path(location).anchor or ".." in Path(location).parts or not any(map(path.is_relative_to, folders)):
        raise ValueError(f"its data is in {location!r}, which is outside the model's folder")
    if not path.is_file():
        raise ValueError(f"its data is in {location!r}, which is no file")
    return path
