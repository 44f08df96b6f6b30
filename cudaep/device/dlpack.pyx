"""Arrays exchanged with other libraries by DLPack. The structures restate the ABI of its major version 1."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_SetName
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free

from cudaep.dtypes import BFLOAT16, SUPPORTED
from cudaep.errors import Error, InputError

cdef extern from "Python.h":
    bint Py_IsInitialized() nogil
    # A capsule's destructor must not touch its reference count.
    bint capsule_is_named "PyCapsule_IsValid"(PyObject* capsule, const char* name)
    void* capsule_pointer "PyCapsule_GetPointer"(PyObject* capsule, const char* name)
    object new_capsule "PyCapsule_New"(void* pointer, const char* name, void (*destructor)(PyObject*) noexcept)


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
    void* view
    int (*current_stream)(int32_t device_type, int32_t device_id, void** out) except -1


cdef enum:
    READ_ONLY = 1
    COPIED = 2

cdef enum:
    CPU = 1
    PINNED_HOST = 3

cdef const char* LEGACY = "dltensor"
cdef const char* USED_LEGACY = "used_dltensor"
cdef const char* VERSIONED = "dltensor_versioned"
cdef const char* USED_VERSIONED = "used_dltensor_versioned"
cdef const char* EXCHANGE = "dlpack_exchange_api"

KINDS = {"i": 0, "u": 1, "f": 2, "b": 6}
cdef dict CODES = {dtype: 4 if dtype == BFLOAT16 else KINDS[dtype.kind] for dtype in SUPPORTED}
cdef dict DTYPES = {code << 8 | 8 * dtype.itemsize: dtype for dtype, code in CODES.items()}


@cython.final
@cython.no_gc
cdef class Borrowed:
    """Another library's array, whose memory lives at least as long as this."""

    cdef Legacy* legacy
    cdef Versioned* versioned
    cdef readonly uintptr_t address
    cdef readonly tuple shape
    cdef readonly tuple strides
    cdef readonly object dtype
    cdef readonly int64_t nbytes
    cdef readonly tuple device
    cdef readonly bint read_only
    cdef readonly object producer_stream

    def __dealloc__(self):
        if self.versioned != NULL and self.versioned.deleter != NULL:
            self.versioned.deleter(self.versioned)
        if self.legacy != NULL and self.legacy.deleter != NULL:
            self.legacy.deleter(self.legacy)

    cdef int take_from_exchange(self, array, Exchange* exchange) except -1:
        cdef Versioned* exported = NULL
        cdef void* stream = NULL
        exchange.share(<PyObject*>array, &exported)
        self.versioned = exported
        self.read_versioned()
        if not on_host(exported.tensor.device_type):
            exchange.current_stream(exported.tensor.device_type, exported.tensor.device_id, &stream)
            self.producer_stream = <uintptr_t>stream
        return 0

    cdef int take_from_method(self, array, stream_handle) except -1:
        # DLPack forbids 0, and calls the legacy default stream 1.
        stream = None if on_host(array.__dlpack_device__()[0]) else stream_handle or 1
        try:
            exported = array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # the protocol's way to find a producer from before version 1
            exported = array.__dlpack__(stream=stream)
        if PyCapsule_IsValid(exported, VERSIONED):
            self.versioned = <Versioned*>PyCapsule_GetPointer(exported, VERSIONED)
            PyCapsule_SetName(exported, USED_VERSIONED)
            return self.read_versioned()
        self.legacy = <Legacy*>PyCapsule_GetPointer(exported, LEGACY)
        PyCapsule_SetName(exported, USED_LEGACY)
        return self.read(&self.legacy.tensor)

    cdef int read_versioned(self) except -1:
        if self.versioned.version.major != 1:
            raise InputError(f"The array uses DLPack {self.versioned.version.major}, and only version 1 is known.")
        # What is written to a copy would never reach the array.
        self.read_only = self.versioned.flags & (READ_ONLY | COPIED) != 0
        return self.read(&self.versioned.tensor)

    cdef int read(self, const Tensor* tensor) except -1:
        cdef int64_t count = 1
        cdef bint dense = True
        cdef int axis
        self.dtype = DTYPES.get(tensor.code << 8 | tensor.bits)
        if self.dtype is None or tensor.lanes != 1:
            raise InputError(
                f"The array's element type (DLPack code {tensor.code}, {tensor.bits * tensor.lanes} bits) is not "
                "supported. Convert it to a boolean, an integer, bfloat16, float16, float32 or float64."
            )
        for axis in reversed(range(tensor.ndim)):
            if tensor.strides != NULL and tensor.shape[axis] != 1 and tensor.strides[axis] != count:
                dense = False
            count *= tensor.shape[axis]
        if count and tensor.data == NULL:
            raise InputError("The array has a shape but no memory. Pass one that holds its values.")
        self.address = <uintptr_t>tensor.data + tensor.byte_offset
        self.shape = tuple([tensor.shape[axis] for axis in range(tensor.ndim)])
        if count and not dense:
            self.strides = tuple([tensor.strides[axis] for axis in range(tensor.ndim)])
        self.nbytes = count * (tensor.bits // 8)
        self.device = (tensor.device_type, tensor.device_id)
        return 0


cdef inline bint on_host(int device_type) noexcept:
    return device_type == CPU or device_type == PINNED_HOST


cdef Exchange* exchange_of(kind) except? NULL:
    table = getattr(kind, "__dlpack_c_exchange_api__", None)
    if not PyCapsule_IsValid(table, EXCHANGE):
        return NULL
    cdef Exchange* exchange = <Exchange*>PyCapsule_GetPointer(table, EXCHANGE)
    while exchange != NULL and exchange.version.major != 1:
        exchange = exchange.older
    return exchange


def borrow(array, stream_handle):
    """View `array` for work on the given stream.

    If the result has a `producer_stream`, that work must first wait for it. Otherwise the producer has seen to that.
    """
    cdef Borrowed borrowed = Borrowed.__new__(Borrowed)
    cdef Exchange* exchange = exchange_of(type(array))
    if exchange == NULL and not hasattr(array, "__dlpack__"):
        raise InputError(f"A {type(array).__name__} is not an array. Pass a NumPy array, or one that has __dlpack__.")
    # PyTorch exports a lazily negated view as the memory beneath it, with the wrong sign.
    is_negated = getattr(array, "is_neg", None)
    if is_negated is not None and is_negated():
        raise InputError("The tensor is a negated view, which DLPack cannot describe. Pass tensor.resolve_neg().")
    try:
        if exchange != NULL:
            borrowed.take_from_exchange(array, exchange)
        else:
            borrowed.take_from_method(array, stream_handle)
    except Error:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"The {type(array).__name__} could not be shared by DLPack: {reason}") from error
    return borrowed


