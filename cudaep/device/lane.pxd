from libc.stdint cimport int64_t, uintptr_t


cdef class Lane:
    cdef readonly object stream
    cdef readonly list events
    cdef object device
    cdef list programs

    cdef int upload(self, uintptr_t target, uintptr_t source, size_t nbytes) except -1 nogil
    cdef int launch(self, size_t step, const int64_t* values, size_t count) except -1 nogil
    cdef int record(self, size_t event) except -1 nogil
    cdef int wait(self, size_t event) except -1 nogil
