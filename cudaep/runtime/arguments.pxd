cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t
from libcpp.vector cimport vector

from cudaep.device.dlpack cimport Borrower


cdef struct Slot:
    int64_t way
    uint64_t low, high  # the addresses that it spans
    int twin  # of an input, the output that is exactly its memory, and the other way round; else -1
    bint shared  # its span meets that of an array other than its twin


cpdef int64_t way_of(uint64_t address, int64_t nbytes) noexcept


@cython.final
@cython.no_gc
cdef class Arguments:
    cdef readonly list given
    cdef readonly list arrays
    cdef readonly set streams
    cdef readonly bint on_device
    cdef Py_ssize_t inputs
    cdef vector[Slot] slots
    cdef bint any_shared
    cdef object latest_stream

    cdef int put(self, Py_ssize_t index, array) except -1
    cdef int note_stream(self, Py_ssize_t index) except -1
    cdef int relate(self) except -1
    cdef uint64_t usable_address(self, Py_ssize_t index) noexcept
    cdef int let_go(self) except -1
    cpdef note_finished(self, stream_handle)
    cpdef tuple key(self, dict loose, selection)


@cython.final
cdef class Collector:
    cdef list roles
    cdef dict outputs
    cdef list partners  # for each output, the input that was the same object when last it was any
    cdef tuple device
    cdef int32_t device_type, device_id
    cdef object stream_handle
    cdef object elsewhere
    cdef Borrower borrower

    cdef Py_ssize_t partner(self, list inputs, Py_ssize_t index, given) except -2
    cdef take(self, Py_ssize_t index, given, bint is_input)
