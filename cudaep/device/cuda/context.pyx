"""A GPU's primary context, and the one checker of driver calls."""

cimport cython
from cuda.bindings cimport cydriver

import os
import threading

import cuda.bindings

from cudaep.errors import DeviceError, OutOfMemoryError
from cudaep.plan.traits import Traits

cdef extern from "Python.h":
    bint Py_IsInitialized() nogil

cdef extern from *:
    """
    static thread_local int entered;
    static thread_local CUstreamCaptureMode callers_mode;
    """
    int entered
    cydriver.CUstreamCaptureMode callers_mode

cdef int CUDA_MAJOR = cydriver.CUDA_VERSION // 1000
cdef int OLDEST_DRIVER = max(1000 * CUDA_MAJOR, 12030)  # graphs hold dependent launches from 12.3 on
cdef int OLDEST_ARCH = 75

EMULATE = 'To run without a GPU, slowly, pass device="emulator" or set CUDAEP_DEVICE=emulator.'
FORKED = 'CUDA does not work in a forked child. Start workers with multiprocessing\'s "spawn" method.'

if int(cuda.bindings.__version__.split(".")[0]) != CUDA_MAJOR:
    raise DeviceError(
        f"cudaep was built for CUDA {CUDA_MAJOR}, but cuda-bindings {cuda.bindings.__version__} is installed. "
        f"Install 'cuda-bindings=={CUDA_MAJOR}.*', or build cudaep again with CUDAEP_CUDA set to 12 or 13 to match."
    )


cdef str explained(cydriver.CUresult status):
    cdef const char* name = NULL
    cdef const char* meaning = NULL
    with nogil:
        cydriver.cuGetErrorName(status, &name)
        cydriver.cuGetErrorString(status, &meaning)
    if name == NULL or meaning == NULL:
        return f"CUDA error {<int>status}"
    return f"{meaning.decode()} ({name.decode()})"


cdef int fail(cydriver.CUresult status, const char* action) except -1 with gil:
    kind = OutOfMemoryError if status == cydriver.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
    raise kind(f"The CUDA driver could not {action.decode()}: {explained(status)}.")


cdef int check(cydriver.CUresult status, const char* action) except -1 nogil:
    return 0 if status == cydriver.CUDA_SUCCESS else fail(status, action)


cdef int refuse_fork() except -1 with gil:
    raise DeviceError(FORKED)


cdef int count_gpus() except -1:
    """Start the driver."""
    cdef cydriver.CUresult status
    cdef int version = 0
    cdef int count = 0
    try:
        with nogil:
            status = cydriver.cuInit(0)
    except Exception as error:  # its type differs between releases of cuda-bindings
        raise DeviceError(f"The NVIDIA driver (libcuda.so.1) could not be loaded. Install it. {EMULATE}") from error
    if status == cydriver.CUDA_ERROR_NOT_INITIALIZED:
        raise DeviceError(f"The NVIDIA driver did not start: {explained(status)}. {FORKED} {EMULATE}")
    if status != cydriver.CUDA_SUCCESS:
        raise DeviceError(
            f"The NVIDIA driver found no usable GPU: {explained(status)}. Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            f"and start a container with --gpus. {EMULATE}"
        )
    with nogil:
        check(cydriver.cuDriverGetVersion(&version), "tell its version")
        check(cydriver.cuDeviceGetCount(&count), "count the GPUs")
    if version < OLDEST_DRIVER:
        rebuild = ", or build cudaep with CUDAEP_CUDA=12" if CUDA_MAJOR > 12 else ""
        raise DeviceError(
            f"The NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, and this build needs "
            f"{OLDEST_DRIVER // 1000}.{OLDEST_DRIVER % 1000 // 10}. Update the driver{rebuild}. {EMULATE}"
        )
    return count


