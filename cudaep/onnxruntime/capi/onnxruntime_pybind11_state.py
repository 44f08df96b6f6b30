"""ONNX Runtime's names for errors. Each is a `cudaep.Error`."""

from cudaep import errors


class Fail(errors.Error):
    """Whatever no other name covers."""


class InvalidArgument(errors.InputError):
    pass


class NoSuchFile(errors.ModelError):
    pass


class InvalidProtobuf(errors.ModelError):
    """The model cannot be read, or breaks the rules of ONNX."""


class NotImplemented(errors.UnsupportedError):
    pass
