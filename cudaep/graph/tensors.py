"""Turns ONNX's tensors into `Stored`, without reading those that are ranges of a file."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np
import onnx

from cudaep.dtypes import UINT8, DType, bits
from cudaep.errors import ModelError, UnsupportedError
from cudaep.graph.external import DataFiles
from cudaep.graph.limits import MOST_SPARSE_BYTES
from cudaep.graph.model import MemorySource, PackedSource, Source, Stored
from cudaep.graph.wire import EMBEDDED


@dataclass(frozen=True, eq=False)
class _Irregular:
    name: str
    type_name: str

    def read_into(self, target: memoryview, position: int) -> None:
        raise UnsupportedError(f"tensor {self.name!r} has the type {self.type_name}, which cudaep cannot read.")


def dtype_of(code: int) -> DType | None:
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        return None


@dataclass
class TensorReader:
    """`serialised` is what the model was parsed from, if anything: `EMBEDDED` ranges lie in it."""

    files: DataFiles
    serialised: Source | None = None
    sparse_bytes: int = 0  # that it has made dense

    def read(self, tensor: onnx.TensorProto | onnx.SparseTensorProto, name: str) -> Stored:
        try:
            return self._dense(tensor, name) if isinstance(tensor, onnx.TensorProto) else self._sparse(tensor, name)
        except ModelError as error:
            raise ModelError(f"tensor {name!r}: {error}") from None

    def _dense(self, tensor: onnx.TensorProto, name: str) -> Stored:
        dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
        if dtype is None:
            raise ModelError(f"its element type, {tensor.data_type}, is not one that onnx {onnx.__version__} knows.")
        if min(shape, default=0) < 0:
            raise ModelError(f"its shape {list(shape)} has a negative dimension.")
        if tensor.data_type == onnx.TensorProto.STRING:
            return Stored(dtype, shape, _Irregular(name, onnx.TensorProto.DataType.Name(tensor.data_type)), name=name)
        nbytes = -(-math.prod(shape) * bits(dtype) // 8)
        source, offset, length = self._range(tensor, nbytes)
        if length != nbytes:
            raise ModelError(f"it has {length} bytes of data, where {dtype} of shape {list(shape)} takes {nbytes}.")
        if bits(dtype) < 8:
            return Stored(dtype, shape, PackedSource(Stored(UINT8, (nbytes,), source, offset, name), dtype), name=name)
        return Stored(dtype, shape, source, offset, name)

    def _range(self, tensor: onnx.TensorProto, nbytes: int) -> tuple[Source, int, int]:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            file = self.files.open(tensor.name, entries.get("location", ""))
            offset, length = _count(entries.get("offset") or "0"), _count(entries.get("length") or str(nbytes))
            if offset + length > file.size:
                raise ModelError(
                    f"its data ends at byte {offset + length}, past the end of {file.path} ({file.size} bytes). "
                    "The file is truncated, or belongs to another model."
                )
            return file, offset, length
        if EMBEDDED in entries and self.serialised is not None:
            start, size, number = map(_count, f"{entries[EMBEDDED]}  ".split(" ")[:3])
            own = getattr(tensor, f"{onnx.helper.tensor_dtype_to_field(tensor.data_type).upper()}_FIELD_NUMBER")
            if number not in (own, tensor.RAW_DATA_FIELD_NUMBER):
                raise ModelError("its data is in the field of another element type.")
            return self.serialised, start, size
        data = tensor.raw_data if tensor.HasField("raw_data") else _typed_bytes(tensor)
        return MemorySource(data), 0, len(data)

    def _sparse(self, tensor: onnx.SparseTensorProto, name: str) -> Stored:
        values, shape = self._dense(tensor.values, name), tuple(tensor.dims)
        if isinstance(values.source, _Irregular):
            return replace(values, shape=shape, source=_Irregular(name, str(values.dtype)))
        self.sparse_bytes += abs(math.prod(shape)) * values.dtype.itemsize
        if self.sparse_bytes > MOST_SPARSE_BYTES:
            raise ModelError(
                f"made dense, the model's sparse tensors take over {MOST_SPARSE_BYTES >> 30} GiB. Save them dense, "
                "as external data."
            )
        indices, entries = self._dense(tensor.indices, name).read(), values.read()
        try:
            dense = np.zeros(shape, values.dtype)
            places = np.unravel_index(indices, shape) if indices.ndim == 1 else tuple(indices.T)
            dense[places] = entries
        except (ValueError, IndexError, TypeError) as error:
            raise ModelError(f"its sparse indices and values do not fit the shape {list(shape)}: {error}.") from None
        return Stored.of(dense, name)


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,20}", text):
        raise ModelError(f"its external data has the offset or length {text!r}, which is no count of bytes.")
    return int(text)


def _typed_bytes(tensor: onnx.TensorProto) -> bytes:
    try:
        return onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)).raw_data
    except ValueError as error:
        raise ModelError(f"its data does not fit the shape {list(tensor.dims)}: {error}.") from None
