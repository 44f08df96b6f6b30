"""What a `DeviceArray` does on every call: it lends its memory to a session, or to another library."""

from cudaep.device.dlpack cimport Borrowed

from cudaep.device.dlpack import capsule, view
from cudaep.errors import InputError
from cudaep.runtime import process

DEFAULT_STREAM = 1  # DLPack's number for CUDA's legacy default stream
cdef object NO_STREAM = -1  # the consumer will do its own ordering


cdef class Exportable:
    def __init__(self, device, block, tuple shape not None, dtype, ready=None):
        self.shape, self.dtype = shape, dtype
        self._device, self._block, self.ready = device, block, ready

    cdef Borrowed lend(self, stream_handle):
        """To a call, which holds this array itself for as long as it uses the view."""
        if self.view is None:
            try:
                self.view = view(None, self._block.address, self.shape, self.dtype, self._device.dlpack_device)
            except BufferError as error:
                raise InputError(str(error)) from error
            self.view.producer_stream = None
        self._share_with(stream_handle)
        return self.view

    cpdef _share_with(self, stream):
        if process.forked:
            process.refuse_if_forked()
        self._block.readers.add(stream)
        if self.ready is not None and stream != NO_STREAM:
            self._device.borrow_stream(stream).wait_for(self.ready)

    def __dlpack_device__(self):
        return self._device.dlpack_device

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        place = self._device.dlpack_device
        if copy or (dl_device is not None and tuple(dl_device) != place):
            raise BufferError("a DeviceArray is exported in place only. Use its numpy() for a copy on the host.")
        self._share_with(stream or DEFAULT_STREAM)
        versioned = max_version is not None and max_version[0] >= 1
        return capsule(self, self._block.address, self.shape, self.dtype, place, versioned)
