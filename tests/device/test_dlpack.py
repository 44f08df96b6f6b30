import ctypes
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

from cudaep.device.dlpack import borrow, capsule
from cudaep.dtypes import BFLOAT16, FLOAT32, SUPPORTED
from cudaep.errors import InputError


class Exported:
    """A NumPy array, shared through `capsule` as if it lay on `device`."""

    def __init__(self, array, device=(1, 0)):
        self.array = array
        self.device = device
        self.streams = []

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream=None, max_version=None, **_):
        self.streams.append(stream)
        array = self.array
        return capsule(array, array.ctypes.data, array.shape, array.dtype, self.device, max_version is not None)


class ExportedBeforeVersions(Exported):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream)


def test_borrow_describes_the_array():
    array = np.arange(30, dtype=np.float32)[6:].reshape(2, 3, 4)
    borrowed = borrow(array, 7)
    assert (borrowed.address, borrowed.shape, borrowed.strides) == (array.ctypes.data, (2, 3, 4), None)
    assert (borrowed.dtype, borrowed.nbytes, borrowed.device) == (FLOAT32, 96, (1, 0))
    assert (borrowed.read_only, borrowed.producer_stream) == (False, None)


@pytest.mark.parametrize(
    ("view", "strides"),
    [
        (lambda x: x.T, (1, 4)),
        (lambda x: x[::-1], (-4, 1)),
        (lambda x: x[:, :2], (4, 1)),
        (lambda x: np.broadcast_to(x[0], (3, 4)), (0, 1)),
        (lambda x: x[:1].T, None),
        (lambda x: x[:, None], None),
        (lambda x: x[:0, ::2], None),
        (lambda x: x[1, 1, ...], None),
    ],
)
def test_strides_are_given_only_where_they_matter(view, strides):
    array = view(np.zeros((3, 4), np.int16))
    borrowed = borrow(array, 0)
    assert (borrowed.shape, borrowed.strides, borrowed.nbytes) == (array.shape, strides, array.nbytes)
    assert borrowed.read_only == (not array.flags.writeable)


@pytest.mark.parametrize("dtype", sorted(SUPPORTED - {BFLOAT16}, key=str), ids=str)
def test_numpy_agrees_on_each_dtype(dtype):
    array = np.arange(6).astype(dtype).reshape(2, 3)
    assert borrow(array, 0).dtype == dtype
    np.testing.assert_array_equal(np.from_dlpack(Exported(array)), array, strict=True)


def test_bfloat16_survives():
    assert borrow(Exported(np.ones(2, BFLOAT16)), 0).dtype == BFLOAT16


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 1, 3)])
def test_consumer_shares_the_memory(shape):
    array = np.zeros(shape, np.float32)
    taken = np.from_dlpack(Exported(array))
    array[...] = 5
    np.testing.assert_array_equal(taken, array, strict=True)


@pytest.mark.parametrize("kind", [Exported, ExportedBeforeVersions])
@pytest.mark.parametrize(("device", "handle", "told"), [((1, 0), 9, None), ((2, 1), 9, 9), ((12, 0), 0, 1)])
def test_producer_is_told_the_stream(kind, device, handle, told):
    producer = kind(np.zeros(2), device)
    assert borrow(producer, handle).device == device
    assert producer.streams == [told]


@pytest.mark.parametrize("kind", [Exported, ExportedBeforeVersions])
@pytest.mark.parametrize("consume", [np.from_dlpack, lambda x: borrow(x, 0), lambda x: x.__dlpack__()])
def test_owner_lives_as_long_as_the_consumer(kind, consume):
    array = np.zeros(4)
    owner = weakref.ref(array)
    held = [consume(kind(array))]
    del array
    assert owner() is not None
    thread = threading.Thread(target=held.clear)
    thread.start()
    thread.join()
    assert owner() is None


def test_exit_with_a_consumer_alive():
    script = (
        "import numpy as np; from cudaep.device.dlpack import borrow, capsule; x = np.ones(3); b = borrow(x, 0);"
        "np.kept = capsule(b, b.address, b.shape, b.dtype, b.device, True)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_exchange_table_bypasses_the_method():
    api = ctypes.PyDLL(None)
    api.PyCapsule_New.restype = ctypes.py_object
    api.PyCapsule_GetPointer.restype = ctypes.c_void_p
    out = ctypes.POINTER(ctypes.c_void_p)

    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, out)
    def share(producer, result):
        made = ctypes.py_object(producer.__dlpack__(stream="table", max_version=(1, 0)))
        result[0] = api.PyCapsule_GetPointer(made, b"dltensor_versioned")
        return api.PyCapsule_SetName(made, b"used_dltensor_versioned")

    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, out)
    def current_stream(device_type, device_id, result):
        result[0] = 100 * device_type + device_id
        return 0

    share_at, stream_at = (ctypes.cast(function, ctypes.c_void_p).value for function in (share, current_stream))
    table = (ctypes.c_uint64 * 7)(1 | 3 << 32, 0, 0, share_at, 0, 0, stream_at)
    newer = (ctypes.c_uint64 * 2)(2, ctypes.addressof(table))

    class Fast(Exported):
        __dlpack_c_exchange_api__ = api.PyCapsule_New(newer, b"dlpack_exchange_api", None)

    producer = Fast(np.zeros((2, 3)), (2, 1))
    borrowed = borrow(producer, 9)
    assert (borrowed.address, borrowed.shape, borrowed.producer_stream) == (producer.array.ctypes.data, (2, 3), 201)
    assert producer.streams == ["table"]


@pytest.mark.parametrize(
    ("array", "cause"),
    [([1.0], "not an array"), (np.zeros(2, np.complex64), "element type"), (np.zeros(2, ">f4"), "byte order")],
)
def test_refusals_name_the_cause(array, cause):
    with pytest.raises(InputError, match=cause):
        borrow(array, 0)


def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    tensor = torch.ones(4, 3, dtype=torch.bfloat16, requires_grad=True)[1:].T
    borrowed = borrow(tensor, 0)
    assert (borrowed.address, borrowed.strides, borrowed.dtype) == (tensor.data_ptr(), (1, 3), BFLOAT16)
    assert torch.from_dlpack(Exported(np.full(2, 1.5, BFLOAT16))).tolist() == [1.5, 1.5]
    with pytest.raises(InputError, match="resolve_neg"):
        borrow(torch.tensor([1j]).conj().imag, 0)
    with pytest.raises(InputError, match="DLPack"):
        borrow(torch.eye(2).to_sparse(), 0)
