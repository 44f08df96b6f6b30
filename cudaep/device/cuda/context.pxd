cimport cython
from cuda.bindings cimport cydriver


cdef int check(cydriver.CUresult status, const char* action) except -1 nogil


@cython.final
cdef class Context:
    cdef cydriver.CUcontext handle
    cdef cydriver.CUdevice device
    cdef bint forked
    cdef readonly int ordinal
    cdef readonly str description
    cdef readonly bytes uuid
    cdef readonly object traits
    cdef object capture_lock

    cdef int attribute(self, cydriver.CUdevice_attribute which) except? -1
    cdef cydriver.CUcontext enter(self) except? NULL nogil
    cdef void leave(self, cydriver.CUcontext previous) noexcept nogil
    cdef int finish(self, cydriver.CUcontext previous, cydriver.CUresult status, const char* action) except -1 nogil
    cdef bint alive(self) noexcept nogil
