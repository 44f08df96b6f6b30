# What launching a kernel and patching its node in a graph have in common.

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from cuda.bindings cimport cydriver
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

cdef enum:
    MOST_ARGUMENTS = 512  # a kernel's parameters have 4 KiB
    MOST_MAPS = 4
    MAP_OPERANDS = 18


# A Launch step, with the index of a register in place of each operand.
cdef struct Call:
    cydriver.CUfunction function
    int blocks
    int cluster  # or -1
    unsigned threads
    unsigned shared_bytes
    bint overlaps
    bint cooperative
    bint movable
    vector[int] arguments
    vector[int] maps  # TensorMap.operands of one after another


cdef inline void point_at_arguments(void** parameters, Call* call, const int64_t* registers) noexcept nogil:
    cdef size_t index
    for index in range(call.arguments.size()):
        parameters[index] = <void*>&registers[call.arguments[index]]


cdef inline const int64_t* values_of(registers, Py_ssize_t needed) except? NULL:
    """The pointer holds for as long as the caller keeps the array."""
    cdef Py_buffer view
    PyObject_GetBuffer(registers, &view, PyBUF_C_CONTIGUOUS)
    cdef const int64_t* values = <const int64_t*>view.buf
    cdef bint fits = view.itemsize == 8 and view.len >= 8 * needed
    PyBuffer_Release(&view)
    if not fits:
        from cudaep.errors import DeviceError

        raise DeviceError(f"The steps need an int64 array of at least {needed} registers.")
    return values