@cython.final
cdef class Context:
    """Shared with every library that uses the CUDA runtime, and kept until the process ends.

    A driver call stands between `enter` and either `leave` or `finish`, on one thread.
    """

    def __init__(self, int ordinal):
        cdef char name[256]
        cdef cydriver.CUuuid uuid
        count = count_gpus()
        if not 0 <= ordinal < count:
            raise DeviceError(
                f"There is no cuda:{ordinal}: {count} GPU(s) are visible, numbered from 0. "
                f"Choose one of them, or change CUDA_VISIBLE_DEVICES. {EMULATE}"
            )
        with nogil:
            check(cydriver.cuDeviceGet(&self.device, ordinal), "find the GPU")
            check(cydriver.cuDeviceGetName(name, sizeof(name), self.device), "name the GPU")
            check(cydriver.cuDeviceGetUuid(&uuid, self.device), "identify the GPU")
        self.ordinal = ordinal
        self.description = name.decode()
        self.uuid = uuid.bytes[:16]
        self.traits = Traits(
            arch=10 * self.attribute(cydriver.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
            + self.attribute(cydriver.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
            multiprocessors=self.attribute(cydriver.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
            shared_bytes=self.attribute(cydriver.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        )
        if self.traits.arch < OLDEST_ARCH:
            raise DeviceError(
                f"cuda:{ordinal} ({self.description}) is sm_{self.traits.arch}, and cudaep needs sm_{OLDEST_ARCH} "
                f"(Turing) or newer. Choose another GPU. {EMULATE}"
            )
        with nogil:
            check(cydriver.cuDevicePrimaryCtxRetain(&self.handle, self.device), "create a context")
        self.capture_lock = threading.RLock()
        os.register_at_fork(after_in_child=self._note_fork)

    def _note_fork(self):
        self.forked = True
        self.capture_lock = threading.RLock()  # its holder was not copied into the child

    def wait(self):
        cdef cydriver.CUcontext previous
        # Waiting for a context fails while one of its streams is being captured, and ruins the capture.
        with self.capture_lock, nogil:
            previous = self.enter()
            self.finish(previous, cydriver.cuCtxSynchronize(), "finish the GPU's work")

    def call(self, function):
        """Call Python code that needs this context to be current."""
        with nogil:
            previous = self.enter()
        try:
            return function()
        finally:
            with nogil:
                self.leave(previous)

    cdef int attribute(self, cydriver.CUdevice_attribute which) except? -1:
        cdef int value = 0
        with nogil:
            check(cydriver.cuDeviceGetAttribute(&value, which, self.device), "describe the GPU")
        return value

    cdef cydriver.CUcontext enter(self) except? NULL nogil:
        """Make this context current, and return the one to go back to.

        Until `leave`, the thread's capture mode is relaxed. By default, a capture by PyTorch in any thread would fail
        our waits and allocations, and be ruined by them.
        """
        global entered, callers_mode
        cdef cydriver.CUcontext previous = NULL
        if self.forked:
            refuse_fork()
        check(cydriver.cuCtxGetCurrent(&previous), "tell the current context")
        if previous != self.handle:
            check(cydriver.cuCtxSetCurrent(self.handle), "switch contexts")
        if entered == 0:
            callers_mode = cydriver.CU_STREAM_CAPTURE_MODE_RELAXED
            cydriver.cuThreadExchangeStreamCaptureMode(&callers_mode)
        entered += 1
        # To the CUDA runtime, no context means the first GPU's. That one can stay, and spare later switches.
        return self.handle if previous == NULL and self.ordinal == 0 else previous

    cdef void leave(self, cydriver.CUcontext previous) noexcept nogil:
        global entered
        entered -= 1
        if entered == 0:
            cydriver.cuThreadExchangeStreamCaptureMode(&callers_mode)
        if previous != self.handle:
            cydriver.cuCtxSetCurrent(previous)

    cdef int finish(self, cydriver.CUcontext previous, cydriver.CUresult status, const char* action) except -1 nogil:
        self.leave(previous)
        return check(status, action)

    cdef bint alive(self) noexcept nogil:
        """Whether handles are still to be given back: not by a forked child, nor as the interpreter ends."""
        return not self.forked and Py_IsInitialized()
