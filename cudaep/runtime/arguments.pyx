# cython: boundscheck=False, wraparound=False, cdivision=True
"""All that a call does for each of its arrays, every time. A decoder has over a hundred of them."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint64_t
from libcpp.algorithm cimport sort
from libcpp.utility cimport pair
from libcpp.vector cimport vector

from cudaep.device.dlpack cimport Borrowed, Borrower, Tensor
from cudaep.runtime.exportable cimport Exportable

import numpy as np

from cudaep.errors import InputError
from cudaep.runtime import route
from cudaep.runtime.exportable import DEFAULT_STREAM

cdef object ARRAY = np.ndarray
cdef object room = route.room
cdef int64_t IN_PLACE_BYTES = route.IN_PLACE_BYTES
cdef int64_t STAGED = route.Way.STAGED, HOST = route.Way.HOST
cdef int64_t STRIDED = route.Way.STRIDED, UNWANTED = route.Way.UNWANTED


cpdef int64_t way_of(uint64_t address, int64_t nbytes) noexcept:
    """For a dense device array."""
    return <int64_t>address if nbytes >= IN_PLACE_BYTES and address % 16 == 0 else STAGED


cdef bint same_memory(Borrowed a, Borrowed b) noexcept:
    cdef int axis
    if not (a.dense and b.dense and a.address == b.address and a.dtype is b.dtype and a.tensor.ndim == b.tensor.ndim):
        return False
    for axis in range(a.tensor.ndim):
        if a.tensor.shape[axis] != b.tensor.shape[axis]:
            return False
    return True


cdef Slot slot_of(Borrowed array) noexcept:
    cdef const Tensor* tensor = array.tensor
    cdef int64_t reach, itemsize = tensor.bits // 8
    cdef int axis
    if array.dense:
        return Slot(way_of(array.address, array.nbytes), array.address, array.address + array.nbytes, -1, False)
    cdef Slot slot = Slot(STRIDED, array.address, array.address + itemsize, -1, False)
    for axis in range(tensor.ndim):
        reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * itemsize
        slot.low += min(reach, 0)
        slot.high += max(reach, 0)
    return slot


@cython.final
cdef class Collector:
    """Makes the `Arguments` of one session's calls."""

    def __init__(self, list roles, dict outputs, device, stream_handle, elsewhere):
        self.roles, self.outputs, self.stream_handle, self.elsewhere = roles, outputs, stream_handle, elsewhere
        self.device_type, self.device_id = self.device = device
        self.partners, self.borrower = [0] * len(roles), Borrower(stream_handle)

    def collect(self, list inputs, dict out):
        cdef Arguments arguments = Arguments.__new__(Arguments)
        cdef Py_ssize_t index, partner, count = len(inputs)
        cdef list absent = [None] * (len(self.roles) - count)
        self.borrower.producer_stream = None  # it may have changed since the last call
        arguments.inputs = count
        arguments.given, arguments.arrays = inputs + absent, inputs + absent
        arguments.streams = set()
        arguments.slots.assign(len(self.roles), Slot(UNWANTED, 0, 0, -1, False))
        for index in range(count):
            given = inputs[index]
            arguments.put(index, given if type(given) is ARRAY else self.take(index, given, True))
        if out is not None:
            for name, given in out.items():
                index = self.outputs[name]
                arguments.given[index] = given
                partner = self.partner(inputs, index, given)
                array = arguments.arrays[partner] if partner >= 0 else None
                arguments.put(index, array if type(array) is Borrowed else self.take(index, given, False))
            arguments.relate()
        return arguments

    cdef Py_ssize_t partner(self, list inputs, Py_ssize_t index, given) except -2:
        cdef Py_ssize_t partner = self.partners[index]
        if partner < len(inputs) and inputs[partner] is given:
            return partner
        for partner in range(len(inputs)):
            if inputs[partner] is given:
                self.partners[index] = partner
                return partner
        return -1

    cdef take(self, Py_ssize_t index, given, bint is_input):
        cdef Borrowed found = None
        try:
            if type(given) is Borrowed:
                found = given
            elif isinstance(given, Exportable) and (<Exportable>given)._device.dlpack_device == self.device:
                found = (<Exportable>given).lend(self.stream_handle)
            elif type(given) is self.borrower.kind or not (is_input and isinstance(given, (ARRAY, np.generic))):
                found = self.borrower.borrow(given)
        except InputError as error:
            raise InputError(f"{self.roles[index]}: {error}") from error
        if found is None or found.tensor.device_type != self.device_type or found.tensor.device_id != self.device_id:
            return self.elsewhere(index, given if found is None else found)
        if found.address & (found.tensor.bits // 8 - 1):
            raise InputError(
                f"{self.roles[index]} is not aligned to its {found.dtype.itemsize}-byte elements. Copy it first."
            )
        return found


@cython.final
@cython.no_gc
cdef class Arguments:
    cdef int put(self, Py_ssize_t index, array) except -1:
        self.arrays[index] = array
        if type(array) is not Borrowed:
            self.slots[index].way = HOST
            return 0
        self.on_device = True
        self.slots[index] = slot_of(<Borrowed>array)
        return self.note_stream(index)

    cdef int note_stream(self, Py_ssize_t index) except -1:
        stream = (<Borrowed>self.arrays[index]).producer_stream
        if stream is None and isinstance(self.given[index], Exportable):
            if DEFAULT_STREAM in <set?>(<Exportable>self.given[index])._block.readers:
                stream = 0  # whoever it was exported to may have written it there
        if stream is not None and stream is not self.latest_stream:
            self.latest_stream = stream
            self.streams.add(stream or DEFAULT_STREAM)
        return 0

    cdef int relate(self) except -1:
        """Finds the twins and the arrays that share memory, in one sweep through the addresses."""
        cdef vector[pair[uint64_t, int]] starts
        cdef int index, furthest = -1
        cdef Slot* slot
        starts.reserve(self.slots.size())
        for index in range(<int>self.slots.size()):
            if self.slots[index].low < self.slots[index].high:
                starts.push_back(pair[uint64_t, int](self.slots[index].low, index))
        sort(starts.begin(), starts.end())
        for start in starts:
            index = start.second
            slot = &self.slots[index]
            if furthest >= 0 and slot.low < self.slots[furthest].high:
                if (
                    furthest < self.inputs <= index
                    and self.slots[furthest].twin < 0
                    and same_memory(<Borrowed>self.arrays[furthest], <Borrowed>self.arrays[index])
                ):
                    slot.twin, self.slots[furthest].twin = furthest, index
                else:
                    slot.shared = self.slots[furthest].shared = self.any_shared = True
            if furthest < 0 or slot.high > self.slots[furthest].high:
                furthest = index
        for index in range(self.inputs, <int>self.slots.size()):
            slot = &self.slots[index]
            if slot.twin >= 0 and (self.slots[slot.twin].shared or slot.low % 16):
                slot.shared = self.slots[slot.twin].shared
                slot.way = STAGED
                self.slots[slot.twin].twin = -1
                slot.twin = -1
            elif slot.twin >= 0:
                slot.way = self.slots[slot.twin].way = slot.low
            elif slot.shared and slot.way > 0:
                slot.way = STAGED  # an input must be read before it is written
        return 0

    @property
    def feeds(self):
        return self.arrays[: self.inputs]

    cdef uint64_t usable_address(self, Py_ssize_t index) noexcept:
        """Of a dense device array that a plan could use in place, whatever its size. Otherwise 0."""
        cdef Slot* slot = &self.slots[index]
        return slot.low if slot.twin < 0 and not slot.shared and slot.low < slot.high and slot.low % 16 == 0 else 0

    def note_pending(self, done):
        for given in self.given[self.inputs :]:
            if isinstance(given, Exportable):
                (<Exportable>given).ready = done

    cpdef note_finished(self, stream_handle):
        cdef Py_ssize_t index
        for index in range(len(self.given)):
            if self.slots[index].way != UNWANTED and isinstance(self.given[index], Exportable):
                (<set?>(<Exportable>self.given[index])._block.readers).discard(stream_handle)

    cdef int let_go(self) except -1:
        """Drops from `arrays` the mere views of memory that `given` holds."""
        cdef Py_ssize_t index
        for index in range(len(self.arrays)):
            array = self.arrays[index]
            if type(array) is Borrowed and (<Borrowed>array).producer_stream is not None:
                if not (<Borrowed>array).read_only:  # which may be a copy, that nothing else holds
                    self.arrays[index] = None
        return 0

    def ways(self):
        return [slot.way for slot in self.slots]

    def twins(self):
        return {index: self.slots[index].twin for index in range(self.inputs) if self.slots[index].twin >= 0}

    def shared_targets(self):
        cdef Py_ssize_t index
        return [
            (self.slots[index].low, self.slots[index].high, index)
            for index in range(self.inputs, <Py_ssize_t>self.slots.size())
            if self.slots[index].shared
        ]

    cpdef tuple key(self, dict loose, selection):
        """Equal for calls that pass the same checks and take the same ways. It leaves out the `loose` axes."""
        cdef vector[int64_t] words
        cdef Py_ssize_t index, first, axis
        cdef Borrowed borrowed
        cdef const Tensor* tensor
        cdef vector[Py_ssize_t] firsts
        cdef list host_types = []
        words.reserve(8 * self.slots.size())
        firsts.resize(self.inputs)
        for index in range(<Py_ssize_t>self.slots.size()):
            array, way = self.arrays[index], self.slots[index].way
            if way == UNWANTED:
                words.push_back(way)
                continue
            if index >= self.inputs and self.slots[index].twin >= 0 and not (<Borrowed>array).read_only:
                words.push_back(UNWANTED - 1 - self.slots[index].twin)  # its twin says the rest
                continue
            words.push_back(way)
            if way == HOST:
                host_types.append(array.dtype)
                words.push_back(<int64_t>array.ndim << 17)
                first = words.size()
                for size in array.shape:
                    words.push_back(size)
            else:
                borrowed = <Borrowed>array
                tensor = borrowed.tensor
                words.push_back(<int64_t>tensor.ndim << 17 | borrowed.read_only << 16 | tensor.code << 8 | tensor.bits)
                first = words.size()
                for axis in range(tensor.ndim):
                    words.push_back(tensor.shape[axis])
                if way == STRIDED and index >= self.inputs:
                    for axis in range(tensor.ndim):
                        words.push_back(tensor.strides[axis])
            if index < self.inputs:
                firsts[index] = first
        for index, axes in loose.items():
            array = self.arrays[index]
            nbytes = array.nbytes
            if 0 < nbytes < IN_PLACE_BYTES and max(axes) < words[firsts[index] - 1] >> 17:
                for axis in axes:
                    words[firsts[index] + axis] = -room(nbytes)
        return PyBytes_FromStringAndSize(<const char*>words.data(), 8 * words.size()), tuple(host_types), selection
