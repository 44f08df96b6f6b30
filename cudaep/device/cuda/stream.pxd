cimport cython
from cuda.bindings cimport cydriver

from cudaep.device.cuda.context cimport Context


@cython.final
@cython.no_gc
cdef class Event:
    cdef Context context
    cdef cydriver.CUevent event

    cdef cydriver.CUevent opened(self) except NULL
    cdef void destroy(self) noexcept


@cython.final
@cython.no_gc
cdef class Stream:
    cdef Context context
    cdef cydriver.CUstream stream
    cdef bint owned

    cdef cydriver.CUstream opened(self) except NULL
    cdef void destroy(self) noexcept
