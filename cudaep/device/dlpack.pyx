"""Arrays exchanged with other libraries by DLPack."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_SetName
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport int64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from sys import modules

from cudaep.dtypes import STORED
from cudaep.errors import Error, InputError

cdef extern from "Python.h":
    bint Py_IsInitialized() nogil
    # A capsule's destructor must not touch its reference count.
    bint capsule_is_named "PyCapsule_IsValid"(PyObject* capsule, const char* name)
    void* capsule_pointer "PyCapsule_GetPointer"(PyObject* capsule, const char* name)
    object new_capsule "PyCapsule_New"(void* pointer, const char* name, void (*destructor)(PyObject*) noexcept)


cdef enum:
    READ_ONLY = 1
    COPIED = 2

cdef enum:
    CPU = 1
    PINNED_HOST = 3

cdef object NO_STREAM = -1  # the consumer does its own ordering

cdef const char* LEGACY = "dltensor"
cdef const char* USED_LEGACY = "used_dltensor"
cdef const char* VERSIONED = "dltensor_versioned"
cdef const char* USED_VERSIONED = "used_dltensor_versioned"
cdef const char* EXCHANGE = "dlpack_exchange_api"

KINDS = {"i": 0, "u": 1, "f": 2, "b": 6}
NAMED = {
    "bfloat16": 4,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
# DLPack packs narrower types, which here take a byte each.
cdef dict CODES = {
    dtype: NAMED.get(dtype.name) or KINDS[dtype.kind] for dtype in STORED if dtype.name in NAMED or dtype.isbuiltin == 1
}
cdef list DTYPES = [None] * (1 << 12)  # by code and bits
for supported, its_code in CODES.items():
    DTYPES[its_code << 8 | 8 * supported.itemsize] = supported


@cython.final
@cython.no_gc
@cython.freelist(256)
cdef class Borrowed:
    """Another library's array, whose memory lives at least as long as this."""

    def __dealloc__(self):
        if self.versioned != NULL and self.versioned.deleter != NULL:
            self.versioned.deleter(self.versioned)
        if self.legacy != NULL and self.legacy.deleter != NULL:
            self.legacy.deleter(self.legacy)

    @property
    def shape(self):
        return tuple([self.tensor.shape[axis] for axis in range(self.tensor.ndim)])

    @property
    def strides(self):
        return None if self.dense else tuple([self.tensor.strides[axis] for axis in range(self.tensor.ndim)])

    @property
    def device(self):
        return self.tensor.device_type, self.tensor.device_id

    cdef int take_from_method(self, array, stream_handle) except -1:
        stream = stream_handle or 1  # DLPack forbids 0, and calls the legacy default stream 1
        is_jax = type(array).__module__.startswith(("jax.", "jaxlib."))
        if is_jax and array.is_ready():
            stream = None  # it then waits on the host, for nothing. Given a stream, it would queue a fence
        elif stream is not NO_STREAM and on_host(array.__dlpack_device__()[0]):
            stream = None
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
        self.read_only = is_jax  # which this older structure cannot say
        return self.read(&self.legacy.tensor)

    cdef bint take_view(self, Exchange* exchange, array) except -1:
        """It allocates nothing, but has no flags. False if it cannot describe the array."""
        cdef Tensor* tensor = &self.description
        exchange.view(<PyObject*>array, tensor)
        if tensor.ndim > VIEWED_RANK or tensor.strides == NULL:
            return False
        tensor.shape = <int64_t*>memcpy(self.sizes, tensor.shape, 8 * tensor.ndim)
        tensor.strides = <int64_t*>memcpy(&self.sizes[VIEWED_RANK], tensor.strides, 8 * tensor.ndim)
        self.viewed = array
        self.read(tensor)
        return True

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
        self.dtype = DTYPES[tensor.code << 8 | tensor.bits] if tensor.code < 16 else None
        if self.dtype is None or tensor.lanes != 1:
            raise InputError(
                f"The array's element type (DLPack code {tensor.code}, {tensor.bits * tensor.lanes} bits) is not "
                "supported. Convert it to a boolean, an integer, or a float of 8 to 64 bits."
            )
        for axis in reversed(range(tensor.ndim)):
            if tensor.strides != NULL and tensor.shape[axis] != 1 and tensor.strides[axis] != count:
                dense = False
            count *= tensor.shape[axis]
        if count and tensor.data == NULL:
            raise InputError("The array has a shape but no memory. Pass one that holds its values.")
        self.address = <uintptr_t>tensor.data + tensor.byte_offset
        self.tensor = tensor
        self.dense = dense or count == 0
        self.nbytes = count * (tensor.bits // 8)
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


@cython.final
@cython.no_gc
cdef class Borrower:
    """What it has learnt from an array, it does not ask the next of that type. Each call resets `producer_stream`."""

    def __cinit__(self, stream_handle):
        self.stream_handle = stream_handle

    cdef Borrowed borrow(self, array):
        """None if it has no DLPack."""
        if type(array) is Borrowed:
            return array
        if type(array) is not self.kind:
            self.exchange = exchange_of(type(array))
            self.is_negated = getattr(type(array), "is_neg", None)
            self.kind = type(array)
            self.producer_stream = None
        if self.exchange == NULL and not hasattr(array, "__dlpack__"):
            return None
        # PyTorch exports a lazily negated view as the memory beneath it, with the wrong sign.
        if self.is_negated is not None and self.is_negated(array):
            raise InputError("The tensor is a negated view, which DLPack cannot describe. Pass tensor.resolve_neg().")
        cdef Borrowed borrowed = Borrowed.__new__(Borrowed)
        try:
            if self.exchange != NULL:
                self.take_from_exchange(borrowed, array)
            elif (cupy := modules.get("cupy")) is not None and isinstance(array, cupy.ndarray):
                # Given our stream, CuPy would make a fence for each array, even if its own stream is idle.
                borrowed.take_from_method(array, NO_STREAM)
                if self.producer_stream is None or borrowed.tensor.device_id != self.device_id:
                    self.device_id = borrowed.tensor.device_id
                    self.producer_stream = cupy.cuda.get_current_stream(self.device_id).ptr
                borrowed.producer_stream = self.producer_stream
            else:
                borrowed.take_from_method(array, self.stream_handle)
        except Error:
            raise
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise InputError(f"The {type(array).__name__} could not be shared by DLPack: {reason}") from error
        return borrowed

    cdef int take_from_exchange(self, Borrowed borrowed, array) except -1:
        cdef Versioned* exported = NULL
        cdef void* stream = NULL
        is_torch = self.is_negated is not None  # whose tensors are never read-only
        if not (is_torch and self.exchange.view != NULL and borrowed.take_view(self.exchange, array)):
            self.exchange.share(<PyObject*>array, &exported)
            borrowed.versioned = exported
            borrowed.read_versioned()
        device_type, device_id = borrowed.tensor.device_type, borrowed.tensor.device_id
        if on_host(device_type):
            return 0
        if self.producer_stream is None or device_type != self.device_type or device_id != self.device_id:
            self.exchange.current_stream(device_type, device_id, &stream)
            self.producer_stream, self.device_type, self.device_id = <uintptr_t>stream, device_type, device_id
        borrowed.producer_stream = self.producer_stream
        return 0


def borrow(array, stream_handle):
    """View `array` for work on the given stream.

    If the result has a `producer_stream`, that work must first wait for it. Otherwise the producer has seen to that.
    """
    borrowed = Borrower(stream_handle).borrow(array)
    if borrowed is None:
        raise InputError(f"A {type(array).__name__} is not an array. Pass a NumPy array, or one that has __dlpack__.")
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
    if dtype not in CODES:
        raise BufferError(f"DLPack cannot describe {dtype} with a byte for each element. Copy the array to the host.")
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


def view(owner, uintptr_t address, shape, dtype, device):
    """A dense array at an address, which sessions take as it is. Calls with it wait for the default stream."""
    cdef Borrowed borrowed = Borrowed.__new__(Borrowed)
    exported = capsule(owner, address, shape, dtype, device, True)
    borrowed.versioned = <Versioned*>PyCapsule_GetPointer(exported, VERSIONED)
    PyCapsule_SetName(exported, USED_VERSIONED)
    borrowed.read_versioned()
    borrowed.producer_stream = 0
    return borrowed
