cimport cython
from cuda.bindings cimport cydriver
from libc.stdint cimport int64_t
from libcpp.mutex cimport mutex
from libcpp.vector cimport vector

from cudaep.device.cuda.context cimport Context
from cudaep.device.cuda.launch cimport Call


cdef struct MovableNode:
    cydriver.CUgraphNode node
    Call call
    unsigned blocks
    vector[int64_t] values  # the arguments that the executable graph holds now


@cython.final
@cython.no_gc
cdef class Graph:
    cdef Context context
    cdef cydriver.CUgraph graph
    cdef cydriver.CUgraphExec executable
    cdef vector[MovableNode] movable
    cdef Py_ssize_t register_count
    cdef object kept
    cdef bint closed
    cdef mutex lock

    cdef int begin(self, cydriver.CUstream stream) except -1 nogil
    cdef int note_movable(self, cydriver.CUstream stream, Call* call, const int64_t* registers) except -1 nogil
    cdef cydriver.CUresult end(self, cydriver.CUstream stream) noexcept nogil
    cdef int instantiate(self) except -1 nogil
    cdef cydriver.CUresult replay(self, cydriver.CUstream stream, const int64_t* registers) noexcept nogil
    cdef void destroy(self) noexcept
