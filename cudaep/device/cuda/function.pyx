"""A compiled kernel, loaded onto the GPU."""

cimport cython
from cuda.bindings cimport cydriver
from libc.stdint cimport uintptr_t

from cudaep.device.cuda.context cimport Context

import threading


@cython.final
@cython.no_gc
cdef class Function:
    """Launches may still be queued when it is dropped, so it only leaves its module in `retired`, for `unload`."""

    def __init__(self, Context context not None, str name not None, bytes cubin not None, list retired not None):
        cdef const char* image = cubin
        cdef bytes encoded = name.encode()
        cdef const char* entry = encoded
        cdef bytes text = b"load the kernel " + encoded
        cdef const char* action = text
        self.context = context
        self.lock = threading.Lock()
        self.retired = retired
        with nogil:
            previous = context.enter()
            status = cydriver.cuModuleLoadData(&self.module, image)
            if status == cydriver.CUDA_SUCCESS:
                status = cydriver.cuModuleGetFunction(&self.handle, self.module, entry)
            context.finish(previous, status, action)

    def __dealloc__(self):
        if self.module != NULL and self.context.alive():
            self.retired.append(<uintptr_t>self.module)

    cdef int allow_shared(self, int nbytes) except -1:
        """The allowance only grows, since other programs rely on it."""
        if nbytes <= self.shared_bytes:
            return 0
        with self.lock, nogil:
            if nbytes > self.shared_bytes:
                previous = self.context.enter()
                status = cydriver.cuFuncSetAttribute(
                    self.handle, cydriver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, nbytes
                )
                self.context.finish(previous, status, "give a kernel its shared memory")
                self.shared_bytes = nbytes
        return 0


def unload(Context context not None, list retired not None):
    """Empty `retired`, after the launches that may use its modules."""
    cdef cydriver.CUmodule module
    modules = [retired.pop() for _ in range(len(retired))]
    with context.capture_lock:
        context.wait()
        for number in modules:
            module = <cydriver.CUmodule><uintptr_t>number
            with nogil:
                previous = context.enter()
                context.finish(previous, cydriver.cuModuleUnload(module), "unload a kernel")
