from cudaep.device.dlpack cimport Borrowed


cdef class Exportable:
    cdef readonly tuple shape
    cdef readonly object dtype
    cdef readonly object _device, _block
    cdef object ready  # the event behind a write that may still be queued, or None
    cdef Borrowed view

    cdef Borrowed lend(self, stream_handle)
    cpdef _share_with(self, stream)
