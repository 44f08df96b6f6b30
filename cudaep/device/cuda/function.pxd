cimport cython
from cuda.bindings cimport cydriver

from cudaep.device.cuda.context cimport Context


@cython.final
@cython.no_gc
cdef class Function:
    cdef Context context
    cdef cydriver.CUmodule module
    cdef cydriver.CUfunction handle
    cdef int shared_bytes
    cdef object lock
    cdef list retired
    cdef object __weakref__

    cdef int allow_shared(self, int nbytes) except -1