cdef void release_owner(void* owner) noexcept with gil:
    Py_DECREF(<object>owner)


cdef void release(void* managed, void* owner) noexcept nogil:
    if Py_IsInitialized():  # a consumer's own teardown may come after the interpreter's
        release_owner(owner)
    free(managed)


cdef void delete_legacy(Legacy* managed) noexcept nogil:
    release(managed, managed.owner)


cdef void delete_versioned(Versioned* managed) noexcept nogil:
    release(managed, managed.owner)


cdef void delete_unless_consumed(PyObject* capsule) noexcept:
    if capsule_is_named(capsule, VERSIONED):
        delete_versioned(<Versioned*>capsule_pointer(capsule, VERSIONED))
    elif capsule_is_named(capsule, LEGACY):
        delete_legacy(<Legacy*>capsule_pointer(capsule, LEGACY))


cdef int describe(Tensor* tensor, int64_t* sizes, uintptr_t address, tuple shape, dtype, device) except -1:
    cdef int64_t stride = 1
    cdef int axis
    tensor.data = <void*>address
    tensor.device_type, tensor.device_id = device
    tensor.ndim = len(shape)
    tensor.code = CODES[dtype]
    tensor.bits = 8 * dtype.itemsize
    tensor.lanes = 1
    tensor.shape = sizes
    tensor.strides = sizes + tensor.ndim
    for axis in reversed(range(tensor.ndim)):
        tensor.shape[axis] = shape[axis]
        tensor.strides[axis] = stride
        stride *= max(tensor.shape[axis], 1)
    return 0


def capsule(owner, uintptr_t address, shape, dtype, device, bint versioned):
    """What `__dlpack__` returns for a dense, writable array. `owner` lives until the consumer lets go."""
    cdef tuple sizes = tuple(shape)
    # One block holds either structure, then the shape and the strides.
    cdef Versioned* block = <Versioned*>calloc(1, sizeof(Versioned) + 2 * len(sizes) * sizeof(int64_t))
    cdef Legacy* legacy = <Legacy*>block
    if block == NULL:
        raise MemoryError
    try:
        describe(&block.tensor if versioned else &legacy.tensor, <int64_t*>(block + 1), address, sizes, dtype, device)
        if versioned:
            block.version = Version(1, 0)
            block.owner = <void*>owner
            block.deleter = delete_versioned
        else:
            legacy.owner = <void*>owner
            legacy.deleter = delete_legacy
        result = new_capsule(block, VERSIONED if versioned else LEGACY, delete_unless_consumed)
    except BaseException:
        free(block)
        raise
    Py_INCREF(owner)
    return result
