# The structures restate the ABI of DLPack's major version 1.

cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t


cdef enum:
    VIEWED_RANK = 6


cdef struct Version:
    uint32_t major
    uint32_t minor


cdef struct Tensor:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset


cdef struct Legacy:
    Tensor tensor
    void* owner
    void (*deleter)(Legacy*) noexcept nogil


cdef struct Versioned:
    Version version
    void* owner
    void (*deleter)(Versioned*) noexcept nogil
    uint64_t flags
    Tensor tensor


cdef struct Exchange:
    Version version
    Exchange* older
    void* allocate
    int (*share)(PyObject* array, Versioned** out) except -1
    void* adopt
    int (*view)(PyObject* array, Tensor* out) except -1
    int (*current_stream)(int32_t device_type, int32_t device_id, void** out) except -1


@cython.final
@cython.no_gc
cdef class Borrowed:
    cdef Legacy* legacy
    cdef Versioned* versioned
    cdef const Tensor* tensor
    cdef object viewed  # if there is no managed tensor: the array, whose description is copied to the next two
    cdef Tensor description
    cdef int64_t sizes[2 * VIEWED_RANK]
    cdef bint dense
    cdef readonly uintptr_t address
    cdef readonly object dtype
    cdef readonly int64_t nbytes
    cdef readonly bint read_only
    cdef readonly object producer_stream

    cdef int take_from_method(self, array, stream_handle) except -1
    cdef bint take_view(self, Exchange* exchange, array) except -1
    cdef int read_versioned(self) except -1
    cdef int read(self, const Tensor* tensor) except -1


@cython.final
@cython.no_gc
cdef class Borrower:
    cdef object stream_handle
    cdef object kind
    cdef Exchange* exchange
    cdef object is_negated
    cdef object producer_stream
    cdef int32_t device_type, device_id

    cdef Borrowed borrow(self, array)
    cdef int take_from_exchange(self, Borrowed borrowed, array) except -1
