from libc.stdint cimport int64_t


cdef struct Chunk:
    void* origin
    char* target
    int64_t position, nbytes, count, stride
    bint paged


cdef class Origin:
    cdef readonly object source
    cdef int buffered, direct
    cdef char* mapping
    cdef int64_t size

    cdef int read(self, const Chunk* chunk) except -1 nogil
    cdef bint is_cached(self, const Chunk* chunk) noexcept nogil
    cdef bint read_directly(self, const Chunk* chunk) noexcept nogil
    cdef int read_slowly(self, char* target, int64_t position, int64_t nbytes) except -1 with gil
