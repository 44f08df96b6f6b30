"""Reads a serialised model without its weights, by walking the protobuf wire format.

Large data of a graph, in an initializer or in a node's attribute, is skipped if it lies as
plain numbers. The tensor gets an `external_data` entry in its place, whose key is `EMBEDDED` and whose
value is "offset length field". Everything else is copied as it is, for protobuf to parse.
"""

from collections.abc import Mapping
from typing import TypeAlias

from cudaep.graph.limits import require_few_nodes
from cudaep.graph.model import Source

EMBEDDED = "cudaep.embedded"

_LARGE = 1024  # shorter fields are not entered
_WINDOW = 16384
_LONGEST_HEADER = 20  # two varints
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}

# The fields that lead to such data, by their numbers in onnx.proto. None marks the data itself.
_Routes: TypeAlias = Mapping[int, "_Routes | None"]
_TENSOR: _Routes = {4: None, 9: None, 10: None}  # float_data, raw_data, double_data
_GRAPH: dict[int, _Routes | None] = {5: _TENSOR}  # initializer
_NODE = 1
_GRAPH[_NODE] = {5: {5: _TENSOR, 6: _GRAPH}}  # node, attribute, then t or g
_MODEL: _Routes = {7: _GRAPH}
_EXTERNAL_DATA, _KEY, _VALUE = 13, 1, 2


class WireError(Exception):
    """The bytes are no complete protobuf message."""


def without_weights(source: Source, size: int) -> bytes:
    return _Walker(source, size).message(0, size, _MODEL)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _field(number: int, payload: bytes) -> bytes:
    return _varint(number << 3 | _DELIMITED) + _varint(len(payload)) + payload


class _Walker:
    def __init__(self, source: Source, size: int) -> None:
        self._source = source
        self._size = size
        self._window = bytearray()
        self._window_start = self._nodes = 0

    def message(self, start: int, end: int, routes: _Routes) -> bytes:
        parts: list[bytes | bytearray] = []
        copied = at = start
        while at < end:
            number, payload, after = self._field_at(at)
            if after > end:
                raise WireError
            if number == _NODE and routes is _GRAPH:  # parsed, a node takes up to a hundred times its bytes
                self._nodes += 1
                require_few_nodes(self._nodes)
            if after - payload >= _LARGE and number in routes:
                parts += self._read(copied, at), self._replacement(number, payload, after, routes[number])
                copied = after
            at = after
        parts.append(self._read(copied, end))
        return b"".join(parts)

    def _replacement(self, number: int, start: int, end: int, routes: _Routes | None) -> bytes:
        if routes is not None:
            return _field(number, self.message(start, end, routes))
        where = b"%d %d %d" % (start, end - start, number)
        return _field(_EXTERNAL_DATA, _field(_KEY, EMBEDDED.encode()) + _field(_VALUE, where))

    def _field_at(self, at: int) -> tuple[int, int, int]:
        """The field's number, and where its payload starts and ends."""
        if at + _LONGEST_HEADER > self._window_start + len(self._window):
            self._window, self._window_start = self._read(at, min(at + _WINDOW, self._size)), at
        tag, payload = self._varint_at(at)
        number, kind = tag >> 3, tag & 7
        if number and kind == _DELIMITED:
            length, payload = self._varint_at(payload)
            return number, payload, payload + length
        if number and kind == _VARINT:
            return number, payload, self._varint_at(payload)[1]
        if number and kind in _FIXED_BYTES:
            return number, payload, payload + _FIXED_BYTES[kind]
        raise WireError

    def _varint_at(self, at: int) -> tuple[int, int]:
        value = 0
        index = at - self._window_start
        for count, byte in enumerate(self._window[index : index + 10]):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                return value, at + count + 1
        raise WireError

    def _read(self, start: int, end: int) -> bytearray:
        data = bytearray(end - start)
        if data:
            self._source.read_into(memoryview(data), start)
        return data
